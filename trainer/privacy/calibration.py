"""Derives a run's mechanism from its config, and says what that took from the data outside the budget."""

import dataclasses
import logging
import math

import numpy as np

import accounting
from accounting import Mechanism, SamplingMethod
from pipelines.dataset import Split
from trainer.config import PlanningConfig, PrivacyConfig
from trainer.errors import TrainingError
from trainer.privacy.sampling import pooled_counts

log = logging.getLogger("usertune")

_UNCHARGED_PLANNING = {
    "data": "The method, its sizes and the clip norm were chosen from an uncharged read of the data.",
    "counts": "The method and its sizes were chosen from counts of the data that were taken to be public.",
    "proxy": "The method, its sizes and the clip norm were chosen on a proxy dataset that was taken to be public.",
}


def calibrated(method: SamplingMethod, privacy: PrivacyConfig, split: Split, steps: int) -> tuple[Mechanism, float]:
    """With `population`, `delta` and a number for `group_size`, as a private plan has, nothing follows from `split`."""
    group_size = privacy.group_size or 1
    if not isinstance(group_size, int) or _group_size_is_median(privacy):
        group_size = math.ceil(np.median(split.examples_per_user))
    divisor, population = _sizes(method, privacy, split, group_size)
    delta = privacy.delta or accounting.default_delta(round(split.users * privacy.population_factor))
    if delta * split.users >= 1:
        log.warning("Warning: δ = %g is not below 1 / users, so it allows some users to leak outright.", delta)
    if privacy.population_factor > 1:
        log.warning(
            "Warning: the noise is for %g times the users. The ε below is the true one.", privacy.population_factor
        )
    schedule = privacy.noise_schedule or ()
    noise_multiplier = privacy.noise_multiplier or accounting.calibrate(
        method=method,
        rate=divisor / round(population * privacy.population_factor),
        group_size=group_size,
        steps=steps,
        epsilon=privacy.planning.left_of(privacy.epsilon or 0.0),
        delta=delta,
        noise_schedule=schedule,
    )
    mechanism = Mechanism(
        method, divisor / population, divisor, group_size, noise_multiplier, steps, noise_schedule=schedule
    )
    if privacy.clipping == "adaptive":
        # Andrew et al.'s twentieth, but never so little that the gradient's noise rises by more than 3.3%.
        usual = max(divisor / 20, 2 * mechanism.largest_noise)
        mechanism = dataclasses.replace(mechanism, count_noise=privacy.count_noise or usual)
    draws = accounting.noise_draws_needed(mechanism, delta)
    # Past the limit ε is about 1,000 or more. Then, as with a fixed seed, the release says that it has no guarantee.
    worthwhile = draws <= accounting.MAX_NOISE_DRAWS and privacy.seed is None
    return dataclasses.replace(mechanism, noise_draws=draws if worthwhile else 1), delta


def read_for_free(privacy: PrivacyConfig) -> list[str]:
    members = f"training {privacy.level}s"
    count = members if privacy.method == "uls" else "pooled examples"
    paid_for = [population for charge in privacy.planning.charges for population in charge.populations]
    stated = privacy.population not in (None, *paid_for)
    reads = {
        f"The number of {count} set the sampling rate, which reveals it.": not privacy.population,
        f"A stated number of {count} set the sampling rate, and is taken to be public.": stated,
        f"The number of {members} set δ, which reveals it.": privacy.delta is None,
        "The group size is the median number of examples per user.": _group_size_is_median(privacy),
    }
    return [sentence for sentence, applies in reads.items() if applies]


def left_out_of_planning(planning: PlanningConfig) -> list[str]:
    others = ["Planning is charged as listed. Other plans that were made on this data are not."]
    return (others if planning.charges else []) + [_UNCHARGED_PLANNING[what] for what in planning.uncharged]


def _sizes(method: SamplingMethod, privacy: PrivacyConfig, split: Split, group_size: int) -> tuple[int, int]:
    """The expected size of a draw, and the population that it is taken to come from."""
    if method == "uls":
        key, found, members = "cohort_size", split.users, "users"
    else:
        key, found = "batch_size", int(pooled_counts(split, group_size).sum())
        members = f"examples, at most {group_size} a user"
    divisor, population = getattr(privacy, key), privacy.population or found
    if divisor > population:
        source = "`privacy.population` gives" if privacy.population else "the training split has"
        raise TrainingError(f"`privacy.{key}` is {divisor:,}, but {source} only {population:,} {members}. Lower it.")
    if not 0.8 < found / population < 1.25:
        log.warning(
            "Warning: `privacy.population` is far from the training split's %s %s, so a step will draw about %.0f. "
            "The guarantee holds all the same.",
            f"{found:,}",
            members,
            divisor * found / population,
        )
    return divisor, population


def _group_size_is_median(privacy: PrivacyConfig) -> bool:
    unset = privacy.group_size is None and privacy.method == "els" and privacy.level == "user"
    return privacy.group_size == "median" or unset
