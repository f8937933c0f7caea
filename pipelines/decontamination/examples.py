"""The fine-tuning data that a corpus is filtered against, numbered through all its datasets and splits.

When a post was stored as one example per sentence, no example is long enough to count as a shared passage. So a user's
short examples that share a date and a URL are also joined and compared as one post. Their original order is lost, which
only costs the runs of words that cross from one sentence to the next.

An example's id is twice its number. A post's id is one more than that of its first sentence.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from pipelines.dataset import Example, Split
from pipelines.dataset.manifest import SPLITS, Manifest, Shard, read_manifest
from pipelines.dataset.storage import check_sizes
from pipelines.decontamination.matching import QueryText
from pipelines.records.inheritance import collect_not_covered

_EXAMPLES_PER_READ = 1 << 14
# These bound the size of a post, which is sent between workers in one piece.
_MAX_SENTENCE_CHARACTERS = 1000
_MAX_SENTENCES_PER_POST = 256


class _ShardLocation(NamedTuple):
    folder: str
    split: str
    shard: Shard
    first_in_split: int  # the number, within its split, of the shard's first example


def is_post(ids: np.ndarray) -> np.ndarray:
    """Returns, for each id, whether it names a post and not a single example."""
    return ids % 2 == 1


class FineTuningExamples:
    """The examples of the `--against` datasets. It holds only what the manifests say, and opens a shard on demand."""

    def __init__(self, folders: Sequence[UPath]) -> None:
        by_fingerprint: dict[str, tuple[UPath, Manifest]] = {}  # so that two copies of a dataset count once
        for folder in sorted(folders, key=str):
            manifest = read_manifest(folder)
            check_sizes(folder, manifest.files)
            by_fingerprint[manifest.fingerprint] = folder, manifest
        manifests = [manifest for _, manifest in by_fingerprint.values()]
        self.has_private_data = any(not manifest.public for manifest in manifests)
        # If private data shaped a public corpus, any corpus that is filtered against it must disclose that too.
        self.not_covered = collect_not_covered(manifest for manifest in manifests if manifest.public)
        self.fingerprints = {str(folder): fingerprint for fingerprint, (folder, _) in by_fingerprint.items()}

        self._locations: list[_ShardLocation] = []
        self._first_numbers = [0]  # the number of each shard's first example, and last the count of all examples
        # In order of fingerprint: the numbers decide which examples stand for a full bucket, and paths must not.
        for fingerprint in sorted(by_fingerprint):
            self._add_dataset(*by_fingerprint[fingerprint])
        self.shard_count = len(self._locations)
        self.example_count = self._first_numbers[-1]
        self.total_bytes = sum(location.shard.records.size for location in self._locations)

    def _add_dataset(self, folder: UPath, manifest: Manifest) -> None:
        for split in SPLITS:
            first_in_split = 0
            for shard in manifest.splits[split]:
                self._locations.append(_ShardLocation(str(folder), split, shard, first_in_split))
                self._first_numbers.append(self._first_numbers[-1] + shard.examples)
                first_in_split += shard.examples

    def find_shards(self, ids: np.ndarray) -> np.ndarray:
        """Returns the number of the shard that holds each example or post."""
        return np.array(self._first_numbers, np.uint64).searchsorted(ids // 2, "right") - 1

    def read_shard(self, shard_number: int) -> Iterator[QueryText]:
        """Yields each example of the shard, and each post that its examples make up."""
        location = self._locations[shard_number]
        split = Split(UPath(location.folder), [location.shard])
        numbered_examples = enumerate(_read_all(split), self._first_numbers[shard_number])
        # In a public corpus, each example is treated as a user of its own.
        examples_per_user = split.examples_per_user.tolist() if split.users else itertools.repeat(1, split.examples)
        for example_count in examples_per_user:
            yield from _make_user_queries(itertools.islice(numbered_examples, example_count))

    def describe_location(self, query_id: int) -> dict[str, Any]:
        """Returns where an example, or a post's first sentence, is stored.

        With the result's fields, `open_dataset(dataset).split(split).read_flat([example])` reads it.
        """
        number, is_post_id = divmod(query_id, 2)
        shard_number = bisect.bisect_right(self._first_numbers, number) - 1
        location = self._locations[shard_number]
        number_in_split = location.first_in_split + number - self._first_numbers[shard_number]
        description = {"dataset": location.folder, "split": location.split, "example": number_in_split}
        if is_post_id:
            description["post"] = True
        return description


def _read_all(split: Split) -> Iterator[Example]:
    numbers = range(split.examples)
    for start in numbers[::_EXAMPLES_PER_READ]:
        yield from split.read_flat(numbers[start : start + _EXAMPLES_PER_READ])


def _make_user_queries(numbered_examples: Iterable[tuple[int, Example]]) -> Iterator[QueryText]:
    """Yields a query for each of one user's examples, and then one for each post of two or more of them."""
    sentences_by_post: dict[object, list[QueryText]] = defaultdict(list)
    for number, example in numbered_examples:
        query = QueryText(2 * number, example.text, example.url or "")
        yield query
        if (example.date or example.url) and len(example.text) <= _MAX_SENTENCE_CHARACTERS:
            sentences_by_post[example.date, example.url].append(query)
    for sentences in sentences_by_post.values():
        for start in range(0, len(sentences) - 1, _MAX_SENTENCES_PER_POST):
            in_post = sentences[start : start + _MAX_SENTENCES_PER_POST]
            yield QueryText(in_post[0].id + 1, "\n".join(sentence.text for sentence in in_post), "")
