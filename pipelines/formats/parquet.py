"""Reads the rows of a Parquet file. A row's number stands in for its line number."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.formats import text_cuts
from pipelines.formats.fields import Field, Row, matching_indices, missing_field_error
from pipelines.formats.inputs import RecordRange, is_packed, open_bytes
from pipelines.formats.json_values import TooDeep, decode_json

BATCH_ROWS = 1024
_EXACT_LIMIT_BY_BITS = {16: 2**11, 32: 2**24}  # from here on, several whole numbers round to one float

_Converter = Callable[[Any], object]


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
            for values in values_of_rows(file, flatten_structs(pa.Table.from_batches([batch])), fields, encoding):
                yield Row(row_number, values)
                row_number += 1


def values_of_rows(
    file: UPath, table: pa.Table, fields: Sequence[Field], encoding: str
) -> Iterator[list[list[object]]]:
    """Yields the `Row.values` of each row of a table whose structs are flattened."""
    columns_by_field = [_field_columns(file, table, field, encoding) for field in fields]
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
            first_line = printable("".join(str(error).splitlines()[:1]))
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


def _field_columns(file: UPath, table: pa.Table, field: Field, encoding: str) -> list[list[object]]:
    """Returns the values of each column that has the field's name."""
    try:
        return [_column_values(table.column(index), encoding) for index in matching_indices(field, table.column_names)]
    except OverflowError:
        raise DataError(
            f"{file}: {field.name!r} holds a date outside the years 1 to 9999. Correct the date, or leave it blank."
        ) from None


def _column_values(column: pa.ChunkedArray, encoding: str) -> list[object]:
    """Returns the values as a text file would spell them, so that every format gives the same dataset.

    Booleans stay as they are, lists and maps are as `python_values` gives them, and NaN becomes None.
    """
    column_type = _value_type(column.type)
    if isinstance(column_type, pa.JsonType):
        # A whole cell's list or object stays text, as in a CSV, and is parsed where a field calls for one.
        texts = column.to_pylist()
        return [text if text and text.lstrip().startswith(("[", "{")) else _decode_or_keep(text) for text in texts]
    if pa.types.is_timestamp(column_type):
        # Python has no nanoseconds. The cast also drops the zone, on which the instant does not depend.
        column = column.cast(pa.timestamp("us"), safe=False)
    values = python_values(column, encoding)
    if pa.types.is_nested(column_type) or pa.types.is_boolean(column_type):
        return values
    return [None if value is None or value != value else str(value) for value in values]  # only NaN != NaN


def python_values(column: pa.Array | pa.ChunkedArray, encoding: str) -> list[object]:
    """Returns the column's values, each read by its Arrow type however deep it lies. An id is thus read one way.

    JSON text is decoded, bytes of a fixed size become hexadecimal and other bytes text, and a narrow float that has
    lost digits shows it.
    """
    values = column.to_pylist()
    convert = _converter(column.type, encoding)
    return list(map(convert, values)) if convert else values


def _value_type(stored_type: pa.DataType) -> pa.DataType:
    """Returns the type of the values, whether they are stored as they are, as categories or as runs."""
    is_encoded = pa.types.is_dictionary(stored_type) or pa.types.is_run_end_encoded(stored_type)
    return _value_type(stored_type.value_type) if is_encoded else stored_type


def _converter(stored_type: pa.DataType, encoding: str) -> _Converter | None:
    """Returns the function that finishes what `to_pylist` makes of a value of this type, or None if none is needed."""
    value_type = _value_type(stored_type)
    if isinstance(value_type, pa.JsonType):
        return _for_class(str, _decode_or_keep)
    if isinstance(value_type, pa.BaseExtensionType):
        return _converter(value_type.storage_type, encoding)
    if pa.types.is_fixed_size_binary(value_type):
        return _for_class(bytes, bytes.hex)
    if value_type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return _for_class(bytes, lambda data: data.decode(encoding, "surrogateescape"))
    if value_type in (pa.float16(), pa.float32()):
        return _for_class(float, functools.partial(mark_if_rounded, bits=value_type.bit_width))
    return _nested_converter(value_type, encoding)


def _nested_converter(value_type: pa.DataType, encoding: str) -> _Converter | None:
    """Returns the same for a struct, a map or a list, from the types of its members."""
    member_fields = map(value_type.field, range(value_type.num_fields))
    members = {field.name: _converter(field.type, encoding) for field in member_fields}
    if not any(members.values()) or pa.types.is_union(value_type):  # a union's value does not show its type
        return None
    converters = {name: convert or _unchanged for name, convert in members.items()}
    if pa.types.is_struct(value_type):
        return _for_class(dict, lambda struct: {name: converters[name](item) for name, item in struct.items()})
    if pa.types.is_map(value_type):
        of_key = _converter(value_type.key_type, encoding) or _unchanged
        of_item = _converter(value_type.item_type, encoding) or _unchanged
        return _for_class(list, lambda pairs: [(of_key(key), of_item(item)) for key, item in pairs])
    (of_item,) = converters.values()
    return _for_class(list, lambda items: list(map(of_item, items)))


def _for_class(value_class: type, convert: _Converter) -> _Converter:
    """Returns a function that converts the values of one class, and leaves any other, such as None, as it is."""
    return lambda value: convert(value) if isinstance(value, value_class) else value


def _unchanged(value: object) -> object:
    return value


def _decode_or_keep(text: str | None) -> object:
    """Returns the value that the JSON spells. Text that is no JSON stays text, and costs at most its own row."""
    try:
        return None if text is None else decode_json(text)
    except (json.JSONDecodeError, TooDeep):
        return text


class RoundedFloat(float):
    """A narrow float that is too large to have kept all its digits. Its text shows that, so it passes for no id."""

    def __str__(self) -> str:
        return f"{self:.6e}" if abs(self) >= _EXACT_LIMIT_BY_BITS[32] else f"{self:.2e}"


def mark_if_rounded(value: float, bits: int) -> float:
    """Returns a number that was stored as a float of 16 or 32 bits, as a RoundedFloat if it may have lost digits."""
    return RoundedFloat(value) if _EXACT_LIMIT_BY_BITS[bits] <= abs(value) < math.inf else value
