"""Derives a run's mechanism from its config: the sampling rate, δ, and the noise that meets the target ε.

By default the rate, δ and the group size follow from counts of the data, which `disclosures` then lists. With
`population`, `delta` and a number for `group_size`, as a private plan has, the mechanism takes nothing from the data.
"""

import dataclasses
import logging
import math
from typing import assert_never

import numpy as np

import accounting
from accounting import Mechanism, SamplingMethod
from accounting.bands import check_bands
from pipelines.dataset import Split
from trainer.config import PrivacyConfig
from trainer.errors import TrainingError
from trainer.privacy.sampling import pooled_counts

log = logging.getLogger("usertune")

# What a score gets of the run's δ, if it falls on the training users.
SCORE_SHARE_OF_DELTA = 1 / 8


def calibrate_mechanism(
    method: SamplingMethod, privacy: PrivacyConfig, split: Split, steps: int, adds_score: bool = False
) -> tuple[Mechanism, float]:
    """Returns the mechanism of a run on the training `split`, and the δ that it is accounted at.

    With `adds_score`, the run's score falls on the same users, so training leaves it its part of ε and δ.
    """
    group_size = stated_group_size(method, privacy)
    if group_size is None:
        group_size = math.ceil(np.median(split.examples_per_user))
    divisor = privacy.expected_units
    population = _population(method, privacy, split, group_size)
    delta = run_delta(privacy, split)
    if adds_score:
        delta = math.nextafter(delta * (1 - SCORE_SHARE_OF_DELTA), 0)
    if privacy.population_factor > 1:
        log.warning(
            "Warning: the noise is for %g times the users. The ε below is the true one.", privacy.population_factor
        )
    schedule, bands = privacy.noise_schedule or (), privacy.bands
    check_bands(bands, divisor / population, steps)
    noise_multiplier = privacy.noise_multiplier
    if noise_multiplier is None:
        assert privacy.epsilon, "a private config has one of the two"
        noise_multiplier = accounting.calibrate(
            method=method,
            rate=divisor / round(population * privacy.population_factor),
            group_size=group_size,
            steps=steps,
            epsilon=training_epsilon(privacy, privacy.epsilon, adds_score),
            delta=delta,
            noise_schedule=schedule,
            bands=bands,
        )
    mechanism = Mechanism(
        method=method,
        rate=divisor / population,
        divisor=divisor,
        group_size=group_size,
        noise_multiplier=noise_multiplier,
        steps=steps,
        noise_schedule=schedule,
        band_coefficients=accounting.best_coefficients(bands, steps) if bands > 1 else (),
    )
    if privacy.clipping == "adaptive":
        # Andrew et al. use a twentieth of the cohort. The floor keeps the gradient's noise from rising by over 3.3%.
        default_count_noise = max(divisor / 20, 2 * mechanism.max_noise_multiplier)
        mechanism = dataclasses.replace(mechanism, count_noise=privacy.count_noise or default_count_noise)
    return dataclasses.replace(mechanism, noise_draws=_noise_draws(mechanism, privacy, delta)), delta


def stated_group_size(method: SamplingMethod, privacy: PrivacyConfig) -> int | None:
    """Returns the group size that the settings alone give, or None if it is the data's median examples per user."""
    default = method.default_group_size if privacy.level == "user" else 1
    group_size = privacy.group_size or default
    return None if group_size == "median" else group_size


def _population(method: SamplingMethod, privacy: PrivacyConfig, split: Split, group_size: int) -> int:
    """Returns the number of units that a step is taken to sample from: the stated one, or else the true one."""
    match method:
        case SamplingMethod.ULS:
            true_count, description = split.users, "users"
        case SamplingMethod.ELS:
            true_count = int(pooled_counts(split, group_size).sum())
            description = f"examples, at most {group_size} a user"
        case _:
            assert_never(method)
    population, divisor = privacy.population or true_count, privacy.expected_units
    if divisor > population:
        source = "`privacy.population` gives" if privacy.population else "the training split has"
        raise TrainingError(
            f"`privacy.{method.size_key}` is {divisor:,}, but {source} only {population:,} {description}. Lower it."
        )
    if not 0.8 < true_count / population < 1.25:
        log.warning(
            "Warning: `privacy.population` is far from the training split's %s %s, so a step will draw about %.0f. "
            "The guarantee holds all the same.",
            f"{true_count:,}",
            description,
            divisor * true_count / population,
        )
    return population


def training_epsilon(privacy: PrivacyConfig, total: float, adds_score: bool) -> float:
    """Returns what planning and the score leave of the run's `total` ε, rounded down."""
    left = privacy.planning.epsilon_left(total)
    if privacy.score is None:
        return left
    if privacy.score.epsilon >= left if adds_score else privacy.score.epsilon > left:
        raise TrainingError(
            f"`privacy.score.epsilon` is {privacy.score.epsilon:g}, and the run has only ε = {left:.4g} left. Lower it."
        )
    return (left - privacy.score.epsilon) * (1 - 1e-12) if adds_score else left


def run_delta(privacy: PrivacyConfig, split: Split) -> float:
    """Returns the δ of the run as a whole, given its training `split`."""
    return privacy.delta or accounting.default_delta(round(split.users * privacy.population_factor))


def _noise_draws(mechanism: Mechanism, privacy: PrivacyConfig, delta: float) -> int:
    """Returns how many Gaussians make up each noise value, so that the noise reaches as far as δ needs.

    A run that will have no guarantee anyway gets one: that is so with a fixed seed, and past the limit on draws,
    where ε is about 1,000 or more. Its release then says that it has none.
    """
    needed = accounting.noise_draws_needed(mechanism, delta)
    has_guarantee = needed <= accounting.MAX_NOISE_DRAWS and privacy.seed is None
    return needed if has_guarantee else 1
