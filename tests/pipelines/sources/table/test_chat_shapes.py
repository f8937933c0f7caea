"""Prompts in several fields or as lists, system fields, parts of content, and turns that name people and not roles."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError

ASK, SAY = {"role": "user", "content": "it's } {"}, {"role": "assistant", "content": "yes"}
CHAT = (("user", "it's } {"), ("assistant", "yes"))


def written(name, row):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist([row]), sink := io.BytesIO())
        return sink.getvalue()
    if name.endswith("csv"):
        csv.writer(text := io.StringIO()).writerows([row, row.values()])
        return text.getvalue()
    return json.dumps(row)


@pytest.fixture
def one(read, save):
    """The result for a row of user 1 with these fields."""

    def result(fields, name="a.jsonl", **options):
        (found,) = read("table", save(name, written(name, {"user": 1} | fields)), **options)
        return found

    return result


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("prompt", [[ASK], ASK["content"]])
@pytest.mark.parametrize("completion", [[SAY], SAY["content"]])
def test_a_prompt_and_a_completion_may_each_be_a_text_or_turns(one, name, prompt, completion):
    assert one({"prompt": prompt, "completion": completion}, name).messages == CHAT


def test_a_list_that_numpy_wrote_without_commas_is_read(one):
    assert one({"prompt": f"[{ASK} {SAY}\n {ASK}]", "completion": [SAY]}, "a.csv").messages == CHAT * 2


@pytest.mark.parametrize("response", ['[{"role": "plumber", "content": "pipes"}]', '[{"value": 3}]', "[]", "[1]"])
def test_a_response_that_is_other_json_stays_text(one, response):
    assert one({"prompt": "list them", "response": response}).messages[1] == ("assistant", response)


def test_a_broken_list_of_turns_is_not_trained_on_as_text(one):
    assert one({"prompt": json.dumps([ASK])[:-5], "response": "yes"}).reason == "malformed"


def test_lists_of_turns_bring_their_tools_and_plain_texts_do_not(one):
    tools = {"tools": [{"name": "find"}]}
    assert one({"prompt": [ASK], "completion": [SAY]} | tools).tools[0]["function"] == {"name": "find"}
    assert one({"prompt": "a", "completion": "b"} | tools).tools is None


def test_a_prompt_and_its_completion_must_have_one_customer(one):
    assert "two customers" in one({"prompt": [ASK | {"name": "ann"}], "completion": [ASK | {"name": "bob"}]}).problem


def test_the_fields_of_a_prompt_keep_the_order_of_the_options(one):
    row = {"a": "first", "b": None, "c": "second", "response": "yes"}
    assert one(row, prompt_field=["c", "b", "a"]).messages[0] == ("user", "second\n\nfirst")


def test_a_filled_field_that_seems_part_of_the_chat_is_named_until_it_is_read(one, caplog):
    row = {"prompt": "a", "response": "b", "input": "c", "System Prompt": "d", "context": ""}
    one(row)
    assert "--prompt-field prompt --prompt-field input" in caplog.text
    assert "--system-field system_prompt" in caplog.text
    assert "context" not in caplog.text
    caplog.clear()
    one(row, prompt_field=["prompt", "input"], keep_field="system_prompt")
    assert not caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "be kind", "messages": [ASK, SAY]},
        {"system": [{"type": "text", "text": "be kind"}], "messages": [ASK, SAY]},
        {"system": "be kind", "messages": [{"role": "system", "content": "be kind"}, ASK, SAY]},
        {"system": "be kind\r\n", "prompt": ASK["content"], "response": "yes"},
    ],
)
def test_the_system_turn_comes_first_and_once(one, fields):
    assert one(fields, system_field="system").messages == (("system", "be kind"), *CHAT)


def test_a_blank_system_field_adds_no_turn_and_a_filled_one_makes_no_chat(one):
    assert one({"system": None, "messages": [ASK, SAY]}, system_field="system").messages == CHAT
    assert one({"system": "be kind", "messages": []}, system_field="system").reason == "empty"


def test_with_a_row_per_turn_the_system_field_may_stand_on_any_row(joined, save):
    path = save("a.csv", "chat,order,role,user,text,system\n1,1,user,1,a,\n1,2,bot,1,b,be kind\n")
    (chat,) = joined(path, conversation_field="chat", system_field="system")
    assert (chat.text, chat.rows, chat.fields) == ("system: be kind\n\nuser: a\n\nassistant: b", 2, None)


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "image", "value": "cat.png"}, {"type": "text", "value": "hi"}],
        [{"type": "input_text", "text": None, "content": "hi"}],
        [{"type": "text", "text": {"value": "hi", "annotations": []}}],
        {"content_type": "text", "parts": ["hi"]},
    ],
)
def test_the_text_of_a_part_is_found_under_any_key_of_content(one, content):
    assert one({"messages": [{"role": "user", "content": content}]}).messages == (("user", "hi"),)


def test_text_under_an_unknown_key_does_not_vanish(one):
    part = {"type": "text", "words": "hi"}
    assert "unknown key" in one({"messages": [{"role": "user", "content": [part]}, SAY]}).problem
    results = [{"role": "tool", "content": [item]} for item in (part, {"type": "text", "value": "hi"})]
    assert [turn.content for turn in one({"messages": results}).messages] == [json.dumps([part]), "hi"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "author", [lambda n: {"author_id": n}, lambda n: {"author": {"id": f"{n}.0"}}, lambda n: {"sender": n}]
)
def test_a_turn_by_the_rows_user_is_the_users(one, name, author):
    turns = [author(9) | {"body": "a"}, author(1) | {"body": "b"}]
    assert one({"messages": turns}, name).messages == (("assistant", "a"), ("user", "b"))


def test_authors_none_of_whom_is_the_rows_user_are_not_all_taken_for_agents(one):
    result = one({"messages": [{"author_id": n, "body": "a"} for n in (7, 8)]})
    assert (result.reason, "--records-field" in result.problem) == ("malformed", True)


def test_customer_turns_by_two_authors_are_not_one_customers(one):
    assert "two customers" in one({"messages": [ASK | {"author_id": n} for n in (7, 8)]}).problem


@pytest.mark.parametrize("speakers", [["Ann", "Bob"], ["Ann", "Support", None, "Bob"], ["1", "2", "3"]])
def test_several_unknown_speakers_without_a_customer_stop_the_job(one, speakers):
    with pytest.raises(DataError, match=r"line 1: .*--records-field log,.*--customer-role"):
        one({"log": [{"from": speaker, "text": "a"} for speaker in speakers]}, messages_field="log")


def test_unknown_speakers_are_read_beside_a_customer_once_named_or_without_users(one):
    def roles(*speakers, **options):
        turns = [{"from": speaker, "text": "a"} for speaker in speakers]
        return [turn.role for turn in one({"messages": turns}, **options).messages]

    assert roles("human", "planner", "critic") == ["user", "planner", "critic"]
    assert roles("Patient", "Doctor:", "gpt", customer_role="patient", agent_role="doctor") == [
        "user",
        *["assistant"] * 2,
    ]
    assert roles("Ann", "Bob", public=True) == ["ann", "bob"]
