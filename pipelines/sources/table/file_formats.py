"""The file formats that a table may come in, chosen by the file's extension."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from upath import UPath

from pipelines.formats.delimited.rows import cut_delimited, read_delimited
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import RecordRange, plain_name
from pipelines.formats.json_lines import cut_json_lines, read_json_lines
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.records.record import Dropped

TABLE_EXTENSIONS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet")


def is_table_file(file: UPath) -> bool:
    """Returns whether the file has one of the `TABLE_EXTENSIONS`, with or without `.gz` after it."""
    return _extension(file) in TABLE_EXTENSIONS


def is_delimited(file: UPath) -> bool:
    """Returns whether the table file is CSV or TSV."""
    return _extension(file) in ("csv", "tsv")


@dataclass(frozen=True)
class TableFiles:
    """Reads table files of any format, with the options that say how their text is written."""

    encoding: str
    tsv_quotes: str | None

    def cut(self, file: UPath, fields: Iterable[Field]) -> list[RecordRange]:
        """Returns ranges of the file's rows that workers can read apart, or no ranges if it is to be read whole."""
        if is_delimited(file):
            return cut_delimited(file, list(fields), self.encoding, self.tsv_quotes)
        cut = cut_parquet if _extension(file) == "parquet" else cut_json_lines
        return cut(file, list(fields), self.encoding)

    def read(self, file: UPath, fields: Iterable[Field], span: RecordRange | None = None) -> Iterator[Row | Dropped]:
        """Yields each row of the file, or of its `span`, with the values of `fields` in their order."""
        if is_delimited(file):
            return read_delimited(file, list(fields), self.encoding, span, self.tsv_quotes)
        read = read_parquet if _extension(file) == "parquet" else read_json_lines
        return read(file, list(fields), self.encoding, span)


def _extension(file: UPath) -> str:
    return plain_name(file).rpartition(".")[2]
