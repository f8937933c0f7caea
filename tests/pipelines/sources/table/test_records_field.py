"""Records in a list inside each object or row, files that lack a field, and files whose names give no format."""

import csv
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import inputs, json_values
from pipelines.records.record import Dropped, Record

MESSAGES = [{"author": {"id": 7}, "text": "hi"}, {"author": {"id": 8}, "text": "there"}]
EXPECTED = [Record("7", "hi"), Record("8", "there")]
OPTIONS = {"records_field": "messages", "user_field": "author.id"}


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def as_parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "compact.json": json.dumps({"id": 1, "messages": MESSAGES, "count": 2}),
    "half-indented.json": '{"id": 1,\n "Messages": [\n' + ",\n".join(map(json.dumps, MESSAGES)) + "]}",
    "array.json": json.dumps([{"messages": [message]} for message in MESSAGES], indent=1),
    "pages.jsonl": "".join(json.dumps({"messages": page}) + "\n" for page in [MESSAGES[:1], [], None, MESSAGES[1]]),
    "a.parquet": as_parquet({"id": 1, "messages": MESSAGES}),
    "json.csv": as_csv(("id", "messages"), (1, json.dumps(MESSAGES))),
    "pandas.csv": as_csv(("id", "messages"), (1, repr(MESSAGES))),
}


@pytest.mark.parametrize("name", FILES)
def test_the_records_are_found_in_any_format(read, save, name):
    assert read("table", save(name, FILES[name]), **OPTIONS) == EXPECTED


def random_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.4:
        return rng.choice([-12345.5e30, 1234567, True, None, '"messages": [{', "]}", "é\\"])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.5 else dict(zip(["messages", "list"], values, strict=False))


def test_streaming_finds_what_loading_the_whole_file_does(save, monkeypatch):
    rng = random.Random(0)
    for _ in range(60):
        chats = [
            {"a": random_value(rng), "messages": [{"n": str(rng.random())}] * rng.randint(1, 2), "z": random_value(rng)}
            for _ in range(rng.randint(1, 3))
        ]
        export = {"about": random_value(rng), "chats": {"list": chats}, "end": random_value(rng)}
        text = json.dumps(export, indent=rng.choice([None, 1]))
        monkeypatch.setattr(json_values, "_CHUNK_CHARS", rng.randint(1, 60))
        found = list(json_values.read_inner_objects(UPath(save("a.json", text)), "utf-8", "chats.list.messages"))
        assert [dict(pairs) for _, pairs in found] == [message for chat in chats for message in chat["messages"]]
        assert all("{" in text.split("\n")[line - 1] for line, _ in found)


def test_an_object_that_is_cut_short_anywhere_is_refused(read, save):
    text = json.dumps({"id": [1, {"a": 2}], "messages": MESSAGES, "count": 22})
    for length in range(1, len(text)):
        with pytest.raises(DataError, match="truncated"):
            read("table", save("a.json", text[:length]), **OPTIONS)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_over_the_limit_names_the_option_and_is_then_streamed(read, save, monkeypatch, indent):
    for module in (json_values, inputs):
        monkeypatch.setattr(module, "MAX_RECORD_SIZE", 5000)
    monkeypatch.setattr(json_values, "_CHUNK_CHARS", 2000)
    many = [{"user": 1, "text": "word " * 200}] * 1000
    path = save("a.json", json.dumps({"skipped": {"deep": many}, "messages": many}, indent=indent))
    with pytest.raises(DataError, match=r"over the limit.*--records-field"):
        read("table", path)
    tracemalloc.start()
    count = sum(1 for _ in json_values.read_inner_objects(UPath(path), "utf-8", "messages"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < path.stat().st_size / 10


def test_whatever_holds_no_record_is_counted(read, save):
    pages = [{"messages": [*MESSAGES, "a note"]}, {"error": "slow down"}, {"messages": 3}]
    found = read("table", save("a.jsonl", "\n".join(map(json.dumps, pages))), **OPTIONS)
    assert found[:2] == EXPECTED
    assert [(result.reason, result.line) for result in found[2:]] == [("malformed", line) for line in (1, 2, 3)]


def test_a_record_does_not_take_the_id_of_the_object_around_it(read, save):
    path = save("a.json", json.dumps({"user": 1, "messages": [{"user": 2, "text": "a"}, {"text": "b"}]}))
    assert read("table", path, records_field="messages") == [Record("2", "a"), Dropped("no_owner")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"data": MESSAGES}, OPTIONS, r"no field 'messages'. Fields found: 'data'.*--records-field"),
        ({"tags": [{}] * 9, "chats": {"list": [{"posts": MESSAGES}]}}, {}, r"--records-field chats.list.posts\.$"),
        ({"x": json.loads("[" * 200 + "]" * 200)}, {"records_field": "x"}, "100 levels"),
    ],
)
def test_a_wrong_or_missing_option_gets_its_remedy(read, save, content, options, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.json", json.dumps(content)), text_field="text", **options)


def test_the_first_file_may_be_the_one_without_owners(read, save, caplog):
    bots = save("a.json", '[{"bot_id": "B1", "topic": "no text either"}]')
    people = save("b.jsonl", '{"user": 1, "prompt": "hi", "response": "hello"}')
    dropped, chat = read("table", save("0.json", "[]"), bots, people)
    assert (dropped, chat.text) == (Dropped("no_owner"), "user: hi\n\nassistant: hello")
    assert "a.json has no field 'user'" in caplog.text


def test_a_user_field_that_no_file_has_or_that_a_header_lacks_is_still_refused(read, save):
    first = save("a.jsonl", [(1, "hi")])
    with pytest.raises(DataError, match=r"a.jsonl has no field 'usr'"):
        read("table", first, save("b.jsonl", [(2, "hi")]), user_field="usr")
    with pytest.raises(DataError, match=r"c.csv has no field 'user'"):
        read("table", first, save("c.csv", "author,text\n1,hi\n"))
    with pytest.raises(DataError, match=r"d.jsonl has no field 'text'"):
        read("table", first, save("d.jsonl", '{"user": 2, "body": "hi"}'))


@pytest.mark.parametrize(
    ("format", "content"),
    [("csv", 'text\n"a, b"\n'), ("tsv", "text\na, b\n"), ("json", '[{"text": "a, b"}]'), ("parquet", None)],
)
@pytest.mark.parametrize("name", ["part-00000", "wrong.jsonl"])
def test_format_says_what_every_file_holds(read, save, format, content, name):
    path = save(f"in/{name}", content or as_parquet({"text": "a, b"}))
    assert read("table", path.parent, format=format, public=True) == [Record(None, "a, b")]
