"""The noise on a step's sum, as a pair of pure functions with explicit state, like an Optax transformation.

Guarantee: each `update` draws new Gaussian noise of at least the mechanism's deviation for every entry of the sum. It
is independent between entries, parameters and steps, and the same on any mesh. Plain noise adds it as it is, and banded
noise first mixes it with the earlier steps'. It must be applied to the whole sum, once per step.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accounting import Mechanism
from trainer.privacy.clipping import Gradients
from trainer.privacy.gaussian import add_gaussian
from trainer.privacy.secret import Secret

# Rounding the coefficients of banded noise to float32 can raise their norm by 6e-8.
_MARGIN_FOR_FLOAT32 = 1 + 1e-6


class NoiseState(NamedTuple):
    """What the noise carries from one step to the next. It is as secret as the key, so no checkpoint holds it."""

    secret: Secret
    # The step that the next update is for, counted from 0.
    step: int
    # For banded noise, the noise of the last `bands` − 1 steps, the latest first. It is sharded as the weights are.
    past: tuple[Gradients, ...] = ()


class NoiseTransformation(NamedTuple):
    """A way to noise a run's sums.

    `init(secret, shapes, step)` returns the state before `step`, for sums with the shapes and shardings of `shapes`.
    It follows from the secret alone, which is how a resume gets it back. `update(sums, state)` returns the noised
    sums and the next state.
    """

    init: Callable[[Secret, Mapping[str, Any], int], NoiseState]
    update: Callable[[Gradients, NoiseState], tuple[Gradients, NoiseState]]


def noise_for(mechanism: Mechanism) -> NoiseTransformation:
    """Returns the noise that the mechanism's ε was computed for."""
    return banded_noise(mechanism) if mechanism.band_coefficients else independent_noise(mechanism)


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


def banded_noise(mechanism: Mechanism) -> NoiseTransformation:
    """Returns the noise that `accounting.bands` defines: nₜ = (zₜ − Σ_{j≥1} c_j · n_{t−j}) / c₀."""
    coefficients = np.array(mechanism.band_coefficients, np.float32)

    def next_noise(shapes: Mapping[str, Any], state: NoiseState) -> tuple[Gradients, NoiseState]:
        deviation = _MARGIN_FOR_FLOAT32 * mechanism.sum_noise(state.step)
        fresh = add_noise(_zeros_like(shapes), deviation, state.secret, state.step, mechanism.noise_draws)
        noise = _mix_with_past(fresh, state.past, coefficients)
        return noise, state._replace(step=state.step + 1, past=(noise, *state.past)[: mechanism.bands - 1])

    def init(secret: Secret, shapes: Mapping[str, Any], step: int) -> NoiseState:
        # Each step's noise depends on all that came before, so a resume draws them all again.
        state = NoiseState(secret, 0, past=(_zeros_like(shapes),) * (mechanism.bands - 1))
        while state.step < step:
            noise, state = next_noise(shapes, state)
            jax.block_until_ready(noise)  # Otherwise the queued steps would all hold memory at once.
        return state

    def update(sums: Gradients, state: NoiseState) -> tuple[Gradients, NoiseState]:
        noise, next_state = next_noise(sums, state)
        return _add(sums, noise), next_state

    return NoiseTransformation(init, update)


def _zeros_like(shapes: Mapping[str, Any]) -> Gradients:
    return {name: jnp.zeros(like.shape, jnp.float32, device=like.sharding) for name, like in shapes.items()}


@functools.partial(jax.jit, donate_argnums=0)
def _mix_with_past(fresh: Gradients, past: tuple[Gradients, ...], coefficients: jax.Array) -> Gradients:
    def mix(new: jax.Array, *earlier: jax.Array) -> jax.Array:
        return (new - sum(coefficients[lag] * noise for lag, noise in enumerate(earlier, 1))) / coefficients[0]

    return jax.tree.map(mix, fresh, *past)


@functools.partial(jax.jit, donate_argnums=0)
def _add(sums: Gradients, noise: Gradients) -> Gradients:
    return jax.tree.map(jnp.add, sums, noise)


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
