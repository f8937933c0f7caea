"""The sources that a model wrote: the published texts, the pool before resampling, and the floor."""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np

from trainer.data.whole_text_task import WholeTextTask
from trainer.errors import TrainingError
from trainer.evaluation.held_out import load_starting_model
from trainer.runs.claim import claim
from trainer.synthesis.data_file import read_data
from trainer.synthesis.pool import Sample, SamplePool, decoding_settings
from trainer.synthesis.quality.job import FinishedSynthesis
from trainer.synthesis.quality.texts import ComparedText, transcript_of

log = logging.getLogger("usertune")

# What a CSV file has before a cell that a spreadsheet would take for a formula. It is no part of the text.
_GUARDING_APOSTROPHE = re.compile(r"\A'(?=\s*[=+\-@＝＋－＠])")


def published_texts(job: FinishedSynthesis, count: int, rng: np.random.Generator) -> list[ComparedText]:
    """Returns up to `count` random texts of the release, in a random order. In its file, short ones come earlier."""
    numbers = rng.choice(job.data.count, min(count, job.data.count), replace=False).tolist()
    chosen, texts = set(numbers), {}

    def as_written(cell: str) -> str:
        return _GUARDING_APOSTROPHE.sub("", cell) if job.data.file.endswith(".csv") else cell

    for number, row in enumerate(read_data(job.folder.release / job.data.file)):
        if number not in chosen:
            continue
        if job.form.conversations:
            text = transcript_of((turn["role"], turn["content"]) for turn in row["messages"])
        else:
            text = as_written(row["text"])
        label = row.get("label", "")
        label_number = job.form.label_number(label if label in job.form.labels else as_written(label))
        assert label_number is not None, "the release was checked, and has only the task's labels"
        texts[number] = job.form.of_text(text, label_number, number)
    return [texts[number] for number in numbers]


def unresampled_texts(
    job: FinishedSynthesis, label_numbers: Sequence[int], rng: np.random.Generator
) -> list[ComparedText]:
    """Returns a random text of the job's pool for each of the label numbers, whatever the users voted for."""
    pool, pool_labels = SamplePool(job.folder.samples), np.full(job.data.sampled, -1)
    for sample in pool:
        pool_labels[sample.number] = sample.label_number
    if (pool_labels < 0).any():
        raise TrainingError(f"Some or all of {job.folder.samples} is missing.")
    numbers = [
        rng.choice(np.flatnonzero(pool_labels == label_number), count, replace=False)
        for label_number, count in enumerate(np.bincount(label_numbers))
    ]
    return _in_order(job, pool, rng.permutation(np.concatenate(numbers)).tolist())


def floor_texts(job: FinishedSynthesis, label_numbers: Sequence[int]) -> list[ComparedText]:
    """Returns a sample of the run's starting model for each of the label numbers. They are kept for the next time."""
    labels = np.array(label_numbers, np.int32)
    pool = SamplePool(job.folder.private / "floor" / hashlib.sha256(labels.tobytes()).hexdigest()[:16])
    if sum(1 for _ in pool) < len(labels):
        if job.run_spec is None:
            raise TrainingError(f"The run's private/ folder names the starting model, and it is not in {job.spec.run}.")
        log.info("Sampling from the starting model, for the floor.")
        model = load_starting_model(job.run_spec)
        length = job.run_spec.config.model.sequence_length
        task = WholeTextTask(model.tokenizer, length, job.form.labels, job.form.conversations)
        # Under the job's own seed, the two models would share their luck.
        settings = decoding_settings(job.spec.options, task, job.spec.seed ^ 1)
        # After a line break, an untuned model may write nothing but more of them, as distilgpt2 does.
        blanks = [token for token in range(model.tokenizer.size) if model.tokenizer.decode([token]).isspace()]
        settings = settings._replace(never_twice=blanks)
        with claim(job.folder.private) as confirm_claim:
            pool.fill(model, task, settings, labels, confirm_claim)
    return _in_order(job, pool, range(len(labels)))


def _in_order(job: FinishedSynthesis, pool: Iterable[Sample], numbers: Sequence[int]) -> list[ComparedText]:
    chosen = set(numbers)
    texts = {
        sample.number: job.form.of_text(sample.text, sample.label_number, sample.number)
        for sample in pool
        if sample.number in chosen
    }
    return [texts[number] for number in numbers]
