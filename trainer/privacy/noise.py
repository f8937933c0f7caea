"""The noise on a step's sum, as a pair of pure functions with explicit state, like an Optax transformation.

Guarantee: each `update` adds Gaussian noise of at least the mechanism's deviation to every entry of the sum. It is
independent between entries, parameters and steps, and the same on any mesh. It must be applied to the whole sum,
once per step.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from accounting import Mechanism
from trainer.privacy.clipping import Gradients
from trainer.privacy.gaussian import add_gaussian
from trainer.privacy.secret import Secret


class NoiseState(NamedTuple):
    """What the noise carries from one step to the next. It is as secret as the key, so no checkpoint holds it."""

    secret: Secret
    # The step that the next update is for, counted from 0.
    step: int


class NoiseTransformation(NamedTuple):
    """A way to noise a run's sums.

    `init(secret, shapes, step)` returns the state before `step`, for sums with the shapes and shardings of `shapes`.
    It follows from the secret alone, which is how a resume gets it back. `update(sums, state)` returns the noised
    sums and the next state.
    """

    init: Callable[[Secret, Mapping[str, Any], int], NoiseState]
    update: Callable[[Gradients, NoiseState], tuple[Gradients, NoiseState]]


def independent_noise(mechanism: Mechanism) -> NoiseTransformation:
    """Returns the noise of DP-SGD (Abadi et al. 2016, arXiv 1607.00133): new Gaussians at every step."""

    def init(secret: Secret, shapes: Mapping[str, Any], step: int) -> NoiseState:
        del shapes  # No earlier noise is remembered.
        return NoiseState(secret, step)

    def update(sums: Gradients, state: NoiseState) -> tuple[Gradients, NoiseState]:
        deviation = mechanism.sum_noise(state.step)
        noised = add_noise(sums, deviation, state.secret, state.step, mechanism.noise_draws)
        return noised, state._replace(step=state.step + 1)

    return NoiseTransformation(init, update)


def add_noise(sums: Gradients, deviation: float, secret: Secret, step: int, draws: int = 1) -> Gradients:
    """Returns the sums plus N(0, deviation²) in every entry, from a stream of its own for each name and step.

    The noise is a sum of `draws` Gaussians, which reaches further than one does (see `accounting.reach`).
    """
    deviation_per_draw = np.float32(deviation / math.sqrt(draws))
    if draws * float(deviation_per_draw) ** 2 < deviation**2:
        # Rounding to float32 must not leave less noise than was accounted.
        deviation_per_draw = np.nextafter(deviation_per_draw, np.float32(np.inf))
    for draw in range(draws):
        sums = {
            name: add_gaussian(total, secret.subkey("noise", step, name, draw), deviation_per_draw)
            for name, total in sums.items()
        }
    return sums
