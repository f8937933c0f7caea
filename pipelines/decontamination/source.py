"""Reads a public corpus from JSON lines, Parquet and the other table formats, and from TFDS shards."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import PathLike
from pipelines.decontamination.removals import lies_in
from pipelines.formats.fields import Field, missing_field
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.tfrecords import is_tfrecord, parse_example, read_records
from pipelines.records.inheritance import inherited, manifests_beside
from pipelines.records.record import Dropped, Record, Source, malformed, record
from pipelines.sources.table.source import open_table

_SAMPLED_FOR_URLS = 1000
_TABLES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
# These lie beside the documents, and their names alone would pass for JSON lines.
_METADATA = {"dataset_info.json", "dataset_infos.json", "features.json", "metadata.json", MANIFEST_FILE}


@dataclass(frozen=True)
class TfdsShard:
    file: UPath


@dataclass(frozen=True)
class Corpus(Source):
    tables: Source | None
    text_field: str
    url_field: str | None  # None: "url", where a file has it

    def parts(self) -> Iterable[Any]:
        yield from self.tables.parts() if self.tables else ()
        yield from (TfdsShard(file) for file in self.files if is_tfrecord(file))

    def unpack(self, part: Any, scratch: UPath) -> Iterable[Any]:
        return [part] if isinstance(part, TfdsShard) or not self.tables else self.tables.unpack(part, scratch)

    def read(self, part: Any) -> Iterator[Record | Dropped]:
        return self._read_shard(part.file) if isinstance(part, TfdsShard) or not self.tables else self.tables.read(part)

    def has_urls(self) -> bool:
        """Judged by the start of each file, so C4 is known by its first document."""
        starts = (itertools.islice(self.read(part), _SAMPLED_FOR_URLS) for part in self.parts())
        return any(isinstance(result, Record) and result.url for start in starts for result in start)

    def _read_shard(self, file: UPath) -> Iterator[Record | Dropped]:
        """By the features that the records hold: C4's features.json may leave `url` out."""
        for number, data in read_records(file):
            if (features := parse_example(data)) is None:
                yield malformed(number, "not a tf.Example")
                continue
            if number == 1:
                for name, option in ((self.text_field, "--text-field"), (self.url_field, "--url-field")):
                    if name and name not in features:
                        raise missing_field(file, Field(name, option), sorted(features))
            try:
                text, url = (_string(features.get(name)) for name in (self.text_field, self.url_field or "url"))
            except ValueError:
                yield malformed(number, "its text or its URL is not one string in UTF-8")
            else:
                yield record(None, text, url=url.strip())


def _string(values: Sequence[object] | None) -> str:
    (value,) = values or [b""]
    if not isinstance(value, bytes):
        raise ValueError("not a string")
    return value.decode()


def _holds_documents(file: UPath) -> bool:
    return is_tfrecord(file) or (plain_name(file).endswith(_TABLES) and file.name not in _METADATA)


def open_corpus(
    inputs: Sequence[PathLike], out: UPath, record_folder: UPath, text_field: str, url_field: str | None, encoding: str
) -> Corpus:
    description = f"TFDS shards (.tfrecord-...) or files that end in {', '.join(_TABLES)}, plain or with .gz added"
    files = find_files(
        inputs, out, lambda file: _holds_documents(file) and not lies_in(file, record_folder), description
    )
    tables = None
    if table_files := [file for file in files if not is_tfrecord(file)]:
        tables = open_table(
            table_files, out, public=True, text_field=text_field, url_field=url_field, encoding=encoding
        )
    options = {"text_field": text_field, "url_field": url_field, "encoding": encoding}
    earlier = dict(manifests_beside(filter(is_tfrecord, files)))
    for folder, manifest in earlier.items():
        if not manifest.public:
            raise DataError(f"{folder} holds users' text, not a public corpus. Name it with --against.")
    not_covered = inherited(earlier.values())
    return Corpus(tables, text_field, url_field, files=files, options=options, unit=None, not_covered=not_covered)
