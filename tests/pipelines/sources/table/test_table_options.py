"""How the options of `table` are checked and stored, and --date-format."""

from datetime import UTC, datetime

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.sources import open_source
from usertune.cli import main
from usertune.commands.preparing.data import JOB_OPTIONS
from usertune.commands.preparing.source_options import SOURCE_OPTIONS

ALL_OPTIONS = [*JOB_OPTIONS, *(option for options in SOURCE_OPTIONS.values() for option in options)]
SINGLE_FLAGS = [flag for flag, details in ALL_OPTIONS if details.get("action") not in ("append", "store_true")]


def test_no_option_that_is_given_twice_loses_its_first_value(capsys):
    commands = [["prepare", "table", "a.csv", flag, "1", flag, "2", "--out", "o"] for flag in [*SINGLE_FLAGS, "--out"]]
    for command in [*commands, ["fit", "a.csv", "--text-field", "1", "--text-field", "2"]]:
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert "takes one value, and is given both" in capsys.readouterr().err, command


def test_a_job_without_the_later_options_stores_none_of_them(save, tmp_path):
    path = save("a.csv", "user,prompt,response\n1,a,b\n")
    assert open_source("table", [path], UPath(tmp_path / "out"), {"prompt_field": ["prompt"]}).options == {
        "user_field": "user",
        "prompt_field": "prompt",
        "response_field": "response",
        "keep_field": [],
        "customer_role": [],
        "date_order": None,
        "piece_chars": None,
        "public": False,
        "unit": "value of the field 'user'",
        "encoding": "utf-8",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "yaml"}, "no --format 'yaml'"),
        ({"records_field": " "}, "--records-field is empty"),
        ({"text_field": ["a", "b"]}, "name of one field"),
        ({"prompt_field": ["a", "b", "B"]}, "same field"),
        ({"system_field": "s"}, "goes with a chat"),
        ({"agent_role": "bot"}, "--agent-role needs"),
        ({"messages_field": "m", "agent_role": "A", "customer_role": "a"}, "both name 'A'"),
        ({"id_field": "id"}, "goes with --reply-field"),
        ({"reply_field": "id"}, "same field"),
        ({"reply_field": "to", "conversation_field": "c"}, "Leave one out"),
        ({"reply_field": "to", "messages_field": "m"}, "different layouts"),
        ({"drop_shared": True}, "--drop-shared needs"),
        ({"drop_shared": True, "conversation_field": "c", "public": True}, "--drop-shared needs users"),
        ({"date_format": "%F"}, "does not give a year"),
        ({"date_format": "%Y%m%d"}, "needs --date-field"),
        ({"date_format": "%d.%m"}, "does not give a year"),
        ({"date_format": "%d %d %m %Y"}, "does not give a year"),
        ({"date_format": "DD-MM-YYYY"}, "does not give a year"),
        ({"date_format": "%Y%m%d %Z"}, "each machine"),
        ({"date_format": "%Y%m%d %I"}, "without %p"),
        ({"date_format": "%Y%m%d", "date_order": "day-first"}, "Leave out --date-order"),
    ],
)
def test_options_that_cannot_work_are_refused(read, save, options, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.csv", "user,text\n1,a\n"), **options)


def test_a_date_format_is_the_only_form_that_is_read(read, save):
    path = save("a.csv", "user,text,at\n1,a,01-02-15 23.30 -0100\n1,b,NULL\n1,c,2015-02-01\n")
    dated, undated, other = read("table", path, date_field="at", date_format="%d-%m-%y %H.%M %z")
    assert (dated.date, undated.date) == (datetime(2015, 2, 2, 0, 30, tzinfo=UTC), None)
    assert other.problem == "'at' is not a date in the form of --date-format"


@pytest.mark.parametrize(
    "fields", [{"order_field": "at"}, {"date_field": "at"}, {"date_field": "at", "order_field": "n"}]
)
def test_turns_are_ordered_by_their_formatted_times_or_by_numbers_beside_them(joined, save, fields):
    path = save("a.csv", "chat,n,at,role,user,text\n1,2,01022024,user,1,b\n1,1,31012024,user,1,a\n")
    (chat,) = joined(path, conversation_field="chat", date_format="%d%m%Y", **fields)
    assert chat.text == "user: a\n\nuser: b"
