"""Reads and encodes the examples that a step has drawn, in a thread that runs ahead of the device."""

import collections
import functools
import itertools
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from pipelines.dataset import Split
from trainer.config import ModelConfig
from trainer.data.tasks import Pick, Task, pick_first
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Draw
from trainer.privacy.secret import Secret

Item = TypeVar("Item")

_STEPS_AHEAD = 2


class Batch(NamedTuple):
    """This host's units for one step."""

    units: list[Unit]
    # Where each row of a packed corpus goes on after this step. Other batches follow from the step's number alone.
    cursors: np.ndarray | None = None


def read_units(
    split: Split, draws: list[Draw], task: Task, config: ModelConfig, secret: Secret, step: int
) -> list[Unit]:
    """Returns a unit for each draw, with one window of each example.

    A unit lacks the examples that the task cannot use, and so may be empty. A random window is keyed by the user's
    id, so that no other user affects it.
    """

    def pick_for(user: int, example: int) -> Pick:
        if config.window == "start":
            return pick_first
        # Most examples fit their window, and never need the stream.
        stream = functools.cache(lambda: secret.stream("window", step, split.user_id(user), example))
        return lambda option_count: int(stream().words(1)[0]) % option_count

    pairs = [(draw.user, example) for draw in draws for example in draw.examples]
    windows = task.windows(split.stream(split.flat_numbers(pairs)), itertools.starmap(pick_for, pairs))
    if config.window == "anchored" and task.kind == "text":
        windows = [None if window is None else task.anchored(window) for window in windows]
    remaining = iter(windows)
    units = []
    for draw in draws:
        drawn_windows = itertools.islice(remaining, len(draw.examples))
        units.append(tuple(window for window in drawn_windows if window is not None))
    return units


def prefetch(items: Iterable[Item], count: int) -> Generator[Item, None, None]:
    """Yields the first `count` items, which a background thread makes. An error is raised at its item's turn."""
    source = iter(items)
    worker = ThreadPoolExecutor(1, thread_name_prefix="usertune-feed")
    try:
        pending = collections.deque(worker.submit(next, source) for _ in range(min(_STEPS_AHEAD, count)))
        for number in range(count):
            if number + _STEPS_AHEAD < count:
                pending.append(worker.submit(next, source))
            yield pending.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)
