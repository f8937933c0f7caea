"""Shuffled epochs, for training without privacy. Private runs never use this: they sample by Poisson."""

import collections
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pipelines.dataset import Split
from trainer.config import Config
from trainer.data.feed import Batch, read_units
from trainer.data.tasks import Text
from trainer.models.tokenizer import Tokenizer
from trainer.privacy.batching import Unit, tokens_in
from trainer.privacy.sampling import Draw
from trainer.privacy.secret import Secret

_ROUNDS = 6
_DOCUMENTS_AT_ONCE = 4


def shuffled(place: int, size: int, seed: int) -> int:
    """The item at a place in endless epochs, each a new order of range(size).

    A Feistel network gives the order, so that a billion documents need no table.
    """
    epoch, item = divmod(place, size)
    half = max(1, (size.bit_length() + 1) // 2)
    while True:
        left, right = divmod(item, 1 << half)
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) % (1 << half))
        item = (left << half) | right
        if item < size:
            return item


def shuffled_units(
    split: Split, task: Text, config: Config, secret: Secret, batch_size: int, share: slice = slice(None)
) -> Callable[[int], list[Unit]]:
    starts = np.concatenate([[0], np.cumsum(split.examples_per_user)])

    def units_at(step: int) -> list[Unit]:
        places = range(step * batch_size, (step + 1) * batch_size)[share]
        numbers = [shuffled(place, split.examples, config.training.init_seed) for place in places]
        if not split.users:
            return [(task.window(tokens),) for tokens in task.encode(split.read_flat(numbers)) if len(tokens)]
        users = np.searchsorted(starts, numbers, side="right") - 1
        examples = np.array(numbers, np.int64) - starts[users]
        draws = [Draw(user, (example,)) for user, example in zip(users.tolist(), examples.tolist(), strict=True)]
        return read_units(split, draws, task, config.model, secret, step)

    return units_at


def packed_batches(
    split: Split, tokenizer: Tokenizer, length: int, seed: int, cursors: np.ndarray, share: slice = slice(None)
) -> Iterator[Batch]:
    """Documents end to end, cut into full rows.

    Each row of the batch has a stream of documents to itself, so a host reads only its `share` of the rows.
    A row's cursor is the number of documents that it has finished, and an offset in the next.
    """
    streams = {row: _Stream(*cursors[row].tolist()) for row in range(len(cursors))[share]}
    while True:
        while short := [row for row, stream in streams.items() if stream.tokens_left() < length]:
            wanted = [(row, streams[row].next_to_read() + more) for row in short for more in range(_DOCUMENTS_AT_ONCE)]
            numbers = [shuffled(turn * len(cursors) + row, split.examples, seed) for row, turn in wanted]
            encoded = tokenizer.encode([example.text for example in split.read_flat(numbers)])
            for (row, _), tokens in zip(wanted, encoded, strict=True):
                streams[row].documents.append(tokens)
        units = [tuple(stream.cut(length)) for stream in streams.values()]
        reached = np.zeros_like(cursors)
        for row, stream in streams.items():
            reached[row] = stream.finished, stream.offset
        yield Batch(units, reached)


@dataclass
class _Stream:
    finished: int
    offset: int
    documents: collections.deque[np.ndarray] = field(default_factory=collections.deque)

    def next_to_read(self) -> int:
        return self.finished + len(self.documents)

    def tokens_left(self) -> int:
        return tokens_in(tuple(self.documents)) - self.offset

    def cut(self, room: int) -> Iterator[np.ndarray]:
        while room:
            part = self.documents[0][self.offset : self.offset + room + 1]
            self.offset, room = self.offset + len(part) - 1, room - len(part) + 1
            if self.offset == len(self.documents[0]) - 1:
                self.documents.popleft()
                self.finished, self.offset = self.finished + 1, 0
            yield part
