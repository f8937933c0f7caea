"""The file formats that a table may come in, chosen by the file's extension or by --format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.delimited.header_row import HeaderRow, find_any_header
from pipelines.formats.delimited.rows import cut_delimited, read_delimited
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import RecordRange, plain_name
from pipelines.formats.json_lines import cut_json_lines, read_json_lines, rows_of_objects
from pipelines.formats.json_values import NumberedObjects, read_inner_objects
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.formats.typed.arrow import read_arrow
from pipelines.formats.typed.xlsx import read_sheet
from pipelines.records.record import Dropped
from pipelines.sources.table.inner_records import naming_records_field, records_in_cells

TABLE_EXTENSIONS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet", "xlsx", "arrow")
_JSON = ("jsonl", "ndjson", "json")
_DELIMITED = ("csv", "tsv")
_READ_WHOLE = ("xlsx", "arrow")


@dataclass(frozen=True)
class TableFiles:
    """Reads table files of any format, with the options that say how their text is written."""

    encoding: str
    tsv_quotes: str | None
    format: str | None = None  # that of all files, as --format gives it
    records_field: str | None = None  # if set, the rows are the objects that this field holds

    def __post_init__(self) -> None:
        if self.format not in (None, *TABLE_EXTENSIONS):
            raise DataError(f"There is no --format {self.format!r}. Choose one of {', '.join(TABLE_EXTENSIONS)}.")
        if self.records_field is not None and not self.records_field.strip():
            raise DataError("--records-field is empty. The field options need the name of a field.")

    def format_of(self, file: UPath) -> str:
        """Returns the file's format, which for a table is one of the `TABLE_EXTENSIONS`."""
        return self.format or _extension(file)

    def is_table(self, file: UPath) -> bool:
        """Returns whether the file is to be read. With --format, all are."""
        return self.format_of(file) in TABLE_EXTENSIONS

    def has_keyed_rows(self, file: UPath) -> bool:
        """Returns whether each row names its own fields, as in JSON, so that the file has no list of them."""
        return bool(self.records_field) or self.format_of(file) in _JSON

    def has_header(self, file: UPath) -> bool:
        """Returns whether a line of text names the rows' fields, as in CSV or TSV."""
        return not self.records_field and self.format_of(file) in _DELIMITED

    def find_header(self, file: UPath, layouts: Sequence[Sequence[Field]]) -> HeaderRow | None:
        """Returns the line that names the required fields of one of the layouts, in a file that `has_header`."""
        return find_any_header(file, layouts, self.encoding, self.tsv_quotes, self.format_of(file) == "tsv")

    def cut(self, file: UPath, fields: Iterable[Field]) -> list[RecordRange]:
        """Returns ranges of the file's rows that workers can read apart, or no ranges if it is to be read whole."""
        if self.records_field or self.format_of(file) in _READ_WHOLE:
            return []
        file_format = self.format_of(file)
        if file_format in _DELIMITED:
            return cut_delimited(file, list(fields), self.encoding, self.tsv_quotes, file_format == "tsv")
        cut = cut_parquet if file_format == "parquet" else cut_json_lines
        return cut(file, list(fields), self.encoding)

    def read(self, file: UPath, fields: Iterable[Field], span: RecordRange | None = None) -> Iterator[Row | Dropped]:
        """Yields each row of the file, or of its `span`, with the values of `fields` in their order."""
        if name := self.records_field:
            return rows_of_objects(file, list(fields), self._read_records(file, name), self._read_records(file, name))
        return self._read_outer_rows(file, list(fields), span)

    def _read_outer_rows(self, file: UPath, fields: list[Field], span: RecordRange | None) -> Iterator[Row | Dropped]:
        file_format = self.format_of(file)
        if file_format in _DELIMITED:
            return read_delimited(file, fields, self.encoding, span, self.tsv_quotes, file_format == "tsv")
        if file_format == "parquet":
            return read_parquet(file, fields, self.encoding, span)
        if file_format == "arrow":
            return read_arrow(file, fields, self.encoding)
        if file_format == "xlsx":
            return read_sheet(file, fields)
        return naming_records_field(read_json_lines(file, fields, self.encoding, span), file, self.encoding)

    def _read_records(self, file: UPath, name: str) -> NumberedObjects:
        if self.format_of(file) in _JSON:
            return read_inner_objects(file, self.encoding, name)
        field = Field(name, "--records-field")
        return records_in_cells(file, field, self._read_outer_rows(file, [field], None))


def _extension(file: UPath) -> str:
    return plain_name(file).rpartition(".")[2]
