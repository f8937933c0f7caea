"""Tells how far a local job has got. Its workers count in files, since they share nothing else with the launcher.

The estimate of the time left needs one finished piece of work. So a step that is a single piece, such as unpacking one
archive, stays at 0% until it ends.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SECONDS_BETWEEN_REPORTS = 30.0
_CHECKS_PER_REPORT = 30  # how often the launcher looks for steps that have begun
_log = logging.getLogger("usertune.prepare")


class StepCounter(NamedTuple):
    """Counts one step's pieces of work. Each count is the size of a file, to which a worker appends a byte."""

    folder: Path
    # What the step does, for the user, as in "Reading the input".
    title: str

    def add_waiting(self, pieces: int = 1) -> None:
        """Counts pieces that are to be done. All of them must be counted before the first is begun."""
        self._add("waiting", pieces)

    def add_done(self, pieces: int = 1) -> None:
        """Counts pieces that have been done. Even with none, it marks the step as begun."""
        self._add("done", pieces)

    def counts(self) -> tuple[int, int]:
        """Returns the pieces that are done and all the pieces, or (0, 0) if the step has not begun."""
        done, waiting = (self.folder / name for name in ("done", "waiting"))
        return (done.stat().st_size, waiting.stat().st_size) if done.exists() else (0, 0)

    def _add(self, name: str, pieces: int) -> None:
        with open(self.folder / name, "ab") as file:
            file.write(b"." * pieces)


@contextlib.contextmanager
def doing_piece(step: StepCounter | None) -> Iterator[None]:
    """Marks the step as begun, and counts one piece as done when the block ends. With None, it does nothing."""
    if step:
        step.add_done(0)
    yield
    if step:
        step.add_done()


class Reporter:
    """Logs how far each step that is under way has got. Its time left follows from its pace since it was first seen."""

    def __init__(self, steps: list[StepCounter]) -> None:
        self._steps = steps
        self._first_seen: dict[StepCounter, tuple[float, int]] = {}

    def note_beginnings(self, now: float) -> None:
        """Starts timing the steps that have begun, so that even their first report can give the time left."""
        for step in self._steps:
            done, total = step.counts()
            if total:
                self._first_seen.setdefault(step, (now, done))

    def report(self, now: float) -> None:
        """Logs a line for each step that is under way. `now` is in seconds."""
        for number, step in enumerate(self._steps, 1):
            done, total = step.counts()
            if done >= total:
                continue
            since, done_before = self._first_seen.setdefault(step, (now, done))
            time_left = ""
            if done > done_before:
                minutes = (total - done) * (now - since) / (done - done_before) / 60
                time_left = f", about {max(1, round(minutes)):,} min left in this step"
            _log.info(
                "%s (step %d of %d): %d%%%s", step.title, number, len(self._steps), 100 * done // total, time_left
            )


@contextlib.contextmanager
def reporting(steps: list[StepCounter]) -> Iterator[None]:
    """Logs the steps' progress at intervals while the block runs. The block may add to the list."""
    reporter, has_ended = Reporter(steps), threading.Event()

    def report_until_ended() -> None:
        with contextlib.suppress(OSError):  # The job itself reports a folder that has gone.
            for check in itertools.count(1):
                if has_ended.wait(_SECONDS_BETWEEN_REPORTS / _CHECKS_PER_REPORT):
                    return
                reporter.note_beginnings(time.monotonic())
                if check % _CHECKS_PER_REPORT == 0:
                    reporter.report(time.monotonic())

    thread = threading.Thread(target=report_until_ended, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
