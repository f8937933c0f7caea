"""Progress messages stay readable beside a progress bar."""

import logging

from tqdm import tqdm

from usertune import api
from usertune.cli import main

log = logging.getLogger("usertune")


def lines_on_screen(monkeypatch, capsys, work):
    """Returns what a terminal shows of a command's stderr, once each carriage return has had its effect."""

    def command(*_):
        work()
        return {}

    monkeypatch.setattr(api, "spent", command)
    assert main(["spent", "run", "--json"]) == 0
    return [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")[:-1]]


def test_a_message_during_a_progress_bar_gets_its_own_line(monkeypatch, capsys):
    def work():
        for _ in tqdm(range(1), bar_format="Training {n}"):
            log.info("Compiling.")

    assert lines_on_screen(monkeypatch, capsys, work) == ["Compiling.", "Training 1"]


def test_a_progress_message_is_not_shown_twice_in_a_row_but_a_warning_is(monkeypatch, capsys):
    def work():
        for message in ("Compiling.", "Compiling.", "Loading.", "Compiling."):
            log.info(message)
        log.warning("Warning.")
        log.warning("Warning.")

    shown = lines_on_screen(monkeypatch, capsys, work)
    assert shown == ["Compiling.", "Loading.", "Compiling.", "Warning.", "Warning."]
