"""Holds rows that are given in Python as a file in memory, so that they are read just as a file is.

Arrow data stays Arrow. Python objects become JSON lines, one row at a time: to turn them into Arrow would give each
column one type, and so let one user's value change how another's is read. Nothing is written to a disk.

pandas and `datasets` are never imported. A caller who has one of their objects has imported them already.
"""

import contextlib
import datetime
import decimal
import enum
import json
import logging
import os
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.file_operations import remove_file
from pipelines.dataset.paths import PathLike
from pipelines.formats.parquet import BATCH_ROWS, RoundedFloat, mark_if_rounded, python_values

# The manifest stores the path, and a repeated call must give the same one.
_FOLDER = "memory://given-in-python"
_one_call_at_a_time = threading.Lock()
_SPELLED_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, uuid.UUID)
# A lone surrogate, which no reader takes for text. A row is malformed if a field that holds it is read.
_UNREADABLE = '"\\udcff"'
_ACCEPTED = "paths, a pandas DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts"
_to_json = json.JSONEncoder(ensure_ascii=False).encode
_log = logging.getLogger("usertune.prepare")

TableInputs = Any  # one of the kinds in _ACCEPTED, whose classes cannot be named without importing them


class PythonRows(NamedTuple):
    """A table that was given in place of paths."""

    table: Any

    @contextlib.contextmanager
    def as_file(self) -> Iterator[UPath]:
        """Yields a file in this process's memory that holds the rows, and deletes it on exit."""
        is_arrow = not isinstance(self.table, list) and not _is_instance(self.table, "pandas", "DataFrame")
        file = UPath(f"{_FOLDER}/rows.{'arrow' if is_arrow else 'jsonl'}")
        with _one_call_at_a_time:
            try:
                with file.open("wb") as stream:
                    if is_arrow:
                        _write_arrow(self.table, stream)
                    else:
                        _JsonLinesWriter(stream).write(self.table)
                yield file
            finally:
                remove_file(file)


def paths_or_rows(inputs: TableInputs) -> list[PathLike] | PythonRows:
    """Returns the inputs as a list of paths, or as the table that they are. Raises DataError for anything else."""
    if isinstance(inputs, PythonRows):
        return inputs
    if _is_path(inputs):
        return [inputs]
    if _is_instance(inputs, "datasets", "DatasetDict"):
        raise DataError('A DatasetDict holds several tables. Give one, as in dataset["train"], or concatenate them.')
    if _is_table(inputs):
        return PythonRows(inputs)
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise DataError(f"The inputs are of the type {type(inputs).__name__}. Give {_ACCEPTED}.")
    items = list(inputs)
    if all(map(_is_path, items)):
        return items
    if any(isinstance(item, Mapping) for item in items) and not any(map(_is_path, items)):
        return PythonRows(items)
    kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    raise DataError(f"The inputs hold items of the type {kinds}. Give one of these alone: {_ACCEPTED}.")


def was_given_in_python(path: str) -> bool:
    """Returns whether an input that a manifest names is a table that was given in Python."""
    return path.startswith(f"{_FOLDER}/")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | UPath)


def _is_table(value: object) -> bool:
    if _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "datasets", "Dataset"):
        return True
    # A single column exports Arrow data too, and may well hold paths.
    has_columns = any(hasattr(value, name) for name in ("schema", "columns"))
    return has_columns and hasattr(value, "__arrow_c_stream__")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Returns whether the value is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _write_arrow(data: Any, stream: IO[bytes]) -> None:
    """Writes the rows in batches of one size, so that the file's size does not depend on how they lay in memory."""
    table = _to_arrow_table(data).replace_schema_metadata()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        for start in range(0, table.num_rows, BATCH_ROWS):
            writer.write_batch(pa.concat_batches(table.slice(start, BATCH_ROWS).to_batches()))


def _to_arrow_table(data: Any) -> pa.Table:
    if not _is_instance(data, "datasets", "Dataset"):
        return pa.RecordBatchReader.from_stream(data).read_all()
    if data.format["type"] == "custom":
        raise DataError("The Dataset has a transform, which would not be applied. Apply it with `map` instead.")
    # Its attribute `data` would still hold the rows that `filter` and `select` have left out.
    return data.with_format("arrow")[:]


class _JsonLinesWriter:
    """Writes a list of dicts, or a DataFrame, with a line for each row. Each value is spelled by its own type alone."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._row_number = 0
        self._types_warned_of: set[type] = set()

    def write(self, table: Any) -> None:
        rows: Iterator[Iterable[tuple[object, object]] | None]
        if isinstance(table, list):
            rows = (row.items() if isinstance(row, Mapping) else None for row in table)
        else:
            rows = _rows_of_frame(table)
        for pairs in rows:
            self._row_number += 1
            try:
                line = "null" if pairs is None else self._spell_object(pairs)
            except RecursionError:
                raise DataError(f"Row {self._row_number:,} holds itself, or is nested too deep. Flatten it.") from None
            self._stream.write(line.encode(errors="backslashreplace") + b"\n")

    def _spell_object(self, pairs: Iterable[tuple[object, object]]) -> str:
        return "{" + ",".join(f"{_to_json(str(key))}:{self._spell(value, key)}" for key, value in pairs) + "}"

    def _spell(self, value: Any, key: object) -> str:
        """Returns the value as JSON. `key` names the field that holds it."""
        if isinstance(value, str):
            return _to_json(value)
        if _is_missing(value):
            return "null"
        if isinstance(value, RoundedFloat):
            return str(value)
        if isinstance(value, _SPELLED_AS_TEXT):
            return _to_json(str(value))
        if isinstance(value, np.float16 | np.float32):
            return self._spell(mark_if_rounded(value.item(), 8 * value.itemsize), key)
        if isinstance(value, np.generic | np.ndarray) and not isinstance(value, np.longdouble | np.clongdouble):
            return self._spell(value.tolist(), key)
        if isinstance(value, enum.Enum):
            return self._spell(value.value, key)
        if isinstance(value, bool | float):
            return _to_json(value)
        if isinstance(value, int | decimal.Decimal):
            number = decimal.Decimal(value)  # `str` refuses an integer of thousands of digits
            return str(number) if number.is_finite() else "null"
        if isinstance(value, bytes):
            return _to_json(value.decode(errors="surrogateescape"))
        if isinstance(value, Mapping):
            return self._spell_object(value.items())
        if isinstance(value, list | tuple):
            return "[" + ",".join(self._spell(item, key) for item in value) + "]"
        self._warn_of_type(type(value), key)
        return _UNREADABLE

    def _warn_of_type(self, kind: type, key: object) -> None:
        """Warns once of a type that has no spelling. Its `str` may hold an address, and make one id into many."""
        if kind not in self._types_warned_of:
            self._types_warned_of.add(kind)
            _log.warning(
                "Warning: %s holds a value of the type %s, first in row %s. If that field is read, such rows are "
                "malformed: convert the values to text.",
                quoted(str(key)),
                kind.__name__,
                f"{self._row_number:,}",
            )


def _is_missing(value: object) -> bool:
    """Returns whether the value is None, or what pandas or NumPy has in its place. JSON itself spells a float's NaN."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))


def _rows_of_frame(frame: Any) -> Iterator[Iterable[tuple[object, object]]]:
    """Yields each row's (name, value) pairs. The named levels of the index count as columns."""
    columns = [
        (name, frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    columns += frame.items()
    names = [name for name, _ in columns]
    # Column by column, since a whole row would be given one type, and a long id beside a float would be rounded.
    for values in zip(*(_values_of_column(column) for _, column in columns), strict=True):
        yield zip(names, values, strict=True)


def _values_of_column(column: Any) -> Iterable[object]:
    """Returns the values. Those of a narrow float keep that type, which shows that a long id has lost digits."""
    dtype = column.dtype.categories.dtype if column.dtype.name == "category" else column.dtype
    arrow_type = getattr(dtype, "pyarrow_dtype", None)
    if arrow_type is not None and not pa.types.is_temporal(arrow_type) and not isinstance(arrow_type, pa.JsonType):
        return python_values(pa.array(column.astype(dtype).array), "utf-8")
    number_type = getattr(dtype, "subtype", dtype)  # of a sparse column
    if dtype.kind == "f" and number_type.itemsize < np.float64().itemsize:
        return column.astype(f"float{8 * number_type.itemsize}").to_numpy()
    return column
