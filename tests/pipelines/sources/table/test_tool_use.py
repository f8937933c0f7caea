"""Tool calls, results and definitions are stored alike from every form, or else counted or refused."""

import copy
import csv
import gzip
import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from pipelines.dataset import DataError, Example, Message, ToolCall, open_dataset
from pipelines.dataset.example import decode_example, encode_example
from pipelines.dataset.manifest import read_manifest, write_manifest
from pipelines.dataset.writer import write_dataset
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from usertune.cli import main

ALL_IN_TRAIN = {"validation_share": 0, "test_share": 0}
ARGUMENTS = {"code": "007", "count": 2, "near": {"lat": 1.5, "tags": ["é", "b"]}, "open": True}
SCHEMA = {"properties": {"count": {"maximum": 9, "type": "integer"}}, "type": "object"}
FUNCTION = {"name": "find", "description": "Finds it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION, ANSWER = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}


def expected_turns(call_id="c1", name=None):
    call = Message("assistant", "", tool_calls=[ToolCall("find", ARGUMENTS, call_id)])
    result = Message("tool", '{"at": 3}', tool_call_id=call_id, name=name)
    return Message(**QUESTION), call, result, Message(**ANSWER)


def openai(arguments=ARGUMENTS, result='{"at": 3}', user=1):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "c1", "content": result})
    return {"user": user, "messages": [QUESTION, *turns, ANSWER], "tools": TOOLS}


def chat(*turns, **fields):
    return {"user": 1, "messages": [QUESTION, *turns, ANSWER], **fields}


def as_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(row, spell):
    csv.writer(text := io.StringIO()).writerows([row, [spell(value) for value in row.values()]])
    return text.getvalue()


def as_parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), sink := io.BytesIO())
    return sink.getvalue()


USE = {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": '{"at": 3}'}]}
ANTHROPIC = {
    "user": 1,
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [RESULT]},
        {"role": "assistant", "content": [{"type": "text", "text": "Here."}]},
    ],
    "tools": [{"name": "find", "description": "Finds it.", "input_schema": SCHEMA}],
}
LEGACY = chat(
    {"role": "assistant", "function_call": {"name": "find", "arguments": json.dumps(ARGUMENTS)}},
    {"role": "function", "name": "find", "content": '{"at": 3}'},
    functions=[FUNCTION],
)
GEMINI = chat(
    {"role": "model", "parts": [{"functionCall": {"name": "find", "args": ARGUMENTS}}]},
    {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"at": 3}}}]},
    tools=[{"functionDeclarations": [FUNCTION]}],
)
SHARE_GPT = chat(
    {"from": "function_call", "value": json.dumps({"name": "find", "arguments": ARGUMENTS})},
    {"from": "observation", "value": '{"at": 3}'},
    tools=json.dumps([FUNCTION]),
)
FORMS = {
    "openai.jsonl": (as_lines(openai(json.dumps(ARGUMENTS))), expected_turns()),
    "transformers.jsonl": (as_lines(openai(result={"at": 3})), expected_turns()),
    "indented.json": (json.dumps([openai()], indent=1), expected_turns()),
    "anthropic.jsonl": (as_lines(ANTHROPIC), expected_turns()),
    "legacy.jsonl": (as_lines(LEGACY), expected_turns(None, "find")),
    "gemini.jsonl": (as_lines(GEMINI), expected_turns(None, "find")),
    "sharegpt.jsonl": (as_lines(SHARE_GPT), expected_turns(None)),
    "json.csv": (as_csv(openai(), json.dumps), expected_turns()),
    "pandas.csv": (as_csv(openai(), repr), expected_turns()),
    "structs.parquet": (as_parquet(openai()), expected_turns()),
    "strings.parquet": (as_parquet(openai(json.dumps(ARGUMENTS)) | {"tools": json.dumps(TOOLS)}), expected_turns()),
    "anthropic.parquet": (as_parquet(ANTHROPIC), expected_turns()),
}


def spelled(turns):
    """Tells 2 from 2.0, and one order of keys from another."""
    return json.dumps([turn.to_json() for turn in turns])


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_calls_and_definitions(read, save, name):
    content, turns = FORMS[name]
    (record,) = read("table", save(name, content))
    assert spelled(record.messages) == spelled(turns)
    assert json.dumps(record.tools) == json.dumps(TOOLS)
    assert f"assistant: find({json.dumps(ARGUMENTS, ensure_ascii=False)})" in record.text


def test_another_users_arguments_in_a_parquet_column_change_nothing(read, save):
    other = openai({"zone": "x", "open": False, "count": 0.5, "near": {"tags": [], "lon": 2}}, user=2)
    other["tools"] = [{"function": {"parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}}]
    _, beside = read("table", save("both.parquet", as_parquet(other, openai())))
    (alone,) = read("table", save("alone.parquet", as_parquet(openai())))
    assert (spelled(beside.messages), json.dumps(beside.tools)) == (spelled(alone.messages), json.dumps(alone.tools))


def test_nulls_numbers_and_the_order_of_keys_in_json_are_kept(read, save):
    arguments = {"z": None, "y": 2.0, "x": 12345678901234567890123, "w": [], "v": {}, "u": [["a", 1]]}
    for name, content in (("a.jsonl", as_lines(openai(arguments))), ("a.csv", as_csv(openai(arguments), repr))):
        (record,) = read("table", save(name, content))
        assert json.dumps(record.messages[1].tool_calls[0].arguments) == json.dumps(arguments)


@pytest.mark.parametrize(("result", "text"), [("", ""), (None, ""), ([], "[]"), (0, "0"), ([{"a": 1}], '[{"a": 1}]')])
def test_a_result_is_kept_even_if_it_is_empty_or_data(read, save, result, text):
    (record,) = read("table", save("a.jsonl", as_lines(openai(result=result))))
    assert record.messages[2] == Message("tool", text, tool_call_id="c1")


def test_text_beside_calls_and_results_is_kept(read, save):
    row = chat(
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, USE, USE]},
        {"role": "user", "content": [RESULT, RESULT, {"type": "text", "text": "Hurry."}]},
    )
    (record,) = read("table", save("a.jsonl", as_lines(row)))
    assert [(turn.role, len(turn.tool_calls)) for turn in record.messages[1:5]] == [
        ("assistant", 2),
        *[("tool", 0)] * 2,
        ("user", 0),
    ]
    assert (record.messages[1].content, record.messages[4].content) == ("Wait.", "Hurry.")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (openai('{"secret": '), "arguments are not valid JSON"),
        (openai(["secret"]), "arguments are not an object"),
        (openai({"secret": "\ud800"}), "invalid text"),
        (openai('{"secret": 1e999}'), "JSON cannot hold"),
        (chat({"role": "assistant", "tool_calls": [{"id": "secret"}]}), "names no function"),
        (chat({"role": "assistant", "tool_calls": [7]}), "not an object"),
        (chat({"role": "user", "content": [USE]}), "not the assistant's"),
        (chat({"role": "assistant", "content": [{"toolUse": {"name": "secret"}}]}), "unknown form"),
        (chat(tools=[{"type": "secret"}]), "definition names no function"),
        (chat(tools='[{"name": "secret"'), "definitions are not valid JSON"),
        (openai() | {"tools": "secret(code)"}, "definitions in 'tools' are not JSON objects"),
    ],
)
def test_tool_use_that_cannot_be_stored_is_counted_and_not_quoted(read, save, row, problem):
    bad, good = read("table", save("a.jsonl", as_lines(row, openai(user=2))))
    assert bad.reason == "malformed" and problem in bad.problem and "secret" not in bad.problem
    assert good.messages == expected_turns()


@pytest.mark.parametrize("cell", [None, [], "", "[]", "NULL", "nan"])
def test_calls_need_no_definitions(read, save, cell):
    (record,) = read("table", save("a.jsonl", as_lines(openai() | {"tools": cell})))
    assert (record.messages, record.tools) == (expected_turns(), None)


def test_a_row_per_turn_with_calls_is_refused(read, save):
    rows = [{"chat": 1, "order": 1, "role": "assistant", "user": 1, "text": "a", "tool_calls": []}]
    assert len(read("table", save("a.jsonl", as_lines(*rows)), conversation_field="chat")) == 1
    rows.append(rows[0] | {"tool_calls": openai()["messages"][1]["tool_calls"]})
    with pytest.raises(DataError, match=r"line 2: 'tool_calls' holds tool calls.*list of turns"):
        read("table", save("a.jsonl", as_lines(*rows)), conversation_field="chat")


def test_other_fields_are_read_when_they_are_named(read, save):
    documents = [{"title": "A", "text": "b"}]
    path = save("a.jsonl", as_lines(chat(api=TOOLS, sources=documents, tools="hammer, saw")))
    (record,) = read("table", path, tools_field="api", documents_field="sources")
    assert (record.tools, record.documents) == (tuple(TOOLS), tuple(documents))
    assert read("table", path, tools_field="tools")[0].reason == "malformed"
    with pytest.raises(DataError, match="--tools-field goes with a list of turns"):
        read("table", save("b.jsonl", [(1, "hi")]), tools_field="api")


def test_a_chat_without_tools_keeps_its_bytes_and_its_format(save, tmp_path):
    named = {"role": "user", "name": "ann", "content": "é", "tool_calls": None}
    rows = chat(named, tools="hammer, saw", documents=[{"text": "a"}]), chat({"role": "observation", "content": 7})
    made = prepare("table", save("a.jsonl", as_lines(*rows)), tmp_path / "data", **ALL_IN_TRAIN)
    # As version 2 of the readers made it.
    assert made["fingerprint"] == "ab506cd19002e2d76bbd852fb269f2897e1af121925d8b6a82ec1546b68d3c73"
    assert json.loads((tmp_path / "data" / "manifest.json").read_text())["format_version"] == 1


def test_the_calls_kept_are_reported_and_older_releases_refuse_the_dataset(save, tmp_path, capsys):
    path = save("a.jsonl", as_lines(openai(), openai(), openai({"code": "8"}), LEGACY, chat()))
    made = prepare("table", path, tmp_path / "data", **ALL_IN_TRAIN)
    assert (made["tool_calls"], made["examples_with_tools"], made["dropped"]) == (3, 3, {"duplicate": 1})
    assert main(["inspect", str(tmp_path / "data")]) == 0
    assert "tool calls kept: 3" in capsys.readouterr().out
    assert json.loads((tmp_path / "data" / "manifest.json").read_text())["format_version"] == 2
    stored = open_dataset(tmp_path / "data").split("train").read_flat(range(4))
    assert (expected_turns(), tuple(TOOLS)) in [(example.messages, example.tools) for example in stored]
    assert rebuild(tmp_path / "data")["identical"]


def test_examples_that_differ_only_in_their_tools_are_different_units(save, tmp_path):
    path = save("a.jsonl", as_lines(chat(), chat(tools=TOOLS)))
    prepare("table", path, tmp_path / "data", example_level=True, **ALL_IN_TRAIN)
    assert open_dataset(tmp_path / "data").split("train").users == 2


@pytest.mark.parametrize("arguments", [ARGUMENTS, "{broken"])
def test_a_dataset_whose_calls_were_dropped_is_told_why_it_differs(save, tmp_path, arguments):
    row, data = openai(arguments), tmp_path / "data"
    path = save("a.jsonl", as_lines(chat({"role": "tool", "content": '{"at": 3}'})).ljust(len(as_lines(row))))
    prepare("table", path, data, **ALL_IN_TRAIN)
    write_manifest(UPath(data), read_manifest(UPath(data)).model_copy(update={"readers_version": 2}))
    assert rebuild(data)["identical"]
    save("a.jsonl", as_lines(row))
    with pytest.raises(DataError, match=r"reader has been corrected.*tool calls"):
        rebuild(data)
    if arguments == ARGUMENTS:
        with pytest.raises(DataError, match=r"without its tool calls.*--overwrite"):
            prepare("table", path, data, **ALL_IN_TRAIN)


def test_programs_that_take_messages_and_examples_as_tuples_keep_working(tmp_path):
    example = Example("t", None, "u", expected_turns(), tools=TOOLS)
    text, _, url, messages, _, _ = example
    assert (text, url, example[3], len(example)) == ("t", "u", messages, 6)
    assert [role for role, _ in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[0] == ("user", "Where?") and messages[0]._asdict() == QUESTION
    assert {messages[0]: 1}["user", "Where?"] and Message._make(messages[0]) == messages[0]
    assert messages[1] != Message("assistant", "") and example != Example(*example)
    copies = pickle.loads(pickle.dumps(example)), copy.deepcopy(example), decode_example(encode_example(example))
    assert all(one == example for one in copies)
    assert example._replace(text="").tools == tuple(TOOLS) and messages[1]._replace(content="a").tool_calls
    write_dataset(tmp_path / "data", {"train": {"a": [example, Example("t", messages=(("user", "hi"),))]}}, "one")
    assert read_manifest(UPath(tmp_path / "data")).tool_calls == 1


def test_every_call_of_the_airline_agent_is_stored(real_data, tmp_path):
    file = real_data / "tools" / "airline-agent.jsonl.gz"
    made = prepare("table", file, tmp_path / "data", **ALL_IN_TRAIN)
    with gzip.open(file) as lines:
        turns = [turn for line in lines for turn in json.loads(line)["messages"]]
    calls = [(call["id"], call["function"]) for turn in turns for call in turn.get("tool_calls") or ()]
    written = [(one["name"], json.loads(one["arguments"]), call_id) for call_id, one in calls]
    split = open_dataset(tmp_path / "data").split("train")
    stored = [turn for example in split.read_flat(range(split.examples)) for turn in example.messages]
    assert sorted(json.dumps(call) for turn in stored for call in turn.tool_calls) == sorted(map(json.dumps, written))
    assert made["tool_calls"] == sum(turn.role == "tool" for turn in stored) == 1164


@pytest.mark.parametrize("key", ["tool_calls", "content", "tool_call_id"])
@pytest.mark.parametrize("place", [0, 3])
def test_another_users_spelling_of_a_key_in_parquet_changes_nobody_else(tmp_path, key, place):
    def stored_chats(name, rows):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
        prepare("table", tmp_path / f"{name}.parquet", tmp_path / name, **ALL_IN_TRAIN)
        split = open_dataset(tmp_path / name).split("train")
        return [example.messages for example in split.read_flat(range(split.examples))]

    rows = [openai(json.dumps(ARGUMENTS), user=user) for user in range(3)]
    respelt = json.loads(json.dumps(openai(json.dumps(ARGUMENTS), user=9)).replace(f'"{key}"', f'"{key.title()}"'))
    assert stored_chats("without", rows) == [expected_turns()] * 3
    assert stored_chats("with", [*rows[:place], respelt, *rows[place:]]) == [expected_turns()] * 4


@pytest.mark.parametrize("pattern", ["{'a': HUGE}", "{HUGE: 1}", "(('a', HUGE),)"])
def test_a_number_too_long_to_write_is_counted_as_malformed(tmp_path, pattern):
    rows = [*(openai(user=user) for user in range(300)), openai(pattern.replace("HUGE", "0x" + "f" * 4000))]
    (tmp_path / "chats.jsonl").write_text(as_lines(*rows))
    assert prepare("table", tmp_path / "chats.jsonl", tmp_path / "data")["dropped"] == {"malformed": 1}
