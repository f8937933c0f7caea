"""Reads the rows of a Parquet file. A row's number stands in for its line number."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.formats import text_cuts
from pipelines.formats.fields import Field, Row, matching_indices, missing_field_error
from pipelines.formats.inputs import RecordRange, is_packed, open_bytes
from pipelines.formats.json_values import TooDeep, decode_json

BATCH_ROWS = 1024


def cut_parquet(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    """Returns runs of row groups for workers to share. Each but the last holds at least PART_BYTES.

    A packed file has none, since each worker would unpack all of it.
    """
    if is_packed(file):
        return []
    ranges = []
    first_group = 0
    first_row = 1
    range_bytes = 0
    rows_so_far = 0
    with _open_parquet(file, lambda: 1) as parquet:
        for group in range(parquet.num_row_groups):
            metadata = parquet.metadata.row_group(group)
            rows_so_far += metadata.num_rows
            range_bytes += metadata.total_byte_size
            if range_bytes >= text_cuts.PART_BYTES or group + 1 == parquet.num_row_groups:
                ranges.append(RecordRange(first_group, group + 1, first_row))
                first_group = group + 1
                first_row = rows_so_far + 1
                range_bytes = 0
    return ranges


def read_parquet(
    file: UPath, fields: Sequence[Field], encoding: str, record_range: RecordRange | None = None
) -> Iterator[Row]:
    """Yields the rows of the file or the range. `encoding` applies to binary columns only."""
    row_number = record_range.line if record_range else 1
    with _open_parquet(file, lambda: row_number) as parquet:
        column_names = columns_to_read(file, parquet.schema_arrow, fields)
        row_groups = range(record_range.start, record_range.end) if record_range else None
        for batch in parquet.iter_batches(BATCH_ROWS, row_groups, column_names):
            for values in values_of_rows(flatten_structs(pa.Table.from_batches([batch])), fields, encoding):
                yield Row(row_number, values)
                row_number += 1


def values_of_rows(table: pa.Table, fields: Sequence[Field], encoding: str) -> Iterator[list[list[object]]]:
    """Yields the `Row.values` of each row of a table whose structs are flattened."""
    columns_by_field = [_field_columns(table, field, encoding) for field in fields]
    for index in range(table.num_rows):
        yield [[column[index] for column in columns] for columns in columns_by_field]


@contextlib.contextmanager
def _open_parquet(file: UPath, current_row: Callable[[], int]) -> Iterator[pq.ParquetFile]:
    """Opens the file, and turns damage found while reading into a DataError that names `current_row()`."""
    with open_bytes(file, current_row) as stream:
        try:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if is_storage_failure(error):
                raise  # the storage failed, and the file may be fine
            first_line = "".join(str(error).splitlines()[:1])
            raise DataError(
                f"{file}, row {current_row()}: the file is truncated, damaged or not Parquet ({first_line}). "
                "Download or export it again."
            ) from None


def columns_to_read(file: UPath, schema: pa.Schema, fields: Sequence[Field]) -> list[str]:
    """Returns the names of the columns that match a field, each once. Refuses a file that lacks a required field."""
    names = flatten_structs(pa.Table.from_batches([], schema)).column_names
    wanted_names = []
    for field in fields:
        indices = matching_indices(field, names)
        if not indices and not field.optional:
            raise missing_field_error(file, field, names)
        wanted_names += [names[index] for index in indices]
    return list(dict.fromkeys(wanted_names))


def flatten_structs(table: pa.Table) -> pa.Table:
    """Returns the table with each member of a struct as a column of its own, named as in `author.id`."""
    while any(pa.types.is_struct(column_type) for column_type in table.schema.types):
        table = table.flatten()
    return table


def _field_columns(table: pa.Table, field: Field, encoding: str) -> list[list[object]]:
    """Returns the values of each column that has the field's name."""
    return [_column_values(table.column(index), encoding) for index in matching_indices(field, table.column_names)]


def _column_values(column: pa.ChunkedArray, encoding: str) -> list[object]:
    """Returns the values as a text file would spell them, so that every format gives the same dataset.

    Booleans and nested values stay as they are, and NaN becomes None.
    """
    column_type = column.type
    if pa.types.is_timestamp(column_type):
        # Python has no nanoseconds. The cast also drops the zone, on which the instant does not depend.
        column = column.cast(pa.timestamp("us"), safe=False)
    values = column.to_pylist()
    if isinstance(column_type, pa.JsonType):
        # A whole cell's list or object stays text, as in a CSV, and is parsed where a field calls for one.
        return [text if text and text.lstrip().startswith(("[", "{")) else _decode_or_keep(text) for text in values]
    if _holds_json(column_type):
        return [_with_json_decoded(value, column_type) for value in values]
    if pa.types.is_fixed_size_binary(column_type):
        return [value.hex() if value else value for value in values]
    if pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type):
        return [None if value is None else value.decode(encoding, "surrogateescape") for value in values]
    if pa.types.is_float32(column_type):
        values = list(map(spell_float32, values))
    if pa.types.is_nested(column_type) or pa.types.is_boolean(column_type):
        return values
    return [None if value is None or value != value else str(value) for value in values]  # only NaN != NaN


def _holds_json(value_type: pa.DataType) -> bool:
    """Returns whether the type has JSON text at any depth, as `datasets` stores turns that differ in their keys."""
    child_types = (value_type.field(index).type for index in range(value_type.num_fields))
    return isinstance(value_type, pa.JsonType) or any(map(_holds_json, child_types))


def _with_json_decoded(value: Any, value_type: pa.DataType) -> object:
    """Returns the value with the JSON text in its lists and structs decoded."""
    if isinstance(value_type, pa.JsonType):
        return _decode_or_keep(value)
    if isinstance(value, dict) and pa.types.is_struct(value_type):
        return {key: _with_json_decoded(item, value_type.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(value_type, "value_type"):
        return [_with_json_decoded(item, value_type.value_type) for item in value]
    return value


def _decode_or_keep(text: str | None) -> object:
    """Returns the value that the JSON spells. Text that is no JSON stays text, and costs at most its own row."""
    try:
        return None if text is None else decode_json(text)
    except (json.JSONDecodeError, TooDeep):
        return text


def spell_float32(value: float | None) -> float | str | None:
    """Returns the value, in scientific notation from 2²⁴ on. There it has lost digits, and must not pass for an id."""
    return f"{value:.6e}" if value and abs(value) >= 2**24 else value
