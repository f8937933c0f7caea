"""A text that comes as a list of parts is joined, and a list of anything else is not taken for one."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.records.record import Dropped, Record

LINK = {"type": "text_link", "text": "the menu", "href": "https://example.com"}
TEXTS = [
    (["See ", LINK, ", ", {"type": "mention_name", "text": "Ann", "user_id": 7}, "!"], "See the menu, Ann!"),
    ([{"type": "plain", "text": "See "}, LINK], "See the menu"),
    ([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}], "One\nTwo"),
    ([{"type": "reasoning", "text": "One"}, {"type": "text", "text": "Two"}], "One\nTwo"),
]


@pytest.mark.parametrize(("parts", "text"), TEXTS)
def test_parts_give_one_text_in_every_layout(joined, save, parts, text):
    turn = {"role": "user", "text": parts}
    group = save("a.json", json.dumps({"id": 9, "messages": [{"from_id": "user1", "text": parts}]}))
    assert joined(group, records_field="messages", user_field="from_id") == [Record("user1", text)]
    (from_list,) = joined(save("b.jsonl", json.dumps({"user": 1, "messages": [turn]})))
    (from_row,) = joined(save("c.jsonl", json.dumps({"user": 1, "c": 1, "order": 1, **turn})), conversation_field="c")
    assert from_list.messages == from_row.messages == (("user", text),)


def test_parts_in_parquet_are_joined_whatever_members_other_rows_have(read, tmp_path):
    texts = [TEXTS[1][0], [], [{"type": "comment", "text": "theirs", "author": "bob"}]]
    pq.write_table(pa.table({"user": [1, 2, 3], "text": texts}), tmp_path / "a.parquet")
    first, second, third = read("table", tmp_path / "a.parquet")
    assert (first, second, third.reason) == (Record("1", "See the menu"), Dropped("empty"), "malformed")


@pytest.mark.parametrize(
    "value",
    [
        ["one", "two"],
        [{"role": "user", "content": "a turn"}],
        [{"type": "message", "from_id": "user2", "text": "someone else's"}],
        [{"type": "text", "text": "Looking."}, {"type": "tool_use", "name": "find", "input": {}}],
    ],
)
def test_any_other_list_is_malformed(read, save, value):
    (row,) = read("table", save("a.jsonl", json.dumps({"user": 1, "text": value})))
    assert row.reason == "malformed"
