import contextlib
import gzip
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError
from pipelines.records.record import Record

pq.write_table(pa.table({"user": ["17", "ann"] * 5, "text": ["é one", "two"] * 5}), _parquet := io.BytesIO())
CSV = 'user,text\n17,"é\none"\n1.7E+01,two\n'.encode()
WHOLE = {
    "a.csv": CSV,
    "a.csv.gz": gzip.compress(CSV, mtime=0),
    "a.tsv": CSV.replace(b",", b"\t"),
    "a.jsonl": '{"user": 17.0, "text": "é\\u00e9", "x": [{}]}\n'.encode() * 2,
    "a.parquet": _parquet.getvalue(),
    "Posts.xml": b'<?xml version="1.0" encoding="utf-8"?>\n<posts>\n'
    + b'<row OwnerUserId="17" Body="&lt;p&gt;one" />\n' * 2
    + b"</posts>",
}


@pytest.mark.parametrize("name", WHOLE)
def test_random_damage_gives_storable_text_or_a_message_and_never_a_crash(read, save, name):
    rng, source = random.Random(0), "stackexchange" if name == "Posts.xml" else "table"
    assert all(isinstance(result, Record) for result in read(source, save(name, WHOLE[name])))
    for _ in range(300):
        data = bytearray(WHOLE[name])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 1)] = [rng.choice([*b'\0\n\r",<&\\\xff', rng.randrange(256)])]
        with contextlib.suppress(DataError):
            for result in read(source, save(name, bytes(data))):
                assert not isinstance(result, Record) or f"{result.user}{result.text}".encode()
