"""A quality score that is itself private, so that a release may state it.

Guarantee: each held-out user is sampled independently at the mechanism's rate, and adds one vector of norm at most 1,
which depends on their own examples and the two models alone. The sum gets the mechanism's Gaussian noise, and the score
is computed from that noised sum and nothing else. That is one step of the `Mechanism` that the accountant bounds.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

import accounting
from accounting import Mechanism, SamplingMethod
from pipelines.dataset import Split
from trainer.config import ScoreConfig
from trainer.privacy.noise import add_noise
from trainer.privacy.sampling import poisson, shuffled_examples
from trainer.privacy.secret import Secret

# A user's number, and those of some of their examples -> the user's vector.
MeasureUser = Callable[[int, Sequence[int]], np.ndarray]

_GRID_POINTS_PER_SIGMA = 256


def score_mechanism(settings: ScoreConfig, delta: float) -> Mechanism:
    """Returns the one noised sum over users that costs at most the settings' ε at `delta`."""
    method = SamplingMethod.ULS
    noise = accounting.calibrate(method=method, rate=settings.rate, steps=1, epsilon=settings.epsilon, delta=delta)
    mechanism = Mechanism(method, settings.rate, 1, settings.examples_per_user, noise, steps=1)
    draws = min(accounting.noise_draws_needed(mechanism, delta), accounting.MAX_NOISE_DRAWS)
    return dataclasses.replace(mechanism, noise_draws=draws)


def noised_total(split: Split, measure: MeasureUser, size: int, mechanism: Mechanism, secret: Secret) -> np.ndarray:
    """Returns the noised sum of the sampled users' vectors, each of which has `size` entries."""
    total = np.zeros(size)
    for user in poisson(secret.stream("score sample"), split.users, mechanism.rate).tolist():
        examples = shuffled_examples(split, user, secret, "score examples")[: mechanism.group_size]
        vector = measure(user, examples.tolist())
        norm = float(np.linalg.norm(vector))
        if math.isfinite(norm):
            total += vector / max(norm, 1.0)
    # Its own key keeps this noise apart from that of training.
    return with_noise(total, mechanism, Secret(secret.subkey("score")))


def with_noise(total: np.ndarray, mechanism: Mechanism, secret: Secret) -> np.ndarray:
    """Returns a sum with the mechanism's noise on each entry, rounded to a grid that is fine beside that noise.

    The noise is added in float64, so no large sum absorbs it. It has only float32's digits, though, so without the
    rounding the last digits of the result would be those of the exact sum.
    """
    zeros = {"score": jnp.zeros(len(total), jnp.float32)}
    noise = add_noise(zeros, mechanism.sum_noise(0), secret, 0, mechanism.noise_draws)
    spacing = 2.0 ** math.floor(math.log2(mechanism.sum_noise(0) / _GRID_POINTS_PER_SIGMA))
    return np.rint((total + np.asarray(noise["score"], np.float64)) / spacing) * spacing
