"""The command line's options, against the sources that take them."""

import importlib
import inspect

import pytest

from pipelines.sources import SOURCES
from usertune.cli import main
from usertune.commands.preparing.source_options import SOURCE_OPTIONS


def flags_of(source):
    return {flag for sources, options in SOURCE_OPTIONS.items() if source in sources for flag, _ in options}


@pytest.mark.parametrize("source", SOURCES)
def test_the_help_lists_for_a_source_exactly_the_options_that_it_takes(source):
    opener = getattr(importlib.import_module(SOURCES[source]), f"open_{source}")
    taken = inspect.signature(opener).parameters.keys() - {"inputs", "out"}
    assert flags_of(source) == {f"--{name.replace('_', '-')}" for name in taken}


@pytest.mark.parametrize(
    ("source", "flag"),
    [(source, flag) for source in SOURCES for flag in ("--encoding", "--date-order") if flag in flags_of(source)],
)
def test_a_mistyped_encoding_or_date_order_is_one_message(source, flag, save, tmp_path, capsys):
    name = {"news": "a.jsonl", "tfds": "a.tfrecord", "grouper": "a.tfrecord"}.get(source, "a.csv")
    file = save(name, "OwnerUserId,Body\n1,hi\n")
    needed = ["--task", "e2e"] if source == "task" else []
    assert main(["prepare", source, str(file), *needed, "--out", str(tmp_path / "out"), flag, "klingon"]) == 2
    assert f"There is no {flag} 'klingon'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
