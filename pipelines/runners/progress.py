"""Tells how far a local job has got. Its workers count in files, since they share nothing else with the launcher."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SECONDS_BETWEEN_REPORTS = 30.0
_log = logging.getLogger("usertune.prepare")


class StepCounter(NamedTuple):
    """Counts one step's pieces of work. Each count is the size of a file, to which a worker appends a byte."""

    folder: Path
    # What the step does, for the user, as in "Reading the input".
    title: str

    def add_waiting(self) -> None:
        """Counts a piece that is to be done."""
        self._add("waiting")

    def add_done(self) -> None:
        """Counts a piece that has been done."""
        self._add("done")

    def counts(self) -> tuple[int, int]:
        """Returns the pieces that are done, and all those that have been counted."""
        done, waiting = (self.folder / name for name in ("done", "waiting"))
        return (done.stat().st_size, waiting.stat().st_size) if done.exists() else (0, 0)

    def _add(self, name: str) -> None:
        with open(self.folder / name, "ab") as file:
            file.write(b".")


class Reporter:
    """Logs how far each step that is under way has got. Its time left follows from its pace since it was first seen."""

    def __init__(self, steps: list[StepCounter]) -> None:
        self._steps = steps
        self._first_seen: dict[StepCounter, tuple[float, int]] = {}

    def report(self, now: float) -> None:
        """Logs a line for each such step. `now` is in seconds."""
        for number, step in enumerate(self._steps, 1):
            done, total = step.counts()
            if not 0 < done < total:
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
            while not has_ended.wait(_SECONDS_BETWEEN_REPORTS):
                reporter.report(time.monotonic())

    thread = threading.Thread(target=report_until_ended, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
