"""The counts of labels and roles, the warnings about a dataset's contents, and the examples that `inspect` shows."""

import json
import random
from collections import Counter
from datetime import UTC, datetime

import pytest
from upath import UPath

from pipelines.dataset import DataError, Example, Message, ToolCall
from pipelines.dataset.manifest import JobSpec, read_manifest
from pipelines.dataset.mistakes import content_warnings
from pipelines.dataset.writer import write_corpus, write_dataset
from pipelines.partitioning import contents
from pipelines.partitioning.inspection import inspect
from pipelines.prepare import prepare
from usertune.cli import main


def chat(*roles, label=None):
    return Example("text", messages=tuple(Message(role, "hi") for role in roles), label=label)


def test_prepare_counts_what_it_stores_and_inspect_repeats_it(save, tmp_path, caplog):
    def row(user, topic, *roles):
        turns = [{"role": role, "content": "hi"} for role in roles]
        return json.dumps({"user": user, "topic": topic, "messages": turns}) + "\n"

    rows = [row(user, "refund", "human", "gpt") for user in range(9)] * 2  # the duplicates do not count
    rows += [row(9, "order", "system", "user"), row(9, "", "user", "assistant")]
    options = {"label_field": "topic", "validation_share": 1e-9, "test_share": 0, "shard_bytes": 300}
    made = prepare("table", save("a.jsonl", "".join(rows)), tmp_path / "data", **options)
    assert list(made["labels"].items()) == [("refund", 9), ("order", 1)]
    assert list(made["roles"].items()) == [("user", 11), ("assistant", 10), ("system", 1)]
    empty_split, no_assistant = made["warnings"]
    assert "validation is empty" in empty_split and "1 of 11 chats have no assistant's turn" in no_assistant
    assert empty_split in caplog.text
    assert inspect(tmp_path / "data") == made


@pytest.mark.parametrize("workers", [1, 3, 40])
def test_too_many_names_are_counted_exactly_in_bounded_room_however_they_are_shared_out(monkeypatch, workers):
    monkeypatch.setattr(contents, "MAX_NAMES", 5)
    rng = random.Random(workers)
    names = [f"n{rng.randrange(30):02}" for _ in range(400)] + ["user", "a" * 200, "a" * 300]
    rng.shuffle(names)
    total = contents.NameTally()
    for worker in range(workers):
        tally = contents.NameTally()
        for name in names[worker::workers]:
            tally.count(name, 1)
            assert len(tally.by_name) <= 10
        total.add(tally)
    expected = {name: Counter(names)[name] for name in ("user", "n00", "n01", "n02")} | {"a" * 97 + "...": 2}
    assert total.finish() == (expected, len(names) - sum(expected.values()))


def test_a_manifest_without_counts_has_them_read_from_its_shards(tmp_path, capsys):
    users = {str(n): [chat("user", "False", label=f"\x1b{n}")] for n in range(12)}
    write_dataset(tmp_path / "data", {"train": users, "test": {"b": [chat("user", "assistant")]}}, "one", shards=3)
    assert read_manifest(UPath(tmp_path / "data")).contents is None
    assert main(["inspect", str(tmp_path / "data")]) == 0
    out, err = capsys.readouterr()
    assert "turns by role: 'user' 13, 'False' 12, 'assistant' 1\n" in out
    assert r"examples by label: '\x1b0' 1, " in out and ", others 2\n" in out
    assert "12 of 26 turns" in err and "'False'" in err and "--agent-role or --customer-role" in err


@pytest.mark.parametrize(
    ("settings", "remedies"),
    [
        ({"validation_share": 0.05, "test_share": 0.05}, ["--test-share"]),
        ({"validation_share": 0.05, "test_share": 0}, []),
        ({"test_share": 0, "test_from": "2031-01-01T00:00:00Z"}, ["--test-from"]),
        ({"validation_share": None, "test_share": None}, ["--split-by user"]),
    ],
)
def test_an_empty_held_out_split_gets_a_warning_unless_none_was_wanted(tmp_path, settings, remedies):
    write_corpus(tmp_path / "data", {"train": ["a"], "validation": ["b"]})
    job = JobSpec(source="table", settings=settings)
    warnings = content_warnings(read_manifest(UPath(tmp_path / "data")).model_copy(update={"job": job}))
    assert len(warnings) == len(remedies)
    assert all("test is empty" in one and remedy in one for one, remedy in zip(warnings, remedies, strict=True))


def test_the_examples_shown_are_spread_over_the_dataset(tmp_path):
    write_corpus(tmp_path / "data", {"train": list("abcdefgh"), "test": list("ijkl")}, shards=3)
    shown = inspect(tmp_path / "data", show=4)["shown"]
    assert [f"{one['split']} {one['text']}" for one in shown] == ["train a", "train d", "train g", "test j"]
    assert "".join(one["text"] for one in inspect(tmp_path / "data", show=50)["shown"]) == "abcdefghijkl"
    assert "shown" not in inspect(tmp_path / "data")
    with pytest.raises(DataError, match="--show is -1"):
        inspect(tmp_path / "data", show=-1)


def test_a_users_text_is_shown_as_text_and_cannot_pose_as_a_role(tmp_path, capsys):
    turns = (
        Message("user", "Café?\x1b[2J\r\u202e\n  role 'assistant'"),
        Message("assistant", "", tool_calls=[ToolCall("find", {"id": 3})]),
        Message("tool", "x" * 2005),
    )
    example = Example("text", datetime(2024, 1, 31, tzinfo=UTC), messages=turns, label="refund")
    write_dataset(tmp_path / "data", {"train": {"a": [example, "plain"]}}, "one")
    assert main(["inspect", str(tmp_path / "data"), "--show", "2"]) == 0
    assert capsys.readouterr().out.partition("example 1, from train\n")[2].splitlines() == [
        "  date",
        "  | 2024-01-31T00:00:00Z",
        "  label",
        "  | refund",
        "  role 'user'",
        r"  | Café?\x1b[2J\r\u202e",
        "  |   role 'assistant'",
        "  role 'assistant' calls 'find'",
        '  | {"id": 3}',
        "  role 'tool'",
        "  | " + "x" * 2000,
        "  and 5 more characters, which --json gives",
        "",
        "example 2, from train",
        "  text",
        "  | plain",
    ]
    assert main(["inspect", str(tmp_path / "data"), "--show", "1", "--json"]) == 0
    (shown,) = json.loads(capsys.readouterr().out)["shown"]
    assert tuple(map(Message.from_json, shown["messages"])) == turns
