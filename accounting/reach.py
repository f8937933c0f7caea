"""Finds how far the trainer's noise must reach for the accounting to hold.

A true Gaussian can take any value, but one made from 64 random bits ends at 9.1σ. An output beyond that is impossible
without the user, so it gives the user away: it is infinite loss. The accountant already counts every output beyond its
own window as infinite loss, so it is enough that the noise can reach the end of that window. Where one Gaussian
cannot, the trainer adds up several. A sum of n Gaussians, each of variance σ² / n, reaches √n times as far.
"""

import math

from accounting.composition import step_mixture, step_tail
from accounting.mechanism import Mechanism

# The most Gaussians that the trainer will add up for one noise value.
MAX_NOISE_DRAWS = 64

# How far one draw is relied on to reach, in its own standard deviations.
_REACH_OF_SINGLE_DRAW = 9.0
# Given their sum, several draws scatter around their mean by about one standard deviation. So their mean is relied on
# to reach 3 less, which leaves room for that scatter.
_REACH_PER_SUMMED_DRAW = 6.0


def noise_draws_needed(mechanism: Mechanism, delta: float) -> int:
    """Returns how many Gaussians each noise value must be a sum of, for the run's ε to hold at `delta`.

    The answer can be above MAX_NOISE_DRAWS, which the caller must check.
    """
    tail = step_tail(mechanism.steps, delta)
    window_ends = []
    for segment in mechanism.segments():
        with_user, _ = step_mixture(segment, tail)
        window_ends.append(with_user.window(tail)[1])
    reach = max(window_ends)
    if reach <= _REACH_OF_SINGLE_DRAW:
        return 1
    return math.ceil((reach / _REACH_PER_SUMMED_DRAW) ** 2)
