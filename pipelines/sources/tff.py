"""The `tff` source: Stack Overflow as TensorFlow Federated publishes it, a SQLite table of `tf.Example`s."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import apsw
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.paths import PathLike
from pipelines.formats import spans
from pipelines.formats.archives import PackedFile, unpack
from pipelines.formats.inputs import find_files
from pipelines.formats.sqlite_file import open_database
from pipelines.formats.tfrecords import parse_example
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import (
    MAX_RECORD_SIZE,
    NO_OWNER,
    Dropped,
    Record,
    Source,
    make_record,
    malformed,
    too_large_error,
)

_SPLIT_NAMES = {b"train": "train", b"heldout": "validation", b"test": "test"}  # the database's, and ours
_SUFFIXES = (".sqlite", ".sqlite.lzma", ".sqlite.xz")
_COLUMNS = ("split_name", "client_id", "serialized_example_proto")
_COLUMNS_AS_BYTES = ", ".join(f"CAST({name} AS BLOB)" for name in _COLUMNS)
_SELECT_ROWS = f"SELECT rowid, {_COLUMNS_AS_BYTES} FROM examples WHERE rowid BETWEEN ? AND ?"


class RowRange(NamedTuple):
    """A part of the input: the rows of one database whose row ids lie from `first` to `last`, both included."""

    file: UPath  # as the user gave it, for messages
    database: UPath  # the same file, or its unpacked copy
    first: int
    last: int


@dataclass(frozen=True, kw_only=True)
class TffSource(Source):
    """Reads TensorFlow Federated's Stack Overflow database. A row is one sentence, and its client is the user."""

    def check(self) -> None:
        """Checks the table of each uncompressed database. A compressed one is checked once it is unpacked."""
        for file in self.files:
            if PackedFile(file).is_plain:
                _cut_into_row_ranges(file, file)

    def unpack(self, part: UPath, scratch: UPath) -> list[RowRange]:
        """Decompresses the database if it needs that, and returns ranges of its rows for the workers to share."""
        database_file = unpack(PackedFile(part), scratch, functools.partial(_check_is_sqlite, part))
        return _cut_into_row_ranges(part, database_file)

    def read(self, part: RowRange) -> Iterator[Record | Dropped]:
        """Yields a result for each row in the range."""
        row_id = part.first
        with open_database(part.database, part.file) as database:
            database.limit(apsw.SQLITE_LIMIT_LENGTH, MAX_RECORD_SIZE)
            try:
                for row_id, split, client, example in database.execute(_SELECT_ROWS, (part.first, part.last)):
                    yield _to_record(part.file, row_id, split or b"", client or b"", example or b"")
            except apsw.TooBigError:
                raise too_large_error(part.file, row_id + 1) from None


def _to_record(file: UPath, row_id: int, split: bytes, client: bytes, example: bytes) -> Record | Dropped:
    """Returns a row's record, or why it is dropped. The title is left out, because on an answer it is the asker's."""
    if split not in _SPLIT_NAMES:
        raise DataError(
            f"{file}, row {row_id}: the split {quoted(split.decode(errors='replace'))} is none of train, heldout "
            "and test. Give TensorFlow Federated's Stack Overflow database."
        )
    match parse_example(example):
        case {"tokens": [bytes(tokens)], "creation_date": [bytes(creation_date)]}:
            pass
        case _:
            return malformed(row_id, "not a tf.Example with the features tokens and creation_date")
    try:
        user = normalise_id(client.decode())
        text = tokens.decode()
        date = _parse_creation_date(creation_date.decode())
    except UnicodeError:
        return malformed(row_id, "not valid UTF-8 text")
    except AmbiguousId:
        return malformed(row_id, "the user id has lost digits, or reads as two numbers")
    except BadDate:
        return malformed(row_id, "'creation_date' is not a date")
    if not user:
        return Dropped(NO_OWNER)
    return make_record(user, text, date=date, split=_SPLIT_NAMES[split])


@functools.lru_cache(maxsize=1)  # a post's sentences follow one another, and share its date
def _parse_creation_date(spelling: str) -> datetime | None:
    return parse_date(spelling.removesuffix(" UTC"))  # what is left is ISO 8601, which parses far faster


def _check_is_sqlite(file: UPath, start: bytes) -> None:
    if not start.startswith(b"SQLite format 3\0"):
        raise DataError(f"{file} does not hold a SQLite database. Download it again.")


def _cut_into_row_ranges(file: UPath, database_file: UPath) -> list[RowRange]:
    """Returns equal ranges of row ids, about one for each `SPAN_BYTES` of the database. `file` is for messages."""
    with open_database(database_file, file) as database:
        _check_examples_table(file, database)
        # In separate queries, each is one descent of the B-tree. In one query, they scan the whole table.
        first = database.execute("SELECT min(rowid) FROM examples").get
        last = database.execute("SELECT max(rowid) FROM examples").get
    if first is None:
        return []
    range_count = database_file.stat().st_size // spans.SPAN_BYTES + 1
    ids_per_range = (last - first) // range_count + 1
    return [
        RowRange(file, database_file, start, min(start + ids_per_range - 1, last))
        for start in range(first, last + 1, ids_per_range)
    ]


def _check_examples_table(file: UPath, database: apsw.Connection) -> None:
    """Raises DataError unless `examples` is an ordinary table with the expected columns.

    A view could compute without end, and a table without row ids (`wr`) cannot be cut into ranges.
    """
    tables = database.execute("SELECT 1 FROM pragma_table_list('examples') WHERE type = 'table' AND NOT wr")
    columns = database.execute("SELECT name FROM pragma_table_info('examples')")
    if not tables.fetchall() or not {name for (name,) in columns}.issuperset(_COLUMNS):
        raise DataError(
            f"{file} has no table 'examples' with the columns {', '.join(_COLUMNS)}. "
            "Give TensorFlow Federated's Stack Overflow database."
        )


def open_tff(inputs: Sequence[PathLike], out: UPath) -> TffSource:
    """Returns the source for the SQLite databases among the inputs, compressed or not."""
    description = "stackoverflow.sqlite.lzma as TensorFlow Federated publishes it, or the .sqlite inside"
    files = find_files(inputs, out, lambda file: file.name.lower().endswith(_SUFFIXES), description)
    paths = set(map(str, files))
    # TensorFlow Federated's cache may hold both forms of one database. Only the uncompressed one is then read.
    files = [file for file in files if PackedFile(file).is_plain or str(file.with_suffix("")) not in paths]
    return TffSource(files=files, options={}, unit="Stack Overflow account", comes_split=True)
