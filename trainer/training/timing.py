"""Times this machine on generated tokens, so that a plan can say how long a run will take.

It never reads a dataset. How long a step takes on private text depends on that text, so a setting that was chosen from
such a timing would reveal something of it.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from accounting import Mechanism, SamplingMethod
from trainer.config import PrivacyConfig
from trainer.data.feed import Batch
from trainer.data.tasks import with_label
from trainer.inference.scoring import scorer_for
from trainer.models.encoded import EncodedExample
from trainer.privacy.private_mean import PrivateMean
from trainer.privacy.secret import Secret
from trainer.training.loop import Loop
from trainer.training.setup import Setup

# The steps and the most row lengths of the run that is timed. A real run takes other shapes only to be quicker.
_LONG_RUN = 1 << 10
_MOST_BUCKETS = 8
_SECONDS_TO_MEASURE = 3.0
_MAX_MICROBATCHES_TIMED = 16
_SCORED_TOKENS = 1024


class Speed(NamedTuple):
    """What each part of a run takes, in seconds."""

    # For each token of a row, padding included.
    gradient_per_token: float
    scoring_per_token: float
    # The noise, the optimizer and a last microbatch that is half empty.
    overhead_per_step: float
    # Before the first step, for all the shapes of the rows.
    compiling_steps: float
    # For one shape of a row that is scored.
    compiling_scores: float
    # The lengths that a row of one example is padded to, in rising order.
    row_lengths: tuple[int, ...]

    def padded(self, input_count: int) -> int:
        """Returns the tokens of the row that an example of this many inputs takes."""
        return next(length for length in self.row_lengths if length >= input_count)


def time_device(setup: Setup, privacy: PrivacyConfig) -> Speed:
    """Takes a few private steps of about `privacy`'s size on generated examples of full length, and scores some."""
    length, units = setup.task.length, privacy.expected_units
    mechanism = Mechanism(SamplingMethod.ULS, rate=1, divisor=units, group_size=1, noise_multiplier=1, steps=_LONG_RUN)
    training = setup.config.training.model_copy(update={"steps": _LONG_RUN})
    setup = dataclasses.replace(setup, config=setup.config.model_copy(update={"training": training}))
    step = setup.make_step(PrivateMean(mechanism, privacy), fit_memory=False)
    if len(step.shapes) > _MOST_BUCKETS and not setup.config.execution.buckets:
        setup = dataclasses.replace(setup, config=setup.config.with_execution(buckets=_MOST_BUCKETS))
        step = setup.make_step(PrivateMean(mechanism, privacy), fit_memory=False)
    compiling_one_shape = _seconds_of(lambda: step.summation.program(step.shapes[-1]))
    step = setup.make_step(PrivateMean(mechanism, privacy))
    loop, example = Loop(setup, step), _generated_example(setup)
    rows_per_microbatch = step.shapes[-1].units * len(step.mesh.devices.flat)

    def take_step(microbatches: int) -> None:
        batch = Batch([(example,)] * (microbatches * rows_per_microbatch))
        with contextlib.closing(loop.run([batch], Secret.from_seed(0), range(1))) as results:
            next(results)
        loop.state.clip_norm.block_until_ready()

    first_step = _seconds_of(lambda: take_step(1))
    short_step = _seconds_of(lambda: take_step(1))
    more = min(_MAX_MICROBATCHES_TIMED, math.ceil(_SECONDS_TO_MEASURE / short_step))
    long_step = _seconds_of(lambda: take_step(1 + more))
    per_microbatch = max(long_step - short_step, long_step / 10) / more

    examples = [example] * math.ceil(_SCORED_TOKENS / length)
    scorer = scorer_for(setup.base.architecture, length)
    weights = scorer.place(setup.base.weights)
    first_scoring, scoring = (_seconds_of(lambda: list(scorer(weights, examples))) for _ in range(2))
    return Speed(
        gradient_per_token=per_microbatch / (rows_per_microbatch * length),
        scoring_per_token=scoring / (len(examples) * length),
        overhead_per_step=max(0.0, short_step - per_microbatch / 2),
        compiling_steps=compiling_one_shape * len(step.shapes) + max(0.0, first_step - short_step),
        compiling_scores=max(0.0, first_scoring - scoring),
        row_lengths=tuple(shape.length for shape in step.shapes),
    )


def _generated_example(setup: Setup) -> EncodedExample:
    tokens = np.random.default_rng(0).integers(setup.task.tokenizer.size, size=setup.task.length + 1, dtype=np.int32)
    return with_label(tokens[:-1], 0) if setup.task.kind == "classification" else EncodedExample.all_in_loss(tokens)


def _seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
