"""Reads a public corpus from JSON lines, Parquet and the other table formats, and from TFDS shards."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import PathLike
from pipelines.decontamination.removals import is_within
from pipelines.formats.containers.compression import COMPRESSED_FORMS
from pipelines.formats.delimited.tsv_quotes import quotes_option
from pipelines.formats.fields import Field, missing_field_error
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.tfrecords import is_tfrecord, parse_example, read_records
from pipelines.records.inheritance import collect_not_covered, manifests_beside
from pipelines.records.record import Dropped, Record, Source, make_record, malformed
from pipelines.sources.table.source import open_table

_RECORDS_SAMPLED_FOR_URLS = 1000
_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".arrow")
# These are found beside the documents, and their suffix alone would pass them for JSON lines.
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "features.json", "metadata.json", MANIFEST_FILE}


@dataclass(frozen=True)
class TfdsShard:
    """A part of the corpus that is one TFRecord file of `tf.Example` records."""

    file: UPath


@dataclass(frozen=True)
class CorpusSource(Source):
    """The source of `decontaminate`. It reads TFDS shards itself, and leaves the other files to a table source."""

    tables: Source | None  # None if all the files are TFDS shards
    text_field: str
    url_field: str | None  # None means "url", in the files that have it

    def parts(self) -> Iterable[Any]:
        """Yields the table source's parts, and then one part for each TFDS shard."""
        if self.tables:
            yield from self.tables.parts()
        yield from (TfdsShard(file) for file in self.files if is_tfrecord(file))

    def unpack(self, part: Any, scratch: UPath) -> Iterable[Any]:
        """Returns the parts to read in place of this one. A TFDS shard is read as it is."""
        if isinstance(part, TfdsShard) or not self.tables:
            return [part]
        return self.tables.unpack(part, scratch)

    def read(self, part: Any) -> Iterator[Record | Dropped]:
        """Returns one result for each of the part's input records."""
        if isinstance(part, TfdsShard) or not self.tables:
            return self._read_shard(part.file)
        return self.tables.read(part)

    def has_urls(self) -> bool:
        """Returns whether any record near the start of a part has a URL.

        It stops at the first URL, so for C4 it reads one document.
        """
        for part in self.parts():
            sample = itertools.islice(self.read(part), _RECORDS_SAMPLED_FOR_URLS)
            if any(isinstance(result, Record) and result.url for result in sample):
                return True
        return False

    def _read_shard(self, file: UPath) -> Iterator[Record | Dropped]:
        """Reads a TFDS shard by the features that its records hold, since C4's features.json may leave `url` out."""
        for number, data in read_records(file):
            features = parse_example(data)
            if features is None:
                yield malformed(number, "not a tf.Example")
                continue
            if number == 1:
                self._check_fields(file, features)
            try:
                text = _decode_string_feature(features.get(self.text_field))
                url = _decode_string_feature(features.get(self.url_field or "url"))
            except ValueError:
                yield malformed(number, "its text or its URL is not one string in UTF-8")
            else:
                yield make_record(None, text, url=url.strip())

    def _check_fields(self, file: UPath, features: Mapping[str, object]) -> None:
        """Raises DataError if the features lack the text field, or a URL field that was asked for by name."""
        for name, option in ((self.text_field, "--text-field"), (self.url_field, "--url-field")):
            if name and name not in features:
                raise missing_field_error(file, Field(name, option), sorted(features))


def _decode_string_feature(values: Sequence[object] | None) -> str:
    """Returns the feature's one string, or "" if it has no value. Raises ValueError for any other content."""
    if not values:
        return ""
    if len(values) > 1 or not isinstance(values[0], bytes):
        raise ValueError("not one string")
    return values[0].decode()


def _holds_documents(file: UPath) -> bool:
    return is_tfrecord(file) or (plain_name(file).endswith(_TABLE_SUFFIXES) and file.name not in _METADATA_FILES)


def open_corpus(
    inputs: Sequence[PathLike],
    out: UPath,
    removals_folder: UPath,
    text_field: str,
    url_field: str | None,
    encoding: str,
    tsv_quotes: str | None,
) -> CorpusSource:
    """Finds the corpus's files among `inputs`, and returns their source. A dataset of users is refused."""

    def is_input(file: UPath) -> bool:
        return _holds_documents(file) and not is_within(file, removals_folder)

    suffixes = ", ".join(_TABLE_SUFFIXES)
    description = f"TFDS shards (.tfrecord-...) or files that end in {suffixes}, {COMPRESSED_FORMS}"
    files = find_files(inputs, out, is_input, description)
    tables = None
    if table_files := [file for file in files if not is_tfrecord(file)]:
        tables = open_table(
            table_files,
            out,
            public=True,
            text_field=text_field,
            url_field=url_field,
            encoding=encoding,
            tsv_quotes=tsv_quotes,
        )
    options = {"text_field": text_field, "url_field": url_field, "encoding": encoding, **quotes_option(tsv_quotes)}

    # Some shards may belong to datasets that usertune wrote. What those must disclose carries over.
    input_manifests = dict(manifests_beside(filter(is_tfrecord, files)))
    for folder, manifest in input_manifests.items():
        if not manifest.public:
            raise DataError(f"{folder} holds users' text, not a public corpus. Name it with --against.")
    not_covered = collect_not_covered(input_manifests.values())
    return CorpusSource(tables, text_field, url_field, files=files, options=options, unit=None, not_covered=not_covered)
