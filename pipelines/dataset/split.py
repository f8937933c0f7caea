"""Random access to the users and examples of one split."""

import tempfile
from collections.abc import Sequence

import google_crc32c
import numpy as np
from upath import UPath

from pipelines.dataset.errors import altered
from pipelines.dataset.example import Example, decode_example
from pipelines.dataset.manifest import Shard
from pipelines.dataset.shard import EXAMPLE_ROW, USER_ROW
from pipelines.dataset.storage import read_checked, read_spans


def _load_indexes(folder: UPath, shards: Sequence[Shard]) -> tuple[np.ndarray, np.ndarray]:
    """The split's user table in memory, and its example table mapped from one local copy.

    The copy takes one descriptor however many shards there are, and cannot change after its check.
    """
    users = [np.empty(0, USER_ROW)]
    with tempfile.TemporaryFile() as copy:
        for shard, data in zip(shards, read_checked(folder, [s.index for s in shards]), strict=True):
            users.append(np.frombuffer(data, USER_ROW, shard.users).copy())
            copy.write(memoryview(data)[users[-1].nbytes :])
        copy.flush()
        examples = np.memmap(copy, EXAMPLE_ROW, "r") if copy.tell() else np.empty(0, EXAMPLE_ROW)
    return np.concatenate(users), examples


def _check_range(what: str, numbers: np.ndarray, limit: np.ndarray | int) -> None:
    outside = (numbers < 0) | (numbers >= limit)
    if outside.any():
        raise IndexError(f"{what} {numbers[outside][0]} is out of range")


class Split:
    """Train, validation or test. Nothing changes after opening, so threads may share one."""

    def __init__(self, folder: UPath, shards: Sequence[Shard]) -> None:
        users, self._rows = _load_indexes(folder, shards)
        self.users: int = len(users)
        self.examples: int = len(self._rows)
        self.examples_per_user: np.ndarray = users["examples"].astype(np.int64)
        self.examples_per_user.flags.writeable = False
        self._folder = folder
        self._user_ids = users["id"]
        self._first_example = np.cumsum(self.examples_per_user) - self.examples_per_user
        self._shard_ends = np.cumsum([shard.examples for shard in shards], dtype=np.int64)
        self._shard_names = [shard.records.name for shard in shards]

    def user_id(self, user: int) -> bytes:
        """The stored hash of a user's id."""
        if not 0 <= user < self.users:
            raise IndexError(f"user {user} is out of range")
        return self._user_ids[user].tobytes()

    def read(self, pairs: Sequence[tuple[int, int]] | np.ndarray) -> list[Example]:
        """The examples at (user number, example number within that user), in the order asked."""
        users, within = np.asarray(pairs, np.int64).reshape(-1, 2).T
        _check_range("user", users, self.users)
        _check_range("a user's example", within, self.examples_per_user[users])
        return self.read_flat(self._first_example[users] + within)

    def read_flat(self, numbers: Sequence[int] | np.ndarray) -> list[Example]:
        """The examples with these numbers, counted through the split user by user, in the order asked."""
        wanted, places = np.unique(np.asarray(numbers, np.int64), return_inverse=True)
        _check_range("example", wanted, self.examples)
        rows = self._rows[wanted]
        shards = np.searchsorted(self._shard_ends, wanted, "right")
        offsets, sizes = rows["offset"].astype(np.int64), rows["size"].astype(np.int64)
        found = read_spans(self._folder, self._shard_names, shards, offsets, sizes)
        checksums = np.fromiter(map(google_crc32c.value, found), np.uint32, len(found))
        if (wrong := np.flatnonzero(checksums != rows["crc32c"])).size:
            shard = self._folder / self._shard_names[shards[wrong[0]]]
            raise altered(shard, f"does not match its index at byte {offsets[wrong[0]]:,}")
        examples = [decode_example(data) for data in found]
        return [examples[place] for place in places.tolist()]
