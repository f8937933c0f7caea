import importlib.metadata
import re

import pytest

from usertune.cli import _parsers, main


def output_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def test_help_lists_each_command_once_and_starts_with_fit(capsys):
    listed = re.findall(r"^  ([a-z]+) {2,}\S", output_of(capsys, "--help"), re.MULTILINE)
    assert sorted(listed) == sorted(_parsers()[1]) and listed[0] == "fit"


def test_the_version_is_the_installed_one(capsys):
    assert output_of(capsys, "--version") == f"usertune {importlib.metadata.version('usertune')}\n"
