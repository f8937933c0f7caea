"""Random access to the users and examples of one split."""

import copy
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import google_crc32c
import numpy as np
from upath import UPath

from pipelines.dataset.errors import DataError, altered_dataset_error
from pipelines.dataset.example import Example, decode_example
from pipelines.dataset.manifest import Shard
from pipelines.dataset.shard import EXAMPLE_ROW, USER_ROW
from pipelines.dataset.storage import LocalCopy, read_checked, read_spans

_STREAMED_BYTES = 32 << 20
_ITERATED_EXAMPLES = 1 << 14  # how many examples an iteration looks up at a time

# The shards' numbers, the offsets and the sizes of some spans of bytes -> those bytes.
ReadSpans = Callable[[np.ndarray, np.ndarray, np.ndarray], list[bytes]]


def _load_indexes(folder: UPath, shards: Sequence[Shard]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the split's user table, in memory, and its example table, memory-mapped from one local copy.

    The copy takes one file descriptor however many shards there are, and cannot change after its hashes were checked.
    """
    user_tables = [np.empty(0, USER_ROW)]
    with tempfile.TemporaryFile() as local_copy:
        indexes = read_checked(folder, [shard.index for shard in shards])
        for shard, index in zip(shards, indexes, strict=True):
            user_table = np.frombuffer(index, USER_ROW, shard.users).copy()
            user_tables.append(user_table)
            local_copy.write(memoryview(index)[user_table.nbytes :])
        local_copy.flush()
        # An empty file cannot be mapped.
        example_table = np.memmap(local_copy, EXAMPLE_ROW, "r") if local_copy.tell() else np.empty(0, EXAMPLE_ROW)
    return np.concatenate(user_tables), example_table


def _check_range(noun: str, numbers: np.ndarray, limit: np.ndarray | int) -> None:
    """Raises IndexError unless 0 <= number < limit for all the numbers."""
    outside = (numbers < 0) | (numbers >= limit)
    if outside.any():
        raise IndexError(f"{noun} {numbers[outside][0]} is out of range")


class UserExamples(NamedTuple):
    """One user, with all the examples that a split has of them."""

    user_id: bytes  # the stored hash of the id; a dataset does not hold the id itself
    examples: list[Example]


class Split:
    """The train, validation or test split of a dataset.

    `users` and `examples` are counts, and both users and examples are numbered from 0. Nothing changes after opening,
    so threads may share a split.
    """

    def __init__(self, folder: UPath, shards: Sequence[Shard]) -> None:
        user_table, self._example_table = _load_indexes(folder, shards)
        self.users: int = len(user_table)
        self.examples: int = len(self._example_table)
        self.examples_per_user: np.ndarray = user_table["examples"].astype(np.int64)
        self.examples_per_user.flags.writeable = False
        self._folder = folder
        self._user_ids = user_table["id"]
        # For each user, the number of their first example within the split.
        self._first_example = np.cumsum(self.examples_per_user) - self.examples_per_user
        self._shard_ends = np.cumsum([shard.examples for shard in shards], dtype=np.int64)
        self._shard_files = [shard.records for shard in shards]
        self._read_spans: ReadSpans = functools.partial(read_spans, folder, [file.name for file in self._shard_files])

    def __iter__(self) -> Iterator[Example]:
        """Yields every example, user by user, and holds only a limited amount of them in memory."""
        for start in range(0, self.examples, _ITERATED_EXAMPLES):
            yield from self.stream(np.arange(start, min(start + _ITERATED_EXAMPLES, self.examples)))

    def by_user(self) -> Iterator[UserExamples]:
        """Yields each user with their examples, in the order of the users' numbers."""
        if self.examples and not self.users:
            raise DataError(f"{self._folder} is a public corpus, which has no users. Iterate over the split itself.")
        examples = iter(self)
        for user, count in enumerate(self.examples_per_user):
            yield UserExamples(self.user_id(user), list(itertools.islice(examples, count)))

    def user_id(self, user: int) -> bytes:
        """Returns the stored hash of the id of the user with this number."""
        if not 0 <= user < self.users:
            raise IndexError(f"user {user} is out of range")
        return self._user_ids[user].tobytes()

    def read(self, pairs: Sequence[tuple[int, int]] | np.ndarray) -> list[Example]:
        """Reads the example at each (user number, example number within that user), in the order asked."""
        return self.read_flat(self.flat_numbers(pairs))

    def flat_numbers(self, pairs: Sequence[tuple[int, int]] | np.ndarray) -> np.ndarray:
        """Returns the number within the split of the example at each (user number, example number within that user)."""
        users, within_user = np.asarray(pairs, np.int64).reshape(-1, 2).T
        _check_range("user", users, self.users)
        _check_range("a user's example", within_user, self.examples_per_user[users])
        return self._first_example[users] + within_user

    def stream(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Example]:
        """Yields what `read_flat` returns, and holds only a limited amount of it in memory, however large each is."""
        numbers = np.asarray(numbers, np.int64)
        _check_range("example", numbers, self.examples)
        batch_of_each = np.cumsum(self.stored_sizes(numbers), dtype=np.int64) // _STREAMED_BYTES
        for batch in np.split(numbers, np.flatnonzero(np.diff(batch_of_each)) + 1):
            yield from self.read_flat(batch)

    def stream_user(self, user: int, numbers: Iterable[int]) -> Iterator[Example]:
        """Yields those of one user's examples that have these numbers within the user, as `stream` does."""
        return self.stream(self.flat_numbers([(user, number) for number in numbers]))

    def stored_sizes(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the bytes that each of these examples takes in its shard."""
        return self._example_table["size"][numbers]

    def with_local_copy(self) -> Self:
        """Returns a split that reads from a copy of the shards in a temporary file, which is deleted with it."""
        copied = copy.copy(self)
        copied._read_spans = LocalCopy(self._folder, self._shard_files).read_spans
        return copied

    def read_flat(self, numbers: Sequence[int] | np.ndarray) -> list[Example]:
        """Reads the examples with these numbers, in the order asked. The numbers run through the split user by user.

        Raises DataError if an example does not match the checksum in its index.
        """
        unique_numbers, requested_order = np.unique(np.asarray(numbers, np.int64), return_inverse=True)
        _check_range("example", unique_numbers, self.examples)
        rows = self._example_table[unique_numbers]
        shard_numbers = np.searchsorted(self._shard_ends, unique_numbers, "right")
        offsets = rows["offset"].astype(np.int64)
        sizes = rows["size"].astype(np.int64)
        serialized = self._read_spans(shard_numbers, offsets, sizes)

        checksums = np.fromiter(map(google_crc32c.value, serialized), np.uint32, len(serialized))
        mismatches = np.flatnonzero(checksums != rows["crc32c"])
        if mismatches.size:
            first = mismatches[0]
            shard_path = self._folder / self._shard_files[shard_numbers[first]].name
            raise altered_dataset_error(shard_path, f"does not match its index at byte {offsets[first]:,}")

        examples = [decode_example(data) for data in serialized]
        return [examples[position] for position in requested_order.tolist()]
