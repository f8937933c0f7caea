"""The `grouper` source: shards that Dataset Grouper wrote. Each record is a group, and holds no key."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.tfrecords import MAX_GROUP_SIZE, is_tfrecord, parse_example, parse_group, read_records
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, malformed, too_large
from pipelines.sources.tf_examples import BadFeature, ExampleSource, Features, Lookup, named_split

_SHARD_NUMBER = re.compile(r"-\d{5,}-of-\d{5,}")
_NOT_RECORDS = re.compile(r"\.(?:index|csv|txt|jsonl?)\b")
_KEYLESS = (
    "The data came in groups without keys, and each group was taken as one user. "
    "A person whose text lies in several groups counts as several users."
)


@dataclass(frozen=True, kw_only=True)
class Grouper(ExampleSource):
    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        lookup = self.lookup(file)
        for number, data in read_records(file, MAX_GROUP_SIZE):
            if (examples := parse_group(data)) is not None:
                yield from self._group(file, number, examples, lookup)
            elif parse_example(data):
                raise DataError(f"{file} holds single examples, not groups of them. Use the source tfds.")
            else:
                yield malformed(number, "not a SequenceExample with the feature list serialized_bytes")
        lookup.finish()

    def _group(self, file: UPath, number: int, examples: list[bytes], lookup: Lookup) -> Iterator[Record | Dropped]:
        usable = []
        owners: set[str | None] = set()
        for example in examples:
            if len(example) > MAX_RECORD_SIZE:
                raise too_large(file, number)
            try:
                if (features := parse_example(example)) is None:
                    raise BadFeature("it holds something that is not a tf.Example")
                lookup.see(features)
                owners.add(self.owner(file, number, features))
                usable.append(features)
            except BadFeature as error:
                yield malformed(number, str(error))
        owners.discard(None)
        if self.user_field and len(owners) > 1:
            raise DataError(
                f"{file}, record {number}: {self.user_field.name!r} names {len(owners):,} owners within one group, "
                "so it is not the key that the groups were made by. Name that feature, or leave out --user-field."
            )
        user = next(iter(owners), None) if self.user_field else _content_key(usable)
        split = self.split_of(file)
        yield from (self.result(file, number, user, features, split) for features in usable)

    def users_named(self, spelling: str) -> list[str]:
        if self.user_field is None:
            raise DataError("Groups without keys cannot be found by id. --exclude-users needs --user-field.")
        return super().users_named(spelling)


def _content_key(examples: Sequence[Features]) -> str:
    """From the values, since the order of a group's examples, and of an example's features, varies between runs."""
    digests = (hashlib.sha256(repr(sorted(features.items())).encode()).digest() for features in examples)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _is_shard(file: UPath) -> bool:
    name = plain_name(file)
    return is_tfrecord(file) or bool(_SHARD_NUMBER.search(name) and not _NOT_RECORDS.search(name))


def _refuse_separate_runs(files: Sequence[UPath], keep_splits: bool) -> None:
    """Dataset Grouper is run once for each split, so a person may have one group in each run."""
    runs: dict[str | None, UPath] = {}
    for file in files:
        first = runs.setdefault(named_split(file) if keep_splits else None, file)
        if _run(first) != _run(file):
            raise DataError(
                f"{first} and {file} come from separate runs of Dataset Grouper, and without keys a person in both "
                "would become two users. Name the key with --user-field, or give one run"
                + (" for each split." if keep_splits else ", or one for each split with --keep-splits.")
            )


def _run(file: UPath) -> tuple[UPath, str]:
    """The shards of one run differ only in their own number."""
    return file.parent, re.sub(r"-\d+(?=-of-|$)", "", plain_name(file), count=1)


def open_grouper(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    user_field: str | None = None,
    text_field: str = "text",
    date_field: str | None = None,
    date_order: str | None = None,
    url_field: str | None = None,
    by_domain: bool = False,
    keep_splits: bool = False,
    unit: str | None = None,
) -> Grouper:
    files = find_files(inputs, out, _is_shard, "Dataset Grouper's shards, such as NAME.tfrecord-00000-of-00010")
    if user_field is None:
        _refuse_separate_runs(files, keep_splits)
    options = {"user_field": user_field, "text_field": text_field, "date_field": date_field, "url_field": url_field}
    flags = {"by_domain": by_domain, "keep_splits": keep_splits}
    not_covered = [_KEYLESS] if user_field is None else []
    return Grouper.from_options(
        files, options | flags | {"unit": unit, "date_order": date_order}, "group made by Dataset Grouper", not_covered
    )
