"""Gathers the sets of texts that are compared."""

from dataclasses import dataclass

import numpy as np

from pipelines.dataset import Dataset
from trainer.errors import TrainingError
from trainer.synthesis.quality.job import FinishedSynthesis
from trainer.synthesis.quality.real_texts import draw_across_users, draw_any
from trainer.synthesis.quality.sampled_texts import floor_texts, published_texts, unresampled_texts
from trainer.synthesis.quality.texts import ComparedText

# The most texts of a source, and of the held-out users.
MAX_TEXTS = 10_000
# The most texts that a classifier is trained on.
MAX_TRAINING_TEXTS = 20_000


@dataclass(frozen=True)
class ComparedSources:
    """All the texts of one comparison. Each list is in a random order."""

    # Sources of one size, by name: "floor" and "unresampled" where they can be had, "synthetic" and "ceiling".
    equal: dict[str, list[ComparedText]]
    # Sources that only a classifier is trained on: "all_real", and "all_synthetic" if that is more than "synthetic".
    larger: dict[str, list[ComparedText]]
    # The held-out texts that the classifiers are tested on, and the first of them, which the other measures use.
    test: list[ComparedText]
    held_out: list[ComparedText]
    # Why a source is missing, by its name.
    left_out: dict[str, str]


def gather_sources(job: FinishedSynthesis, dataset: Dataset, split: str, limit: int) -> ComparedSources:
    """Returns sources of up to `limit` texts each. The same arguments give the same texts."""
    form, train = job.form, dataset.split("train")
    for_test, for_ceiling, for_published, for_pool, for_all_real = np.random.default_rng(0).spawn(5)
    test = draw_across_users(dataset.split(split), form, MAX_TEXTS, for_test)
    ceiling = draw_across_users(train, form, min(limit, job.data.count), for_ceiling)
    for name, texts in {split: test, "train": ceiling}.items():
        if not texts:
            raise TrainingError(
                f"The {name} split of {dataset.path} has no texts of the kind that the model was trained on, with its "
                "labels or turns. Give another --data."
            )
    published = published_texts(job, MAX_TRAINING_TEXTS, for_published)
    synthetic = published[: len(ceiling)]
    label_numbers = [text.label_number for text in synthetic]

    equal, larger, left_out = {}, {}, {}
    try:
        equal["floor"] = floor_texts(job, label_numbers)
    except TrainingError as error:
        left_out["floor"] = f"There is no floor, since the starting model gave no samples. {error}"
    if job.data.clusters:
        try:
            equal["unresampled"] = unresampled_texts(job, label_numbers, for_pool)
        except TrainingError as error:
            left_out["unresampled"] = f"There is no comparison with the texts before resampling. {error}"
    equal |= {"synthetic": synthetic, "ceiling": ceiling}
    if form.labels:
        if len(published) > len(synthetic):
            larger["all_synthetic"] = published
        larger["all_real"] = draw_any(train, form, MAX_TRAINING_TEXTS, for_all_real) or ceiling
    return ComparedSources(equal, larger, test, test[:limit], left_out)
