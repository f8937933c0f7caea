"""Writes synthetic texts as JSON lines, CSV or Parquet, a batch at a time, and reads them back."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, assert_never

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from trainer.data.whole_text_task import WholeTextTask, turns_of
from trainer.synthesis.options import DataFormat
from trainer.synthesis.pool import Sample

Row = dict[str, Any]

_COLUMN_TYPES = {
    "text": pa.string(),
    "messages": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())])),
    "label": pa.string(),
}
# A spreadsheet runs a cell that begins so as a formula, unless the cell is a plain number.
_STARTS_A_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@＝＋－＠]")


def columns_for(task: WholeTextTask) -> list[str]:
    """Returns the names of the data's columns."""
    return ["messages" if task.conversations else "text", *(["label"] if task.labels else [])]


def row_of(sample: Sample, task: WholeTextTask) -> Row:
    """Returns a sample as it is published."""
    content = [turn.to_json() for turn in turns_of(sample.text)] if task.conversations else sample.text
    values = [content, *task.labels[sample.label_number : sample.label_number + 1]]
    return dict(zip(columns_for(task), values, strict=True))


def write_data(path: UPath, data_format: DataFormat, columns: list[str], batches: Iterable[list[Row]]) -> None:
    """Writes the rows to a new file."""
    with path.open("wb") as file:
        match data_format:
            case "jsonl":
                for rows in batches:
                    file.write("".join(_as_json(row) + "\n" for row in rows).encode())
            case "csv":
                _write_csv(file, columns, batches)
            case "parquet":
                schema = pa.schema([(name, _COLUMN_TYPES[name]) for name in columns])
                with pq.ParquetWriter(file, schema) as writer:
                    for rows in batches:
                        writer.write_table(pa.Table.from_pylist(rows, schema))
            case _:
                assert_never(data_format)


def read_data(path: UPath) -> Iterator[Row]:
    """Yields the rows of a file that `write_data` wrote. A CSV's cells keep any apostrophe that was put before them."""
    with path.open("rb") as file:
        if path.suffix == ".parquet":
            for batch in pq.ParquetFile(file).iter_batches():
                yield from batch.to_pylist()
        elif path.suffix == ".csv":
            for row in csv.DictReader(io.TextIOWrapper(file, encoding="utf-8-sig", newline="")):
                yield row | ({"messages": json.loads(row["messages"])} if "messages" in row else {})
        else:
            yield from map(json.loads, file)


def _write_csv(file: IO[bytes], columns: list[str], batches: Iterable[list[Row]]) -> None:
    # Without its byte order mark, Excel does not read a file as UTF-8.
    with io.TextIOWrapper(file, encoding="utf-8-sig", newline="") as text:
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerow(columns)
        for rows in batches:
            writer.writerows([_as_cell(row[name]) for name in columns] for row in rows)


def _as_cell(value: Any) -> str:
    """Returns a value as text that a spreadsheet leaves as text: where it would be a formula, after an apostrophe."""
    text = value if isinstance(value, str) else _as_json(value)
    return f"'{text}" if _STARTS_A_FORMULA.match(text) else text


def _as_json(value: Any) -> str:
    # Some readers of JSON lines end a line at Unicode's separators of lines and paragraphs.
    return json.dumps(value, ensure_ascii=False).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
