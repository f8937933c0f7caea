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
from pipelines.formats.archives import Packed, unpack
from pipelines.formats.inputs import find_files
from pipelines.formats.sqlite_file import open_database
from pipelines.formats.tfrecords import parse_example
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import MAX_RECORD_SIZE, NO_OWNER, Dropped, Record, Source, malformed, record, too_large

_SPLITS = {b"train": "train", b"heldout": "validation", b"test": "test"}
_SUFFIXES = (".sqlite", ".sqlite.lzma", ".sqlite.xz")
_COLUMNS = ("split_name", "client_id", "serialized_example_proto")
_ROWS = f"SELECT rowid, {', '.join(f'CAST({name} AS BLOB)' for name in _COLUMNS)} FROM examples "
_ROWS += "WHERE rowid BETWEEN ? AND ?"


class RowRange(NamedTuple):
    file: UPath
    database: UPath
    first: int  # row ids, both included
    last: int


@dataclass(frozen=True, kw_only=True)
class Federated(Source):
    def check(self) -> None:
        for file in self.files:
            if Packed(file).is_plain:
                _row_ranges(file, file)

    def unpack(self, part: UPath, scratch: UPath) -> list[RowRange]:
        return _row_ranges(part, unpack(Packed(part), scratch, functools.partial(_check_start, part)))

    def read(self, part: RowRange) -> Iterator[Record | Dropped]:
        number = part.first
        with open_database(part.database, part.file) as database:
            database.limit(apsw.SQLITE_LIMIT_LENGTH, MAX_RECORD_SIZE)
            try:
                for number, split, client, example in database.execute(_ROWS, (part.first, part.last)):
                    yield _record(part.file, number, split or b"", client or b"", example or b"")
            except apsw.TooBigError:
                raise too_large(part.file, number + 1) from None


def _record(file: UPath, number: int, split: bytes, client: bytes, example: bytes) -> Record | Dropped:
    if split not in _SPLITS:
        raise DataError(
            f"{file}, row {number}: the split {quoted(split.decode(errors='replace'))} is none of train, heldout "
            "and test. Give TensorFlow Federated's Stack Overflow database."
        )
    match parse_example(example):
        case {"tokens": [bytes(tokens)], "creation_date": [bytes(created)]}:
            pass
        case _:
            return malformed(number, "not a tf.Example with the features tokens and creation_date")
    try:
        user, text, date = normalise_id(client.decode()), tokens.decode(), _date(created.decode())
    except UnicodeError:
        return malformed(number, "not valid UTF-8 text")
    except AmbiguousId:
        return malformed(number, "the user id has lost digits, or reads as two numbers")
    except BadDate:
        return malformed(number, "'creation_date' is not a date")
    # The title is left out: on an answer it is the asker's.
    return record(user, text, date=date, split=_SPLITS[split]) if user else Dropped(NO_OWNER)


@functools.lru_cache(maxsize=1)  # a post's sentences follow one another, and share its date
def _date(spelling: str) -> datetime | None:
    return parse_date(spelling.removesuffix(" UTC"))  # what is left is ISO 8601, which parses far faster


def _check_start(file: UPath, start: bytes) -> None:
    if not start.startswith(b"SQLite format 3\0"):
        raise DataError(f"{file} does not hold a SQLite database. Download it again.")


def _row_ranges(file: UPath, data: UPath) -> list[RowRange]:
    with open_database(data, file) as database:
        # A view could compute without end, and a table without row ids cannot be cut.
        tables = database.execute("SELECT 1 FROM pragma_table_list('examples') WHERE type = 'table' AND NOT wr")
        columns = database.execute("SELECT name FROM pragma_table_info('examples')")
        if not tables.fetchall() or not {name for (name,) in columns}.issuperset(_COLUMNS):
            raise DataError(
                f"{file} has no table 'examples' with the columns {', '.join(_COLUMNS)}. "
                "Give TensorFlow Federated's Stack Overflow database."
            )
        # Asked apart, each is one descent of the tree. Asked together, they scan the table.
        first, last = (database.execute(f"SELECT {end}(rowid) FROM examples").get for end in ("min", "max"))
    if first is None:
        return []
    step = (last - first) // (data.stat().st_size // spans.SPAN_BYTES + 1) + 1
    return [RowRange(file, data, start, min(start + step - 1, last)) for start in range(first, last + 1, step)]


def open_tff(inputs: Sequence[PathLike], out: UPath) -> Federated:
    description = "stackoverflow.sqlite.lzma as TensorFlow Federated publishes it, or the .sqlite inside"
    files = find_files(inputs, out, lambda file: file.name.lower().endswith(_SUFFIXES), description)
    names = set(map(str, files))
    # TensorFlow Federated's cache may hold both forms of the one database.
    files = [file for file in files if Packed(file).is_plain or str(file.with_suffix("")) not in names]
    return Federated(files=files, options={}, unit="Stack Overflow account", comes_split=True)
