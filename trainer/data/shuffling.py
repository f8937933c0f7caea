"""Shuffled epochs, for training without privacy. A private run never uses them: it samples by Poisson."""

import collections
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pipelines.dataset import Split
from trainer.config import Config
from trainer.data.feed import Batch, read_units
from trainer.data.long_records import piece_count, piece_of
from trainer.data.tasks import Task
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer
from trainer.privacy.batching import Unit
from trainer.privacy.sampling import Draw
from trainer.privacy.secret import Secret

_FEISTEL_ROUNDS = 6
_DOCUMENTS_AT_ONCE = 4
_MAX_WHOLE_CHARACTERS = 1 << 20


def shuffled(position: int, size: int, seed: int) -> int:
    """Returns the item at a position in endless epochs, each of which is a new order of range(size).

    A Feistel network gives the order, so that a billion documents need no table.
    """
    epoch, item = divmod(position, size)
    half_bits = max(1, (size.bit_length() + 1) // 2)
    # The network permutes a range of up to four times the size, so it is applied until it lands inside.
    while True:
        left, right = divmod(item, 1 << half_bits)
        for round_number in range(_FEISTEL_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {round_number} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) % (1 << half_bits))
        item = (left << half_bits) | right
        if item < size:
            return item


def shuffled_units(
    split: Split, task: Task, config: Config, secret: Secret, share: slice = slice(None)
) -> Callable[[int], list[Unit]]:
    """Returns step -> this host's `share` of the step's examples, each as a unit of its own."""
    batch_size = config.privacy.expected_units
    first_example_of_user = np.concatenate([[0], np.cumsum(split.examples_per_user)])

    def units_at(step: int) -> list[Unit]:
        positions = range(step * batch_size, (step + 1) * batch_size)[share]
        numbers = [shuffled(position, split.examples, config.training.init_seed) for position in positions]
        if not split.users:
            return [(window,) for window in task.first_windows(split.stream(numbers))]
        users = np.searchsorted(first_example_of_user, numbers, side="right") - 1
        examples = np.array(numbers, np.int64) - first_example_of_user[users]
        draws = [Draw(user, (example,)) for user, example in zip(users.tolist(), examples.tolist(), strict=True)]
        return read_units(split, draws, task, config.model, secret, step)

    return units_at


def packed_batches(
    split: Split, tokenizer: Tokenizer, length: int, seed: int, cursors: np.ndarray, share: slice = slice(None)
) -> Iterator[Batch]:
    """Yields a public corpus's documents end to end, cut into full rows.

    Each row of the batch has a queue of documents to itself, so a host reads only its `share` of the rows. A row's
    cursor is the number of documents that it has finished, and its offset in the next.
    """
    row_count = len(cursors)
    queues = {row: _DocumentQueue(*cursors[row].tolist()) for row in range(row_count)[share]}

    def read_more(rows: list[int]) -> None:
        wanted = [(row, queues[row].next_to_read() + ahead) for row in rows for ahead in range(_DOCUMENTS_AT_ONCE)]
        numbers = [shuffled(turn * row_count + row, split.examples, seed) for row, turn in wanted]
        documents = _encode_whole(tokenizer, [example.text for example in split.read_flat(numbers)])
        for (row, _), tokens in zip(wanted, documents, strict=True):
            queues[row].documents.append(tokens)

    while True:
        while short_rows := [row for row, queue in queues.items() if queue.inputs_left() < length]:
            read_more(short_rows)
        units = [tuple(queue.take(length)) for queue in queues.values()]
        # The other hosts' rows stay zero, so that adding up all hosts' cursors gives the whole.
        next_cursors = np.zeros_like(cursors)
        for row, queue in queues.items():
            next_cursors[row] = queue.finished, queue.offset
        yield Batch(units, next_cursors)


def _encode_whole(tokenizer: Tokenizer, texts: list[str]) -> list[np.ndarray]:
    """Returns each text's tokens. A very long text is tokenized in pieces, which takes far less memory."""
    documents = tokenizer.encode([text if len(text) <= _MAX_WHOLE_CHARACTERS else "" for text in texts])
    for index, text in enumerate(texts):
        if (count := piece_count(text, _MAX_WHOLE_CHARACTERS)) > 1:
            pieces = [tokenizer.encode([piece_of(text, number, count)])[0][1:-1] for number in range(count)]
            documents[index] = np.concatenate([[tokenizer.begin], *pieces, [tokenizer.end]], dtype=np.int32)
    return documents


@dataclass
class _DocumentQueue:
    """The documents of one row that have been read and not yet finished. `offset` is a place in the first."""

    finished: int
    offset: int
    documents: collections.deque[np.ndarray] = field(default_factory=collections.deque)

    def next_to_read(self) -> int:
        return self.finished + len(self.documents)

    def inputs_left(self) -> int:
        return sum(len(tokens) - 1 for tokens in self.documents) - self.offset

    def take(self, inputs: int) -> Iterator[EncodedExample]:
        """Yields parts of documents that together have this many inputs, and moves on past them."""
        while inputs:
            part = EncodedExample.all_in_loss(self.documents[0][self.offset : self.offset + inputs + 1])
            self.offset += part.input_count
            inputs -= part.input_count
            if self.offset == len(self.documents[0]) - 1:
                self.documents.popleft()
                self.finished += 1
                self.offset = 0
            yield part
