"""Chooses which of a user's text a private run trains on (Chua et al. 2024, arXiv 2406.14322).

Every choice is made from that user's data alone.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from accounting import Mechanism
from pipelines.dataset import Example, Split
from trainer.config import Config, Selection
from trainer.data import feed
from trainer.data.long_records import piece_count, piece_of
from trainer.data.tasks import Task, TextTask, pick_first
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.encoded import EncodedExample
from trainer.models.network import Network
from trainer.models.storage import Model
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Ranking, private_sampler
from trainer.privacy.secret import Secret

# Some of one user's examples -> a number for each. One that the task cannot use gets NaN, which sorts last.
Measure = Callable[[Iterable[Example]], Sequence[float]]

_EXAMPLES_AT_ONCE = 1024
_PIECES_AT_ONCE = 256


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


def _example_chunks(split: Split, user: int) -> Iterator[Iterator[Example]]:
    """Yields all of a user's examples, a limited number at a time."""
    numbers = range(split.examples_per_user[user])
    for start in numbers[::_EXAMPLES_AT_ONCE]:
        yield split.stream_user(user, numbers[start : start + _EXAMPLES_AT_ONCE])


def _ranking_for(selection: Selection, split: Split, task: Task, base: Model) -> Ranking | None:
    """Returns the order in which a user's examples are preferred, or None if they are chosen at random."""
    if selection in ("random", "random_chunk"):
        return None
    measure = _loss_measure(base, task) if selection.endswith("perplexity") else task.token_counts
    sign = -1 if selection in ("longest", "highest_perplexity") else 1

    def ranking(user: int) -> np.ndarray:
        return sign * np.array([value for examples in _example_chunks(split, user) for value in measure(examples)])

    return ranking


def _loss_measure(base: Model, task: Task) -> Measure:
    """Returns the starting model's loss on each example's first window.

    Each call must hold only one user's examples. Beside another user's, their rounding would differ, which could
    change their order.
    """
    scorer = Scorer(Network(base.architecture), task.length)
    weights = scorer.place(base.weights)

    def losses(examples: Iterable[Example]) -> Sequence[float]:
        windows = task.windows(examples, itertools.repeat(pick_first))
        scores = scorer(weights, [window for window in windows if window is not None])
        return [math.nan if window is None else mean_loss([next(scores)]) for window in windows]

    return losses


class _RandomChunks:
    """Cuts windows at random offsets from all of a user's examples, laid end to end.

    Only the first example keeps its begin token. In each later one, the end token before it takes that place. A long
    example is tokenized in pieces, so that a step reads only those around its windows.
    """

    def __init__(self, split: Split, task: TextTask, chunks_per_user: int, secret: Secret) -> None:
        self._split = split
        self._task = task
        self._chunks_per_user = chunks_per_user
        self._secret = secret
        self._layout_of = functools.cache(self._find_layout)

    def unit_of(self, user: int, step: int) -> Unit:
        """Returns a user's windows for one step. There are fewer if fewer would hold all that the user wrote."""
        (pieces, starts), length = self._layout_of(user), self._task.length
        total_inputs = int(starts[-1])
        count = min(self._chunks_per_user, math.ceil(total_inputs / length))
        words = self._secret.stream("chunks", step, self._split.user_id(user)).words(count)
        offsets = [int(word) % (max(0, total_inputs - length) + 1) for word in words]
        # For each window, the numbers of the pieces that it overlaps.
        overlaps = [
            range(np.searchsorted(starts[1:], offset), np.searchsorted(starts[:-1], offset + length))
            for offset in offsets
        ]
        needed = sorted(set().union(*overlaps))
        tokens_of = dict(zip(needed, self._encode(self._read_pieces(user, pieces[needed])), strict=True))

        def window(offset: int, overlap: range) -> EncodedExample:
            first = tokens_of[overlap[0]][offset - starts[overlap[0]] :][: length + 1]
            later = [tokens_of[number][1 : length + 1] for number in overlap[1:]]
            return EncodedExample.all_in_loss(np.concatenate([first, *later])[: length + 1])

        return tuple(map(window, offsets, overlaps))

    def _find_layout(self, user: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each piece of a user's text as (example, piece), and the offsets at which they start and end."""
        pieces = []

        def texts() -> Iterator[tuple[str, bool]]:
            for number, example in enumerate(itertools.chain.from_iterable(_example_chunks(self._split, user))):
                for piece in range(piece_count(example.text, self._task.whole_characters)):
                    pieces.append((number, piece))
                    yield self._piece(example, piece)

        starts = np.cumsum([0, *(len(tokens) - 1 for tokens in self._encode(texts()))])
        return np.array(pieces, np.int32), starts

    def _read_pieces(self, user: int, pieces: np.ndarray) -> Iterator[tuple[str, bool]]:
        """Yields these pieces of a user's text, which must be in order."""
        numbers = np.unique(pieces[:, 0])
        examples = self._split.stream_user(user, numbers)
        for number, example in zip(numbers, examples, strict=True):
            yield from (self._piece(example, piece) for piece in pieces[pieces[:, 0] == number, 1].tolist())

    def _piece(self, example: Example, number: int) -> tuple[str, bool]:
        """Returns a piece's text, and whether the example ends with it."""
        count = piece_count(example.text, self._task.whole_characters)
        return piece_of(example.text, number, count), number == count - 1

    def _encode(self, pieces: Iterator[tuple[str, bool]]) -> Iterator[np.ndarray]:
        """Yields each piece's tokens, with the end token only where its example ends."""
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            for (_, is_last), tokens in zip(
                batch, self._task.tokenizer.encode([text for text, _ in batch]), strict=True
            ):
                yield tokens if is_last else tokens[:-1]
