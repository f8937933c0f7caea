"""Moves the clip norm toward a quantile of the units' norms, privately (Andrew et al. 2021, arXiv 1905.03871).

The norms themselves are never used: only a count, to which a unit adds ±½ or 0, with the mechanism's `count_noise`.
"""

import jax
import jax.numpy as jnp

from accounting import Mechanism
from trainer.config import LEAST_CLIP_NORM, MOST_CLIP_NORM, PrivacyConfig
from trainer.privacy.gradients import Tally
from trainer.privacy.noise import add_noise
from trainer.privacy.secret import Secret

# No parameter has a space in its name, so this noise has a stream to itself.
_NAME = "unclipped count"


def next_clip_norm(
    clip_norm: jax.Array, tally: Tally, mechanism: Mechanism, privacy: PrivacyConfig, secret: Secret, step: int
) -> jax.Array:
    assert mechanism.count_noise
    count = (tally.units / 2 - tally.clipped)[None]
    noised = add_noise({_NAME: count}, mechanism.count_noise, secret, step, mechanism.noise_draws)[_NAME][0]
    unclipped_share = noised / mechanism.divisor + 0.5
    moved = clip_norm * jnp.exp(-privacy.clip_rate * (unclipped_share - privacy.clip_quantile))
    return jnp.clip(moved, LEAST_CLIP_NORM, MOST_CLIP_NORM)
