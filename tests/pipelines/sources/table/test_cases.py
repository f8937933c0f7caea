"""Small inputs with the shapes of real exports, each prepared by the command line that its user would type."""

import json
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pipelines.dataset import ToolCall, open_dataset
from pipelines.dataset.disclosures import disclosures_of
from pipelines.dataset.manifest import SPLITS
from pipelines.rebuild import rebuild
from usertune.cli import main

CASES = Path(__file__).parent / "cases"
TWITTER = "t.csv --user-field author --role-field inbound --customer-role True"


class Case:
    """Runs `usertune prepare table` in a case's folder."""

    def __init__(self, out, capsys, monkeypatch):
        self.out, self._capsys, self._monkeypatch = out, capsys, monkeypatch

    def _run(self, folder, arguments):
        self._monkeypatch.chdir(CASES / folder)
        code = main(["prepare", "table", *shlex.split(arguments), "--out", str(self.out), "--json", "--overwrite"])
        self.stdout, self.stderr = self._capsys.readouterr()
        return code

    def refusal(self, folder, arguments):
        assert self._run(folder, arguments) == 2
        return self.stderr

    def prepare(self, folder, arguments):
        """Returns the description, and leaves the examples in `self.examples`, sorted by their text."""
        assert self._run(folder, arguments) == 0, self.stderr
        result = json.loads(self.stdout)
        assert result["read"] == result["kept"] + sum(result["dropped"].values())
        self.dataset = open_dataset(self.out)
        splits = [self.dataset.split(name) for name in SPLITS]
        stored = [example for split in splits for example in split.read_flat(range(split.examples))]
        self.examples = sorted(stored, key=lambda example: example.text)
        return result

    @property
    def chats(self):
        return [[tuple(turn) for turn in example.messages] for example in self.examples]

    @property
    def disclosures(self):
        return " ".join(disclosures_of(self.dataset.manifest))

    def rebuilds(self):
        return rebuild(self.out)["identical"]


@pytest.fixture
def case(tmp_path, capsys, monkeypatch):
    return Case(tmp_path / "out", capsys, monkeypatch)


def test_a_group_chat_is_not_one_user(case):
    message = case.refusal("group-chat-is-one-user", "groups.jsonl --user-field id")
    assert "several unknown speakers" in message
    assert "--records-field messages" in message
    assert "'from_id'" in case.refusal(
        "group-chat-is-one-user", "groups.jsonl --user-field id --records-field messages"
    )
    result = case.prepare("group-chat-is-one-user", "groups.jsonl --user-field from_id --records-field messages")
    assert (result["examples"], result["users"]) == (5, 4)


def test_records_inside_an_object(case):
    arguments = "channel.json --user-field author.id --text-field content"
    assert "--records-field messages" in case.refusal("records-inside-an-object", arguments)
    result = case.prepare("records-inside-an-object", f"{arguments} --records-field messages")
    assert ([example.text for example in case.examples], result["users"]) == (["Size four.", "Which needles?"], 2)
    assert case.rebuilds()


def test_a_file_of_only_ownerless_rows(case):
    result = case.prepare("file-of-only-ownerless-rows", "ops")
    assert (result["examples"], result["dropped"]) == (2, {"no_owner": 1})
    assert "2024-03-05.json has no field 'user'" in case.stderr


def test_a_file_whose_name_gives_no_format(case):
    arguments = "RC_2024-03.zst --user-field author --text-field body"
    assert "--format" in case.refusal("zst-or-no-extension", arguments)
    result = case.prepare("zst-or-no-extension", f"{arguments} --format jsonl")
    assert (result["examples"], result["users"]) == (3, 3)
    assert case.rebuilds()


def test_a_prompt_in_two_fields(case):
    case.prepare(
        "prompt-in-two-fields", "tasks.json --prompt-field instruction --prompt-field input --response-field output"
    )
    assert case.chats == [
        [("user", "Name a red fruit."), ("assistant", "A cherry.")],
        [
            ("user", "Put this in the past tense.\n\nThe ferry leaves at dawn."),
            ("assistant", "The ferry left at dawn."),
        ],
    ]
    assert case.rebuilds()


@pytest.mark.parametrize(
    ("folder", "file", "place"),
    [("prompt-completion-turn-lists", "d.jsonl", "room"), ("prompt-completion-turn-lists-csv", "d.csv", "desk")],
)
def test_a_prompt_and_a_completion_that_are_lists_of_turns(case, folder, file, place):
    case.prepare(folder, file)
    assert case.chats == [
        [("system", "Answer briefly."), ("user", f"Where is {place} {n}?"), ("assistant", f"On floor {n}.")]
        for n in (1, 2)
    ]


def test_a_system_column(case):
    case.prepare("system-column-dropped", "d.jsonl")
    assert "--system-field system" in case.stderr
    case.prepare("system-column-dropped", "d.jsonl --system-field system")
    assert "--system-field" not in case.stderr
    assert case.chats == [
        [("system", "Reply in French."), ("user", f"Open at {n}?"), ("assistant", "Oui.")] for n in (8, 9)
    ]


def test_content_parts_with_their_text_under_another_key(case):
    case.prepare("content-parts-other-key", "d.jsonl")
    assert case.chats == [[("user", f"Is gate {n} open?"), ("assistant", "It is.")] for n in (1, 2)]


def test_tool_calls_and_definitions_are_stored(case):
    case.prepare("tool-calls", "chats.jsonl")
    assert [example.messages[1].tool_calls for example in case.examples] == [
        (ToolCall("find_parcel", {"order": n}, "a"),) for n in (1, 2)
    ]
    assert [example.tools[0]["function"]["name"] for example in case.examples] == ["find_parcel"] * 2


def test_a_call_is_the_assistants_and_its_result_the_tools(case):
    case.prepare("tool-roles-become-user", "chats.json")
    assert [[role for role, _ in chat] for chat in case.chats] == [["user", "assistant", "tool", "assistant"]] * 2
    assert case.examples[0].messages[1].tool_calls == (ToolCall("locker", {"n": 1}),)


def test_an_agents_role_that_has_no_usual_name(case):
    case.prepare("agent-role-unnamed", f"{TWITTER} --conversation-field thread")
    assert "--agent-role" in case.stderr
    case.prepare("agent-role-unnamed", f"{TWITTER} --conversation-field thread --agent-role False")
    assert "--agent-role" not in case.stderr
    assert case.chats == [
        [("user", "I left a hat on board."), ("assistant", "Try lost property.")],
        [("user", "My bus never came."), ("assistant", "Sorry. Which stop?")],
    ]


def test_reply_chains(case):
    options = "--order-field sent --agent-role False --id-field id --reply-field replies_to"
    result = case.prepare("reply-chains", f"{TWITTER} {options}")
    assert case.chats == [
        [("user", "Can I pause my plan?"), ("assistant", "For up to three months.")],
        [("user", "My router blinks red."), ("assistant", "Is the cable in port one?"), ("user", "It is now. Thanks.")],
    ]
    assert (result["users"], result["kept"]) == (2, 5)
    assert "can join or split another's conversations" in case.disclosures
    assert not [path.name for path in case.out.rglob("*") if "places" in path.name]
    assert case.rebuilds()


def test_a_thread_with_two_customers(case):
    assert "--drop-shared" in case.refusal("thread-with-two-customers", "t.csv --conversation-field c")
    result = case.prepare("thread-with-two-customers", "t.csv --conversation-field c --drop-shared")
    assert case.chats == [[("user", "Bill is wrong."), ("assistant", "I will check.")]]
    assert result["dropped"] == {"shared_conversation": 3}
    assert "one customer can cost another a thread" in case.disclosures
    assert case.rebuilds()


def test_turns_with_an_author_but_no_role(case):
    case.prepare("turns-with-author-but-no-role", "tickets.ndjson --user-field requester_id --messages-field comments")
    assert case.chats == [[("user", f"Parcel {n} is late."), ("assistant", "It comes today.")] for n in (31, 32)]


def test_a_spreadsheets_time(case):
    assert "--date-format" in case.refusal("spreadsheet-time", "t.csv --date-field sent")
    case.prepare("spreadsheet-time", "t.csv --date-field sent --date-format '%d-%m-%Y %H.%M'")
    dates = [datetime(2015, 2, 17, 8, 5, tzinfo=UTC), datetime(2015, 2, 24, 11, 35, tzinfo=UTC)]
    assert [example.date for example in case.examples] == dates
    assert case.rebuilds()
