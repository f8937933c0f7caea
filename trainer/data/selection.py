"""Chooses which of a user's text is used (Chua et al. 2024, arXiv 2406.14322), from that user's data alone."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from accounting import Mechanism
from pipelines.dataset import Split
from trainer.config import Config, Selection
from trainer.data import feed
from trainer.data.tasks import Text, task_for
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.network import Network
from trainer.models.storage import Model
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Ranking, private_sampler
from trainer.privacy.secret import Secret

_EXAMPLES_AT_ONCE = 1024


def private_units(
    split: Split,
    mechanism: Mechanism,
    secret: Secret,
    config: Config,
    base: Model,
    share: slice = slice(None),
    task: Text | None = None,
) -> Callable[[int], list[Unit]]:
    """Gives this host's `share` of a step's units."""
    task, selection = task or task_for(config, base.tokenizer), config.privacy.selection
    sampler = private_sampler(split, mechanism, secret, share, _ranking(selection, split, task, base))
    if selection == "random_chunk":
        chunks = _Chunks(split, task, mechanism.group_size, secret)
        return lambda step: [chunks.of(draw.user, step) for draw in sampler(step)]
    return lambda step: feed.read_units(split, sampler(step), task, config.model, secret, step)


def _encoded(split: Split, task: Text, user: int) -> Iterator[list[np.ndarray]]:
    """All of a user's examples, some at a time."""
    numbers = range(split.examples_per_user[user])
    for start in numbers[::_EXAMPLES_AT_ONCE]:
        yield task.encode(split.read([(user, number) for number in numbers[start : start + _EXAMPLES_AT_ONCE]]))


def _ranking(selection: Selection, split: Split, task: Text, base: Model) -> Ranking | None:
    if selection in ("random", "random_chunk"):
        return None
    measure = _losses_under(base, task) if selection.endswith("perplexity") else _lengths
    sign = -1 if selection in ("longest", "highest_perplexity") else 1

    def ranking(user: int) -> np.ndarray:
        """An example that the task cannot use gets NaN, which sorts last."""
        values: list[float] = []
        for examples in _encoded(split, task, user):
            measured = iter(measure([example for example in examples if len(example)]))
            values += [next(measured) if len(example) else math.nan for example in examples]
        return sign * np.array(values)

    return ranking


def _lengths(examples: Sequence[np.ndarray]) -> Sequence[float]:
    return [len(example) for example in examples]


def _losses_under(base: Model, task: Text) -> Callable[[Sequence[np.ndarray]], Sequence[float]]:
    """Each call holds one user's examples. Beside another user's, a change in rounding could change their order."""
    scorer = Scorer(Network(base.architecture), task.length)
    weights = scorer.place(base.weights)
    return lambda examples: [mean_loss([score]) for score in scorer(weights, [task.window(one) for one in examples])]


class _Chunks:
    """Windows at random offsets in all of a user's records, laid end to end after one begin marker."""

    def __init__(self, split: Split, task: Text, group_size: int, secret: Secret) -> None:
        self._split, self._task, self._group_size, self._secret = split, task, group_size, secret
        self._starts = functools.cache(self._find_starts)

    def _find_starts(self, user: int) -> np.ndarray:
        """Where each record's begin marker would lie, which is on the end marker before it. The last is the end."""
        sizes = [len(tokens) - 1 for some in _encoded(self._split, self._task, user) for tokens in some]
        return np.cumsum([0, *sizes])

    def of(self, user: int, step: int) -> Unit:
        """G windows, or as few as would hold all that the user wrote."""
        starts, length = self._starts(user), self._task.length
        count = min(self._group_size, math.ceil(starts[-1] / length))
        words = self._secret.stream("chunks", step, self._split.user_id(user)).words(count)
        offsets = [int(word) % (max(0, int(starts[-1]) - length) + 1) for word in words]
        spans = [range(np.searchsorted(starts[1:], one), np.searchsorted(starts[:-1], one + length)) for one in offsets]
        needed = sorted({number for span in spans for number in span})
        encoded = self._task.encode(self._split.read([(user, number) for number in needed]))
        records = dict(zip(needed, encoded, strict=True))

        def window(offset: int, span: range) -> np.ndarray:
            head = records[span[0]][offset - starts[span[0]] :][: length + 1]
            return np.concatenate([head, *(records[number][1 : length + 1] for number in span[1:])])[: length + 1]

        return tuple(map(window, offsets, spans))
