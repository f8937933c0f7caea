"""Turns a step's draw into tokens, ahead of the device."""

import collections
import itertools
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from pipelines.dataset import Split
from trainer.config import ModelConfig
from trainer.data.tasks import Text
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Draw
from trainer.privacy.secret import Secret

Item = TypeVar("Item")

_STEPS_AHEAD = 2
_EXAMPLES_AT_ONCE = 1024


class Batch(NamedTuple):
    units: list[Unit]
    # Where each row of a packed corpus goes on after this step. Draws of users and examples need no such memory.
    cursors: np.ndarray | None = None


def read_units(
    split: Split, draws: list[Draw], task: Text, config: ModelConfig, secret: Secret, step: int
) -> list[Unit]:
    """A unit for each draw. It lacks the examples that the task cannot use, and so may be empty."""

    def window(tokens: np.ndarray, user: int, example: int) -> np.ndarray:
        def at_random(options: int) -> int:
            return int(secret.stream("window", step, split.user_id(user), example).words(1)[0]) % options

        return task.window(tokens, at_random) if config.window == "random" else task.window(tokens)

    pairs = [(draw.user, example) for draw in draws for example in draw.examples]
    windows: list[np.ndarray] = []
    for start in range(0, len(pairs), _EXAMPLES_AT_ONCE):
        some = pairs[start : start + _EXAMPLES_AT_ONCE]
        encoded = task.encode(split.read(some))
        windows += [window(tokens, *pair) for tokens, pair in zip(encoded, some, strict=True)]
    remaining = iter(windows)
    return [tuple(filter(len, itertools.islice(remaining, len(draw.examples)))) for draw in draws]


def ahead(items: Iterable[Item], count: int) -> Generator[Item, None, None]:
    """The first `count` items, made in a background thread. Its errors surface in their turn."""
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
