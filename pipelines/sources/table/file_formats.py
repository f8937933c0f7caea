"""The file formats that a table may come in, chosen by the file's extension."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.formats.delimited import cut_delimited, read_delimited
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import RecordRange, plain_name
from pipelines.formats.json_lines import cut_json_lines, read_json_lines
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.records.record import Dropped


class _TableFormat(NamedTuple):
    """The functions that read a file of one format, and that cut it into ranges of rows."""

    read: Callable[[UPath, Sequence[Field], str, RecordRange | None], Iterator[Row | Dropped]]
    cut: Callable[[UPath, Sequence[Field], str], list[RecordRange]]


_JSON = _TableFormat(read_json_lines, cut_json_lines)
_DELIMITED = _TableFormat(read_delimited, cut_delimited)
_PARQUET = _TableFormat(read_parquet, cut_parquet)
_FORMATS = {"jsonl": _JSON, "ndjson": _JSON, "json": _JSON, "csv": _DELIMITED, "tsv": _DELIMITED, "parquet": _PARQUET}
TABLE_EXTENSIONS = tuple(_FORMATS)


def is_table_file(file: UPath) -> bool:
    """Returns whether the file has one of the `TABLE_EXTENSIONS`, with or without `.gz` after it."""
    return _extension(file) in _FORMATS


def is_delimited(file: UPath) -> bool:
    """Returns whether the table file is CSV or TSV."""
    return _FORMATS[_extension(file)] is _DELIMITED


def cut_table(file: UPath, fields: Iterable[Field], encoding: str) -> list[RecordRange]:
    """Returns ranges of the file's rows that workers can read apart, or no ranges if it is to be read whole."""
    return _FORMATS[_extension(file)].cut(file, list(fields), encoding)


def read_table(
    file: UPath, fields: Iterable[Field], encoding: str, span: RecordRange | None = None
) -> Iterator[Row | Dropped]:
    """Yields each row of the file, or of its `span`, with the values of `fields` in their order."""
    return _FORMATS[_extension(file)].read(file, list(fields), encoding, span)


def _extension(file: UPath) -> str:
    return plain_name(file).rpartition(".")[2]
