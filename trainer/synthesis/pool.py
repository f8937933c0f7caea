"""Samples texts from a model into small files, so that a job can resume and need hold few of them in memory."""

import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm
from upath import UPath

from pipelines.dataset.file_operations import make_folder
from trainer.data.whole_text_task import WholeTextTask, turns_of
from trainer.errors import TrainingError
from trainer.files import write_atomically
from trainer.inference.decoding import DecodingSettings
from trainer.inference.sampler import Sampler
from trainer.models.storage import Model
from trainer.runs.claim import ConfirmClaim
from trainer.runs.run_folder import names_in
from trainer.synthesis.options import SynthesisOptions

log = logging.getLogger("usertune")

_SAMPLES_IN_A_FILE = 256
# A sample with no text is drawn again, up to this many times in all.
_ATTEMPTS = 20
_MAX_EMPTY_IN_A_ROW = 100
_WRITES_NOTHING = (
    "The model writes hardly anything but white space, and its texts are still empty after many tries. Train it for "
    "longer, or choose a new --out with a higher --top-p or --temperature."
)
_SECONDS_BETWEEN_BARS_IN_A_LOG = 15
# All but the tab and the newline. Tools that read the data choke on them, and a terminal would act on them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Sample(NamedTuple):
    """One text that a model wrote."""

    number: int
    # The place of its label among the task's. Without labels it is 0.
    label_number: int
    text: str
    # Whether it ran out of tokens before the model ended it.
    is_cut: bool


def decoding_settings(options: SynthesisOptions, task: WholeTextTask, seed: int) -> DecodingSettings:
    """Returns the settings for sampling. By default a text may be as long as those that the model was trained on."""
    return DecodingSettings(
        max_new_tokens=options.max_new_tokens or task.length + 1 - max(map(len, task.prompts)),
        stops={task.tokenizer.end},
        temperature=options.temperature,
        seed=seed,
        top_p=options.top_p,
        top_k=options.top_k,
        repetition_penalty=options.repetition_penalty,
    )


class SamplePool:
    """The samples in one folder."""

    def __init__(self, folder: UPath) -> None:
        self._folder = folder

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Sample]]:
        """Yields the samples a file at a time, in the order in which they were finished."""
        for name in self._file_names():
            try:
                yield [Sample(*json.loads(line)) for line in (self._folder / name).read_bytes().splitlines()]
            except (ValueError, TypeError):
                raise TrainingError(f"{self._folder / name} is damaged. Delete it, and repeat the command.") from None

    def fill(
        self,
        model: Model,
        task: WholeTextTask,
        settings: DecodingSettings,
        label_numbers: np.ndarray,
        confirm_claim: ConfirmClaim = lambda: None,
    ) -> None:
        """Samples a text for each of the label numbers, except those that the folder has already."""
        is_missing = np.ones(len(label_numbers), bool)
        for batch in self.batches():
            is_missing[[sample.number for sample in batch]] = False
        if not is_missing.any():
            return
        make_folder(self._folder)
        file_numbers = itertools.count(1 + max((int(name.split(".")[0]) for name in self._file_names()), default=0))
        samples = _draw(model, task, settings, label_numbers, is_missing)
        with _progress_bar(samples, len(is_missing), done=int((~is_missing).sum())) as bar:
            remaining = iter(bar)
            while batch := list(itertools.islice(remaining, _SAMPLES_IN_A_FILE)):
                confirm_claim()
                lines = "".join(json.dumps(sample) + "\n" for sample in batch)
                write_atomically(self._folder / f"{next(file_numbers):07d}.jsonl", lines.encode())

    def _file_names(self) -> list[str]:
        self._folder.fs.invalidate_cache()
        return sorted(name for name in names_in(self._folder) if re.fullmatch(r"\d{7}\.jsonl", name))


def _draw(
    model: Model, task: WholeTextTask, settings: DecodingSettings, label_numbers: np.ndarray, is_missing: np.ndarray
) -> Iterator[Sample]:
    """Yields a sample for each number that is missing. Its randomness follows from the seed and that number."""
    size, is_missing = len(label_numbers), is_missing.copy()
    log.info("Compiling the model, to sample %s texts.", f"{is_missing.sum():,}")
    sampler = Sampler(model, settings, longest_prompt=max(map(len, task.prompts)))
    empty_in_a_row = 0
    for attempt in range(_ATTEMPTS):
        numbers = np.flatnonzero(is_missing)
        prompts = ((attempt * size + int(number), task.prompts[label_numbers[number]]) for number in numbers)
        for completion in sampler(prompts):
            number = completion.number % size
            text = _CONTROL_CHARACTERS.sub("", task.tokenizer.decode(completion.tokens)).strip()
            if turns_of(text) if task.conversations else text:
                is_missing[number], empty_in_a_row = False, 0
                yield Sample(number, int(label_numbers[number]), text, not completion.has_ended)
            elif (empty_in_a_row := empty_in_a_row + 1) == _MAX_EMPTY_IN_A_ROW:
                raise TrainingError(_WRITES_NOTHING)
        if not is_missing.any():
            return
    raise TrainingError(_WRITES_NOTHING)


def _progress_bar(samples: Iterable[Sample], total: int, done: int) -> tqdm:
    return tqdm(
        samples,
        "Sampling",
        total,
        initial=done,
        unit="text",
        smoothing=0,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_LOG,
    )
