"""The `grouper` source: shards that Dataset Grouper wrote.

Each TFRecord in a shard is a group of examples. The key that the group was made by is not stored with it.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.tfrecords import MAX_GROUP_SIZE, is_tfrecord, parse_example, parse_group, read_records
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, malformed, too_large_error
from pipelines.sources.tf_examples import BadFeature, FeatureCheck, Features, TfExampleSource, split_from_name

_SHARD_NUMBER = re.compile(r"-\d{5,}-of-\d{5,}")
_OTHER_EXTENSION = re.compile(r"\.(?:index|csv|txt|jsonl?)\b")  # of files that are numbered like shards
_KEYLESS_NOT_COVERED = (
    "The data came in groups without keys, and each group was taken as one user. "
    "A person whose text lies in several groups counts as several users."
)


@dataclass(frozen=True, kw_only=True)
class GrouperSource(TfExampleSource):
    """Reads Dataset Grouper's shards. A group's user is the value of the user field, or else the group itself."""

    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        """Yields a result for each example of each group in the shard, and one for each unreadable group."""
        feature_check = self.start_feature_check(file)
        for number, data in read_records(file, MAX_GROUP_SIZE):
            examples = parse_group(data)
            if examples is not None:
                yield from self._read_group(file, number, examples, feature_check)
            elif parse_example(data):
                raise DataError(f"{file} holds single examples, not groups of them. Use the source tfds.")
            else:
                yield malformed(number, "not a SequenceExample with the feature list serialized_bytes")
        feature_check.finish()

    def _read_group(
        self, file: UPath, number: int, examples: list[bytes], feature_check: FeatureCheck
    ) -> Iterator[Record | Dropped]:
        """Yields the group's malformed examples, and then all the others as records of one user."""
        parsed_examples = []
        owners: set[str | None] = set()
        for example in examples:
            if len(example) > MAX_RECORD_SIZE:
                raise too_large_error(file, number)
            try:
                features = parse_example(example)
                if features is None:
                    raise BadFeature("it holds something that is not a tf.Example")
                feature_check.observe(features)
                owners.add(self.find_owner(file, number, features))
                parsed_examples.append(features)
            except BadFeature as error:
                yield malformed(number, str(error))
        owners.discard(None)
        if self.user_field and len(owners) > 1:
            raise DataError(
                f"{file}, record {number}: {self.user_field.name!r} names {len(owners):,} owners within one group, "
                "so it is not the key that the groups were made by. Name that feature, or leave out --user-field."
            )
        user = next(iter(owners), None) if self.user_field else _content_hash(parsed_examples)
        split = self.split_of(file)
        for features in parsed_examples:
            yield self.to_record(file, number, user, features, split)

    def users_named(self, spelling: str) -> list[str]:
        """Returns the users that a line of --exclude-users means. Without a user field, nobody can be named."""
        if self.user_field is None:
            raise DataError("Groups without keys cannot be found by id. --exclude-users needs --user-field.")
        return super().users_named(spelling)


def _content_hash(examples: Sequence[Features]) -> str:
    """Returns a hash of a group's content, which serves as its user id.

    It hashes sorted values and not the stored bytes, since the order of a group's examples, and of an example's
    features, varies between runs of Dataset Grouper.
    """
    digests = (hashlib.sha256(repr(sorted(features.items())).encode()).digest() for features in examples)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _is_shard(file: UPath) -> bool:
    name = plain_name(file)
    return is_tfrecord(file) or bool(_SHARD_NUMBER.search(name) and not _OTHER_EXTENSION.search(name))


def _refuse_separate_runs(files: Sequence[UPath], keep_splits: bool) -> None:
    """Raises DataError if shards from several runs of Dataset Grouper would be pooled.

    Dataset Grouper is run once for each split, so a person may have a group in each run, and would count as
    several users. With `keep_splits`, each split may have a run of its own.
    """
    first_file_by_split: dict[str | None, UPath] = {}
    for file in files:
        split = split_from_name(file) if keep_splits else None
        first = first_file_by_split.setdefault(split, file)
        if _run_key(first) != _run_key(file):
            remedy_end = " for each split." if keep_splits else ", or one for each split with --keep-splits."
            raise DataError(
                f"{first} and {file} come from separate runs of Dataset Grouper, and without keys a person in both "
                f"would become two users. Name the key with --user-field, or give one run{remedy_end}"
            )


def _run_key(file: UPath) -> tuple[UPath, str]:
    """Returns what the shards of one run share: their folder, and their name without the shard's own number."""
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
) -> GrouperSource:
    """Returns the source for Dataset Grouper's shards. The keywords are the flags of `prepare grouper`."""
    files = find_files(inputs, out, _is_shard, "Dataset Grouper's shards, such as NAME.tfrecord-00000-of-00010")
    if user_field is None:
        _refuse_separate_runs(files, keep_splits)
    options = {
        "user_field": user_field,
        "text_field": text_field,
        "date_field": date_field,
        "url_field": url_field,
        "by_domain": by_domain,
        "keep_splits": keep_splits,
        "unit": unit,
        "date_order": date_order,
    }
    not_covered = [_KEYLESS_NOT_COVERED] if user_field is None else []
    return GrouperSource.from_options(
        files, options, fallback_privacy_unit="group made by Dataset Grouper", not_covered=not_covered
    )
