"""Reads the rows of an Arrow stream, as Hugging Face's `datasets` writes it. A row's number stands in for its line."""

from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import open_bytes
from pipelines.formats.parquet import BATCH_ROWS, columns_to_read, flatten_structs, values_of_rows


def read_arrow(file: UPath, fields: Sequence[Field], encoding: str) -> Iterator[Row]:
    """Yields the rows of the file. `encoding` applies to binary columns only."""
    row_number = 1
    with open_bytes(file, lambda: row_number) as stream:
        try:
            reader = pa.ipc.open_stream(stream)
            columns_to_read(file, reader.schema, fields)  # refuses a file that lacks one
            for batch in _checked_batches(reader, stream):
                table = flatten_structs(pa.Table.from_batches([batch]))
                for start in range(0, table.num_rows, BATCH_ROWS):
                    for values in values_of_rows(file, table.slice(start, BATCH_ROWS), fields, encoding):
                        yield Row(row_number, values)
                        row_number += 1
        except (pa.ArrowException, OSError, UnicodeError, MemoryError, OverflowError) as error:
            if is_storage_failure(error):
                raise  # the storage failed, and the file may be fine
            problem = printable("".join(str(error).splitlines()[:1]))[:200] or type(error).__name__
            raise DataError(
                f"{file}, row {row_number}: the file is truncated, damaged or not an Arrow stream ({problem}). "
                "Copy it again, or save it with `save_to_disk` or as Parquet."
            ) from None


def _checked_batches(reader: pa.RecordBatchReader, stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Yields the batches. Arrow itself trusts their offsets, and takes a file cut between two of them as whole."""
    end_of_batches = stream.tell()
    for batch in reader:
        end_of_batches = stream.tell()
        batch.validate(full=True)
        yield batch
    if stream.tell() == end_of_batches:
        raise pa.ArrowInvalid("the mark of its end is missing")
    if stream.read(1):
        raise pa.ArrowInvalid("data follows the mark of its end")
