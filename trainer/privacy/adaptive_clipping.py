"""Moves the clip norm toward a quantile of the units' norms, privately (Andrew et al. 2021, arXiv 1905.03871).

Guarantee: the norms are used only through one count, to which a unit adds +½ if it was not clipped, −½ if it was,
and 0 if its gradient is not finite. The count gets the mechanism's `count_noise`, which the accounted ε includes.
"""

import jax
import jax.numpy as jnp

from accounting import Mechanism
from trainer.config import MAX_CLIP_NORM, MIN_CLIP_NORM, PrivacyConfig
from trainer.privacy.gradients import StepStatistics
from trainer.privacy.noise import NoiseState, add_noise

# No parameter has a space in its name, so this noise has a stream to itself.
_COUNT = "unclipped count"


def next_clip_norm(
    clip_norm: jax.Array, statistics: StepStatistics, mechanism: Mechanism, settings: PrivacyConfig, state: NoiseState
) -> jax.Array:
    """Returns the clip norm for the step after `state.step`: lower if too few units were clipped, or else higher."""
    assert mechanism.count_noise
    count = (statistics.units / 2 - statistics.clipped)[None]
    noised = add_noise({_COUNT: count}, mechanism.count_noise, state.secret, state.step, mechanism.noise_draws)
    unclipped_share = noised[_COUNT][0] / mechanism.divisor + 0.5
    moved = clip_norm * jnp.exp(-settings.clip_rate * (unclipped_share - settings.clip_quantile))
    return jnp.clip(moved, MIN_CLIP_NORM, MAX_CLIP_NORM)
