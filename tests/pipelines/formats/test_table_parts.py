"""A table that is cut among workers reads as it does whole."""

import contextlib
import csv
import io
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.records.record import Record
from pipelines.sources import open_source

BITS = ["word", " ", ",", ";", "\t", "\n", "\r\n", '"', "é", "\n7,looks like a row\n"]


def written(rng, name):
    rows = [(n, f"<{''.join(rng.choices(BITS, k=6))}>") for n in range(60)]
    if name.endswith("parquet"):
        pq.write_table(pa.table(list(zip(*rows, strict=True)), ["user", "text"]), sink := io.BytesIO(), 7)
        return rows, sink.getvalue()
    if name.endswith("jsonl"):
        return rows, "".join(json.dumps({"user": user, "text": text}) + "\r\n" for user, text in rows).encode()
    if name.endswith("tsv"):  # a tab after a line break could start another row, and is refused
        rows = [(user, re.sub(r"(?s)\n.*", lambda rest: rest[0].replace("\t", " "), text)) for user, text in rows]
    dialect = {"delimiter": "\t" if name.endswith("tsv") else rng.choice(",;"), "lineterminator": "\r\n"}
    csv.writer(text := io.StringIO(), **dialect).writerows([("user", "text"), *rows])
    return rows, f'\ufeffA "title\n{text.getvalue()}'.encode()


@pytest.fixture
def both_ways(save, tmp_path, monkeypatch):
    def results(name, content, part_bytes):
        monkeypatch.setattr(text_cuts, "PART_BYTES", part_bytes)
        file, whole, cut, parts = UPath(save(name, content)), None, None, []
        with contextlib.suppress(DataError):
            source = open_source("table", [file], UPath(tmp_path / "out"), {"text_field": "text"})
            whole = list(source.read(file))
        with contextlib.suppress(DataError):
            parts = source.unpack(file, tmp_path)
            cut = [result for part in parts for result in source.read(part)]
        return whole, cut, len(parts)

    return results


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_the_parts_hold_each_row_once(both_ways, name):
    rng = random.Random(0)
    for _ in range(10):
        rows, content = written(rng, name)
        whole, cut, parts = both_ways(name, content, rng.randint(1, 300))
        assert whole == cut == [Record(str(user), text.replace("\r\n", "\n")) for user, text in rows]
        assert parts > 3


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_a_damaged_file_fails_or_drops_the_same_lines_either_way(both_ways, name):
    rng, readable = random.Random(0), 0
    for _ in range(60):
        data = bytearray(written(rng, name)[1])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 1)] = [rng.choice(b'\n\r", \t\xff')]
        whole, cut, _ = both_ways(name, bytes(data), rng.randint(100, 600))
        assert whole == cut
        readable += whole is not None
    assert readable > 20
