"""Databases in the layout that TensorFlow Federated's loader reads, written by sqlite3 and TensorFlow."""

import contextlib
import lzma
import sqlite3
from datetime import UTC, datetime

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.formats import spans
from pipelines.prepare import prepare
from pipelines.records.record import Record
from pipelines.sources import open_source, tff


def example(tokens, date=b"2008-08-10 08:28:52.1 UTC"):
    import tensorflow as tf

    message = tf.train.Example()
    texts = {"tokens": tokens, "creation_date": date, "title": b"the asker's title", "tags": b"a|b", "type": b"answer"}
    for name, value in texts.items():
        message.features.feature[name].bytes_list.value.append(value)
    message.features.feature["score"].int64_list.value.append(-1)
    return message.SerializeToString()


@pytest.fixture
def database(tmp_path):
    def write(rows, *statements):
        path = tmp_path / "stackoverflow.sqlite"
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
            connection.execute("CREATE TABLE client_metadata (client_id TEXT, split_name TEXT, num_examples INTEGER)")
            connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
            for statement in statements:
                connection.execute(statement)
        return path

    return write


def many(count):
    return [("train", f"{n % 7 + 1:08d}", example(b"sentence %d ." % n)) for n in range(count)]


def test_the_download_keeps_its_splits_and_one_key_for_a_user_in_two(database, save, tmp_path, contents):
    rows = [("train", "00000017", b"early ."), ("test", "00000017", b"late ."), ("heldout", "00000020", b"held .")]
    plain = database([(split, client, example(tokens)) for split, client, tokens in rows])
    packed = save("download/stackoverflow.sqlite.lzma", lzma.compress(plain.read_bytes(), lzma.FORMAT_ALONE))
    result = prepare("tff", packed.parent, tmp_path / "out")
    assert contents(tmp_path / "out") == {
        "train": {hash_user("17"): ["early ."]},
        "validation": {hash_user("20"): ["held ."]},
        "test": {hash_user("17"): ["late ."]},
    }
    assert (result["read"], result["users"], result["unit"]) == (3, 2, "Stack Overflow account")


def test_a_row_gives_its_tokens_and_date_or_the_reason_why_not(database, read):
    values = [example(b"see <URL> ."), example(b" "), b"\xff\xff", example(b"\xff"), example(b"x", b"soon"), None]
    rows = [("train", "8", value) for value in values] + [("train", "", example(b"x"))]
    first, *rest = read("tff", database(rows))
    assert first == Record("8", "see <URL> .", datetime(2008, 8, 10, 8, 28, 52, 100_000, UTC), split="train")
    assert [(result.reason, result.line) for result in rest] == [
        ("empty", 0),
        *(("malformed", row) for row in (3, 4, 5, 6)),
        ("no_owner", 0),
    ]


@pytest.mark.parametrize("place", ["local", "remote", "remote and packed"])
def test_the_rows_are_shared_among_workers(database, read, tmp_path, monkeypatch, place):
    file = UPath(database(many(600), "DELETE FROM examples WHERE rowid % 3 = 1"))
    data = file.read_bytes()
    if place != "local":
        file = UPath(f"memory://{tmp_path.name}/so.sqlite" + ".lzma" * ("packed" in place))
        file.write_bytes(lzma.compress(data) if "packed" in place else data)
    monkeypatch.setattr(spans, "SPAN_BYTES", len(data) // 7)
    assert [result.text for result in read("tff", file)] == [f"sentence {n} ." for n in range(600) if n % 3]
    source = open_source("tff", [file], UPath(tmp_path / "out"), {})
    assert len(source.unpack(file, UPath(tmp_path / "counted"))) >= 7


def test_a_cache_with_both_forms_is_read_once(database, read, save, tmp_path):
    save("stackoverflow.sqlite.lzma", lzma.compress(database(many(5)).read_bytes()))
    assert len(read("tff", tmp_path)) == 5


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["DROP TABLE examples"], "has no table 'examples'"),
        (["ALTER TABLE examples RENAME client_id TO id"], "has no table 'examples'"),
        (["ALTER TABLE examples RENAME TO t", "CREATE VIEW examples AS SELECT * FROM t"], "has no table 'examples'"),
        (["UPDATE examples SET split_name = 'dev' WHERE rowid = 2"], "row 2: the split 'dev'"),
        (["UPDATE examples SET serialized_example_proto = zeroblob(2000) WHERE rowid = 2"], "over the limit"),
    ],
    ids=range(5),
)
def test_another_database_is_refused(database, read, monkeypatch, statements, message):
    monkeypatch.setattr(tff, "MAX_RECORD_SIZE", 1000)
    with pytest.raises(DataError, match=message):
        read("tff", database(many(3), *statements))


def test_a_damaged_download_is_refused(database, read, save):
    data = database(many(600)).read_bytes()
    for name, content in [
        ("a.sqlite", data[: len(data) // 2]),
        ("b.sqlite", b"<html>Not found</html>" * 100),
        ("c.sqlite.lzma", lzma.compress(data)[:-200]),
        ("d.sqlite.lzma", lzma.compress(b"<html>Not found</html>")),
        ("e.sqlite.lzma", data),
    ]:
        with pytest.raises(DataError, match=rf"{name} .*Download it again"):
            read("tff", save(name, content))
