import csv
import io
import json
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from pipelines.dataset import DataError, Example, Message, open_dataset
from pipelines.dataset.shard import hash_user
from pipelines.partitioning import joining
from pipelines.prepare import prepare
from pipelines.records.record import Dropped, Fragment, Record
from pipelines.sources import open_source
from pipelines.sources.table import chats, conversations

TURNS = (Message("user", "Where is\nmy parcel?"), Message("assistant", "On its way."))
CHAT = Record("17", "user: Where is\nmy parcel?\n\nassistant: On its way.", messages=TURNS)
AS_DICTS = [turn._asdict() for turn in TURNS]
HEADER = "chat,order,role,user,text\n"
ALL_IN_TRAIN = {"validation_share": 0, "test_share": 0}


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def as_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), sink := io.BytesIO())
    return sink.getvalue()


def examples(path):
    train = open_dataset(path).split("train")
    return train.read_flat(range(train.examples))


@pytest.fixture
def assemble(save, tmp_path):
    """What a table with a row per turn gives, without Beam."""

    def results(rows, header=HEADER, erased=(), **options):
        path = save("turns.csv", header + rows)
        source = open_source("table", [path], UPath(tmp_path / "out"), {"conversation_field": "chat", **options})
        read = list(source.read(UPath(path)))
        joined = source.join((row.value for row in read if isinstance(row, Fragment)), set(map(hash_user, erased)))
        return [*(row for row in read if isinstance(row, Dropped)), *joined]

    return results


SHARE_GPT = [{"from": "human", "value": TURNS[0].content}, {"from": "gpt", "value": TURNS[1].content}]
IN_PARTS = [
    {"Role": "Customer", "Content": [{"type": "text", "text": TURNS[0].content}, {"type": "image_url"}]},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "Agent", "content": " On its way.\r\n"},
]
LAYOUTS = {
    "messages.jsonl": as_lines({"user": 17, "messages": AS_DICTS}),
    "indented.json": json.dumps([{"user": 17, "messages": AS_DICTS}], indent=2),
    "sharegpt.jsonl": as_lines({"user": 17, "conversations": SHARE_GPT}),
    "parts.jsonl": as_lines({"user": 17, "messages": IN_PARTS}),
    "messages.parquet": as_parquet({"user": 17, "messages": AS_DICTS}),
    "json-in-a-cell.csv": as_csv([("user", "messages"), (17, json.dumps(AS_DICTS))]),
    "as-pandas-writes.csv": as_csv([("user", "messages"), (17, repr(AS_DICTS))]),
    "pair.csv": as_csv([("User", "Prompt", "Response"), (17, TURNS[0].content, TURNS[1].content)]),
    "pair.jsonl": as_lines({"user": 17, "prompt": TURNS[0].content, "completion": TURNS[1].content}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_of_a_chat_gives_the_same_example(read, save, name):
    assert read("table", save(name, LAYOUTS[name])) == [CHAT]


def test_chats_named_as_the_text_are_still_read_as_chats(read, save):
    assert read("table", save("a.jsonl", LAYOUTS["messages.jsonl"]), text_field="messages") == [CHAT]
    assert read("table", save("a.csv", "user,messages\n1,hello\n"), text_field="messages") == [Record("1", "hello")]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("hello", "not valid JSON"),
        ({"role": "user"}, "not a list"),
        (["hello"], "not an object"),
        ([{"content": "hello"}], "lacks a role"),
        ([{"role": "user", "content": [["hello"]]}], "not text"),
        ([{"role": "user", "name": name, "content": "hi"} for name in ("ann", "bob")], "two customers"),
        ([{"role": "user", "user": user, "content": "hi"} for user in (1, 2)], "two customers"),
        ([{"role": "user", "content": "hi"}, {"role": "user", "user": 2, "content": "secret"}], "two customers"),
    ],
)
def test_a_chat_that_cannot_be_read_or_owned_is_malformed(read, save, messages, problem):
    (result,) = read("table", save("a.jsonl", as_lines({"user": 1, "messages": messages})))
    assert (result.reason, result.line) == ("malformed", 1)
    assert problem in result.problem


def test_turns_in_any_order_and_any_files_give_the_bytes_of_a_messages_column(save, tmp_path, monkeypatch):
    rng, whole, rows = random.Random(0), [], []
    for number in range(120):
        user, roles = rng.randrange(40), rng.choices(["user", "assistant"], k=rng.randrange(12))
        turns = [{"role": role, "content": f'"{rng.random()}",\nsaid'} for role in ["user", *roles]]
        whole.append({"user": user, "messages": turns})
        agent = rng.choice([user, "agent 7"])
        for order, turn in enumerate(turns):
            speaker = f"{user}.0" if turn["role"] == "user" else rng.choice([agent, ""])
            rows.append((rng.choice([f"c{number}", f"c{number} "]), order, turn["role"], speaker, turn["content"]))
    rng.shuffle(rows)
    files = [save(f"{n}.csv", HEADER + as_csv(rows[n::3])) for n in range(3)]
    monkeypatch.setattr(joining, "_BUCKET_BYTES", 5000)
    monkeypatch.setattr(joining, "_FRAGMENTS_HELD", 50)
    by_turn = prepare("table", files, tmp_path / "turns", conversation_field="chat", **ALL_IN_TRAIN)
    by_chat = prepare("table", save("a.jsonl", as_lines(*whole)), tmp_path / "chats", **ALL_IN_TRAIN)
    assert by_turn["fingerprint"] == by_chat["fingerprint"]
    assert (by_turn["read"], by_turn["kept"], by_turn["examples"]) == (len(rows), len(rows), 120)
    assert by_turn["users"] == len({chat["user"] for chat in whole})
    assert "agents" in by_turn["not_covered"][0]
    stored = sorted(example.messages for example in examples(tmp_path / "turns"))
    assert stored == sorted(tuple(Message(**turn) for turn in chat["messages"]) for chat in whole)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("9", "10"),
        ("999", '"1,000"'),
        ("1.5", "2.0"),
        ("2024-01-31T10:00:00+02:00", "2024-01-31 09:00"),
        ("31/01/2024 10:00", "01/02/2024 09:00"),
        ("1", "1"),
    ],
)
def test_turns_are_ordered_by_number_or_time_and_the_customer_wins_a_tie(assemble, first, second):
    rows = f'a,{second},agent,9,On its way.\na,{first},customer,17,"Where is\nmy parcel?"\n'
    assert assemble(rows) == [CHAT._replace(rows=2)]


def test_turns_whose_order_is_unknown_are_not_shuffled_into_a_conversation(assemble):
    rows = "".join(f"a,2024-01-31,{role},17,turn {n}\n" for n, role in enumerate(["user", "agent", "user"]))
    (result,) = assemble(rows)
    assert (result.reason, result.rows, result.line) == ("malformed", 3, 2)
    assert "--order-field" in result.problem


def test_a_conversation_is_never_given_to_its_agent_or_to_one_of_two_customers(assemble):
    assert assemble("a,1,customer,NULL,hi\na,2,agent,9,hello\n") == [Dropped("no_owner", rows=2)]
    with pytest.raises(DataError, match=r"line 4: .*second customer.*line 2"):
        assemble("a,1,customer,1,hi\na,2,agent,9,hello\na,3,customer,2,me too\n")


@pytest.mark.parametrize(
    ("rows", "erased"),
    [
        ("1,1,user,[deleted],SECRET\n1,2,agent,,SECRET too\n", []),
        ("1,1,bot,bob,SECRET\n1,3,bot,,SECRET too\n", []),
        ("1,1,bot,bob,SECRET\n", ["bob"]),
        ("1,1,user,bob,SECRET\n1,2,agent,9,SECRET too\n", ["bob"]),
        ("1,,user,bob,SECRET\n1,2,bot,bob,SECRET too\n", []),
        ("1,,user,,SECRET\n1,2,bot,,SECRET too\n", []),
    ],
)
def test_a_stranger_under_the_same_conversation_id_adds_nothing_to_a_customer(assemble, rows, erased):
    found = assemble("1,1,user,ann,asks\n1,2,bot,ann,to ann\n" + rows, erased=erased)
    texts = [result.text for result in found if isinstance(result, Record) and result.user == "ann"]
    assert texts == ["user: asks\n\nassistant: to ann"]
    assert sum(result.rows for result in found) == 2 + rows.count("\n")


def test_a_customer_whose_row_is_malformed_keeps_the_answers_to_it(assemble):
    found = assemble("1,1,user,ann,asks\n1,,user,bob,asks\n1,2,bot,bob,to bob\n")
    assert [result[:2] for result in found] == [("malformed", 3), ("ann", "user: asks"), ("bob", "assistant: to bob")]


def test_an_excluded_id_goes_from_any_row_and_counts_as_matched(save, tmp_path, caplog):
    path, erasures = save("a.csv", HEADER + "1,1,user,ann,asks\n1,2,bot,bob,SECRET\n"), save("erase.txt", "bob")
    result = prepare("table", path, tmp_path / "out", conversation_field="chat", exclude_users=erasures, **ALL_IN_TRAIN)
    assert [example.text for example in examples(tmp_path / "out")] == ["user: asks"]
    assert result["dropped"] == {"excluded_user": 1}
    assert "names no user" not in caplog.text
    assert "because of another's row" in result["not_covered"][1]


def test_a_system_row_does_not_look_like_another_customers(assemble):
    for system, agent in [("system", "ann"), ("ann", "a4")]:
        (chat,) = assemble(f"1,0,system,{system},be kind\n1,1,user,ann,asks\n1,2,agent,{agent},answers\n")
        assert (chat.user, chat.rows) == ("ann", 3)


def test_conversation_ids_differ_by_case_but_not_by_how_a_number_is_written(assemble):
    found = assemble("aB3,1,user,ann,asks\nAb3,2,agent,9,SECRET\n7,1,user,bob,asks\n7.0,2,agent,9,answers\n")
    assert [(result[0], result.rows) for result in found] == [("ann", 1), ("no_owner", 1), ("bob", 2)]


def test_a_turn_may_repeat_its_rows_id_or_hold_its_role_under_that_name(read, save):
    for turn in [{"role": "user", "sender": "17.0"}, {"sender": "customer"}]:
        path = save("a.jsonl", as_lines({"sender": 17, "messages": [turn | {"content": "hi"}]}))
        assert [result[:2] for result in read("table", path, user_field="sender")] == [("17", "user: hi")]


def test_customers_who_each_number_their_conversations_are_kept_apart(assemble):
    found = assemble("1,1,user,ann,from ann\n1,2,bot,ann,to ann\n1,1,user,bob,from bob\n1,2,bot,bob,to bob\n")
    assert [(chat.user, chat.text) for chat in found] == [
        (name, f"user: from {name}\n\nassistant: to {name}") for name in ("ann", "bob")
    ]


def test_an_unknown_role_stops_the_job_until_the_customers_is_named(assemble):
    rows = "a,1,Patient,17,It hurts\na,2,Doctor,9,Where?\n"
    with pytest.raises(DataError, match=r"line 2: .*'Patient'.*--customer-role"):
        assemble(rows)
    (chat,) = assemble(rows, customer_role="patient")
    assert (chat.user, chat.messages) == ("17", (("user", "It hurts"), ("doctor", "Where?")))


def test_every_row_of_a_conversation_is_counted_once(assemble):
    found = assemble("a,1,user,1,hi\na,1,user,1,hi\na,2,agent,1,\na,3,user,1,hi\n,4,user,1,lost\na,x,user,1,odd\n")
    counts = [(getattr(result, "reason", "kept"), result.rows) for result in found]
    assert counts == [("malformed", 1), ("malformed", 1), ("empty", 1), ("duplicate", 1), ("kept", 2)]


def test_a_conversation_takes_its_last_date_and_its_one_label(assemble):
    header, options = "chat,role,user,text,at,topic\n", {"date_field": "at", "label_field": "topic"}
    rows = "a,user,1,hi,2024-01-31,\na,agent,1,hello,2024-02-01,billing\n"
    (chat,) = assemble(rows, header, **options)
    assert (chat.date, chat.label) == (datetime(2024, 2, 1, tzinfo=UTC), "billing")
    (result,) = assemble(rows + "a,user,1,bye,2024-02-02,returns\n", header, **options)
    assert (result.reason, result.rows) == ("malformed", 3)


def test_a_conversation_over_the_limit_is_refused(assemble, read, save, monkeypatch):
    for module in (chats, conversations):
        monkeypatch.setattr(module, "MAX_RECORD_SIZE", 40)
    with pytest.raises(DataError, match="line 5: a conversation is over the limit"):
        assemble("".join(f"a,{n},user,1,word\n" for n in range(9)))
    with pytest.raises(DataError, match="line 1: a conversation is over the limit"):
        read("table", save("a.jsonl", LAYOUTS["messages.jsonl"]))


def test_labels_and_kept_fields_are_stored_and_tell_examples_apart(save, tmp_path):
    lines = [{"user": 1, "text": "fine", "stars": stars, "ok": True, "url": "https://example.com"} for stars in (5, 4)]
    files = [save("a.jsonl", as_lines(*lines)), save("b.csv", "user,text,Stars,ok\n1,fine,5.0,TRUE\n")]
    result = prepare("table", files, tmp_path / "out", label_field="stars", keep_field="ok", **ALL_IN_TRAIN)
    assert result["dropped"] == {"duplicate": 1}
    assert sorted(examples(tmp_path / "out"), key=lambda example: example.label) == [
        Example("fine", url="https://example.com", label=label, fields={"ok": "true"}) for label in "45"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages_field": "a", "prompt_field": "b"}, "different layouts"),
        ({"role_field": "role"}, "--conversation-field"),
        ({"conversation_field": "chat", "piece_chars": 100}, "stays whole"),
        ({"customer_role": "patient"}, "--customer-role needs"),
        ({"keep_field": "User"}, "only as a hash"),
        ({"label_field": "user"}, "only as a hash"),
    ],
)
def test_options_that_contradict_each_other_are_refused(read, save, options, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.csv", HEADER), **options)
