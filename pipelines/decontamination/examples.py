"""The fine-tuning data that a corpus is filtered against, numbered through all its datasets and splits.

A post that was cut into sentences has none long enough for a passage. So a user's short examples that share a date
and a URL are also compared together, as one post. Their order is lost, which only costs the runs across two of them.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from pipelines.dataset import Example, Split
from pipelines.dataset.manifest import SPLITS, Shard, read_manifest
from pipelines.dataset.storage import check_sizes
from pipelines.decontamination.matching import Witness
from pipelines.records.inheritance import inherited

_READ_AT_ONCE = 1 << 14
# These bound the text of a post, which travels whole.
_LONGEST_SENTENCE = 1000
_MOST_SENTENCES = 256


class _Part(NamedTuple):
    folder: str
    split: str
    shard: Shard
    first_in_split: int


def is_post(ids: np.ndarray) -> np.ndarray:
    """An example's id is twice its number. A post's is one more than that of its first sentence."""
    return ids % 2 == 1


class Examples:
    """Holds the manifests only. A worker opens the one shard that it needs."""

    def __init__(self, folders: Sequence[UPath]) -> None:
        manifests = {}
        for folder in sorted(folders, key=str):
            manifest = read_manifest(folder)
            check_sizes(folder, manifest.files)
            manifests[manifest.fingerprint] = folder, manifest
        self.private = any(not manifest.public for _, manifest in manifests.values())
        # A public corpus that private data shaped passes that on to whatever it filters.
        self.not_covered = inherited(manifest for _, manifest in manifests.values() if manifest.public)
        self.fingerprints = {str(folder): fingerprint for fingerprint, (folder, _) in manifests.items()}
        self._parts: list[_Part] = []
        self._firsts = [0]
        # By content, since the numbers decide who stands for a full bucket, and paths must not.
        for _, (folder, manifest) in sorted(manifests.items()):
            for split in SPLITS:
                first = self._firsts[-1]
                for shard in manifest.splits[split]:
                    self._parts.append(_Part(str(folder), split, shard, self._firsts[-1] - first))
                    self._firsts.append(self._firsts[-1] + shard.examples)
        self.shards, self.count = len(self._parts), self._firsts[-1]
        self.size = sum(part.shard.records.size for part in self._parts)

    def shards_of(self, ids: np.ndarray) -> np.ndarray:
        return np.array(self._firsts, np.uint64).searchsorted(ids // 2, "right") - 1

    def read(self, shard: int) -> Iterator[Witness]:
        """Each example of the shard, and each post."""
        part = self._parts[shard]
        split = Split(UPath(part.folder), [part.shard])
        numbers = range(split.examples)
        examples = (
            example
            for start in numbers[::_READ_AT_ONCE]
            for example in split.read_flat(numbers[start : start + _READ_AT_ONCE])
        )
        numbered = enumerate(examples, self._firsts[shard])
        for count in split.examples_per_user.tolist() if split.users else itertools.repeat(1, split.examples):
            yield from _of_one_user(itertools.islice(numbered, count))

    def place(self, id: int) -> dict[str, Any]:
        """Where `open_dataset(dataset).split(split).read_flat([example])` finds it, or a post's first sentence."""
        number, post = divmod(id, 2)
        shard = bisect.bisect_right(self._firsts, number) - 1
        part = self._parts[shard]
        example = part.first_in_split + number - self._firsts[shard]
        return {"dataset": part.folder, "split": part.split, "example": example} | ({"post": True} if post else {})


def _of_one_user(numbered: Iterable[tuple[int, Example]]) -> Iterator[Witness]:
    posts: dict[object, list[Witness]] = defaultdict(list)
    for number, example in numbered:
        yield (witness := Witness(2 * number, example.text, example.url or ""))
        if (example.date or example.url) and len(example.text) <= _LONGEST_SENTENCE:
            posts[example.date, example.url].append(witness)
    for sentences in posts.values():
        for start in range(0, len(sentences) - 1, _MOST_SENTENCES):
            some = sentences[start : start + _MOST_SENTENCES]
            yield Witness(some[0].id + 1, "\n".join(sentence.text for sentence in some), "")
