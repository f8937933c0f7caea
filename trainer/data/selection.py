"""Chooses which of a user's text a private run trains on (Chua et al. 2024, arXiv 2406.14322).

Every choice is made from that user's data alone.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from accounting import Mechanism
from pipelines.dataset import Split
from trainer.config import Config, Selection
from trainer.data import feed
from trainer.data.tasks import Task, TextTask
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.encoded import EncodedExample
from trainer.models.network import Network
from trainer.models.storage import Model
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Ranking, private_sampler
from trainer.privacy.secret import Secret

# Some of one user's examples -> a number for each.
Measure = Callable[[Sequence[EncodedExample]], Sequence[float]]


def private_units(
    split: Split,
    mechanism: Mechanism,
    secret: Secret,
    config: Config,
    base: Model,
    task: Task,
    share: slice = slice(None),
) -> Callable[[int], list[Unit]]:
    """Returns step -> this host's `share` of the units that the mechanism draws, read and encoded."""
    selection = config.privacy.selection
    sampler = private_sampler(split, mechanism, secret, share, _ranking_for(selection, split, task, base))
    if selection == "random_chunk":
        assert task.kind == "text", "the config requires it"
        chunks = _RandomChunks(split, task, mechanism.examples_per_unit, secret)
        return lambda step: [chunks.unit_of(draw.user, step) for draw in sampler(step)]
    return lambda step: feed.read_units(split, sampler(step), task, config.model, secret, step)


def _example_chunks(split: Split, user: int) -> Iterator[list[tuple[int, int]]]:
    """Yields the (user, example) pairs of all of a user's examples, a limited number at a time."""
    numbers = range(split.examples_per_user[user])
    for start in range(0, len(numbers), feed.EXAMPLES_AT_ONCE):
        yield [(user, number) for number in numbers[start : start + feed.EXAMPLES_AT_ONCE]]


def _ranking_for(selection: Selection, split: Split, task: Task, base: Model) -> Ranking | None:
    """Returns the order in which a user's examples are preferred, or None if they are chosen at random."""
    if selection in ("random", "random_chunk"):
        return None
    measure = _loss_measure(base, task) if selection.endswith("perplexity") else _lengths
    sign = -1 if selection in ("longest", "highest_perplexity") else 1

    def ranking(user: int) -> np.ndarray:
        values: list[float] = []
        for pairs in _example_chunks(split, user):
            examples = task.encode(split.read(pairs))
            measured = iter(measure([example for example in examples if example is not None]))
            # An example that the task cannot use gets NaN, which sorts last.
            values += [math.nan if example is None else next(measured) for example in examples]
        return sign * np.array(values)

    return ranking


def _lengths(examples: Sequence[EncodedExample]) -> Sequence[float]:
    return [len(example) for example in examples]


def _loss_measure(base: Model, task: Task) -> Measure:
    """Returns the starting model's loss on each example's first window.

    Each call must hold only one user's examples. Beside another user's, their rounding would differ, which could
    change their order.
    """
    scorer = Scorer(Network(base.architecture), task.length)
    weights = scorer.place(base.weights)

    def losses(examples: Sequence[EncodedExample]) -> Sequence[float]:
        windows = [task.window(example) for example in examples]
        return [mean_loss([score]) for score in scorer(weights, windows)]

    return losses


class _RandomChunks:
    """Cuts windows at random offsets from all of a user's examples, laid end to end.

    Only the first example keeps its begin token. In each later one, the end token before it takes that place.
    """

    def __init__(self, split: Split, task: TextTask, chunks_per_user: int, secret: Secret) -> None:
        self._split = split
        self._task = task
        self._chunks_per_user = chunks_per_user
        self._secret = secret
        self._starts = functools.cache(self._find_starts)

    def unit_of(self, user: int, step: int) -> Unit:
        """Returns a user's windows for one step. There are fewer if fewer would hold all that the user wrote."""
        starts, length = self._starts(user), self._task.length
        total_inputs = int(starts[-1])
        count = min(self._chunks_per_user, math.ceil(total_inputs / length))
        words = self._secret.stream("chunks", step, self._split.user_id(user)).words(count)
        offsets = [int(word) % (max(0, total_inputs - length) + 1) for word in words]
        # For each window, the numbers of the examples that it overlaps.
        overlaps = [
            range(np.searchsorted(starts[1:], offset), np.searchsorted(starts[:-1], offset + length))
            for offset in offsets
        ]
        needed = sorted(set().union(*overlaps))
        encoded = self._task.encode(self._split.read([(user, number) for number in needed]))
        tokens_of = {number: example.tokens for number, example in zip(needed, encoded, strict=True)}

        def window(offset: int, overlap: range) -> EncodedExample:
            first = tokens_of[overlap[0]][offset - starts[overlap[0]] :][: length + 1]
            later = [tokens_of[number][1 : length + 1] for number in overlap[1:]]
            return EncodedExample.all_in_loss(np.concatenate([first, *later])[: length + 1])

        return tuple(map(window, offsets, overlaps))

    def _find_starts(self, user: int) -> np.ndarray:
        """Returns the offset at which each of a user's examples starts, and then the offset at which the last ends."""
        sizes = []
        for pairs in _example_chunks(self._split, user):
            sizes += [example.input_count for example in self._task.encode(self._split.read(pairs))]
        return np.cumsum([0, *sizes])
