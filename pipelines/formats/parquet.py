"""Rows of a Parquet file. A row's number stands in for its line."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.formats.fields import Field, Row, matching, missing_field
from pipelines.formats.inputs import RecordRange, open_bytes

_BATCH_ROWS = 1024


def cut_parquet(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    """Runs of row groups."""
    found, start, first_row, rows, size = [], 0, 1, 0, 0
    with _opened(file, lambda: 1) as parquet:
        for group in range(parquet.num_row_groups):
            rows += parquet.metadata.row_group(group).num_rows
            size += parquet.metadata.row_group(group).total_byte_size
            if size >= text_cuts.PART_BYTES or group + 1 == parquet.num_row_groups:
                found.append(RecordRange(start, group + 1, first_row))
                start, first_row, size = group + 1, rows + 1, 0
    return found


def read_parquet(file: UPath, fields: Sequence[Field], encoding: str, span: RecordRange | None = None) -> Iterator[Row]:
    number = span.line if span else 1
    with _opened(file, lambda: number) as parquet:
        names = _flatten(parquet.schema_arrow.empty_table()).column_names
        wanted = []
        for field in fields:
            if not (places := matching(field, names)) and not field.optional:
                raise missing_field(file, field, names)
            wanted += [names[place] for place in places]
        groups = range(span.start, span.end) if span else None
        for batch in parquet.iter_batches(_BATCH_ROWS, groups, list(dict.fromkeys(wanted))):
            table = _flatten(pa.Table.from_batches([batch]))
            columns = [
                [_values(table.column(place), encoding) for place in matching(field, table.column_names)]
                for field in fields
            ]
            for row in range(table.num_rows):
                yield Row(number, [[column[row] for column in same_name] for same_name in columns])
                number += 1


@contextlib.contextmanager
def _opened(file: UPath, row: Callable[[], int]) -> Iterator[pq.ParquetFile]:
    with open_bytes(file, row) as stream:
        try:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # the store's fault, not the file's
            reason = "".join(itertools.islice(str(error).splitlines(), 1))
            raise DataError(
                f"{file}, row {row()}: the file is truncated, damaged or not Parquet ({reason}). "
                "Download or export it again."
            ) from None


def _flatten(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _values(column: pa.ChunkedArray, encoding: str) -> list[object]:
    """Values as a text file would spell them, so that every format gives the same dataset."""
    kind = column.type
    if pa.types.is_timestamp(kind):  # Python has no nanoseconds, and the instant does not depend on the zone
        column = column.cast(pa.timestamp("us"), safe=False)
    values = column.to_pylist()
    if pa.types.is_fixed_size_binary(kind):
        return [value and value.hex() for value in values]
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return [None if value is None else value.decode(encoding, "surrogateescape") for value in values]
    if pa.types.is_float32(kind):  # from 2²⁴ on it has lost digits, and must not pass for a whole id
        values = [f"{value:.6e}" if value and abs(value) >= 2**24 else value for value in values]
    if pa.types.is_nested(kind) or pa.types.is_boolean(kind):
        return values
    return [None if value is None or value != value else str(value) for value in values]
