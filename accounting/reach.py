"""How far the noise must reach for the accounting to hold.

A Gaussian made from 64 bits ends at 9.1σ. An output beyond that is impossible without the user, so it is
infinite loss. The accountant already counts the outputs past its own window so, and it is enough that the
noise spans that window. A sum of n Gaussians, each of variance σ² / n, reaches √n times as far.
"""

import math

from accounting.composition import step_mixture, step_tail
from accounting.mechanism import Mechanism

MAX_NOISE_DRAWS = 64

_REACH_OF_ONE = 9.0
# Given their sum, draws scatter by 1 around their mean, so each keeps 3 in hand.
_REACH_OF_EACH_OF_SEVERAL = 6.0


def noise_draws_needed(mechanism: Mechanism, delta: float) -> int:
    tail = step_tail(mechanism.steps, delta)
    reach = max(step_mixture(segment, tail)[0].window(tail)[1] for segment in mechanism.segments())
    return 1 if reach <= _REACH_OF_ONE else math.ceil((reach / _REACH_OF_EACH_OF_SEVERAL) ** 2)
