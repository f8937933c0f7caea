"""Trains and scores a sweep's booked runs one after another.

Each attempt is marked in the state before it begins, so that a run which keeps killing the process can be given up.
"""

import logging
from collections.abc import Iterable, Sequence

from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.ledger.events import LedgerError
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.evaluation.loss import loss_of
from trainer.runs import checkpoints
from trainer.runs.metrics import read_metrics
from trainer.runs.statement import read_statement
from trainer.training.workflow import train
from usertune.sweeps.books import GIVEN_UP_ERROR, HELD_OUT_SPLITS, SweepBooks, is_waiting
from usertune.sweeps.budget import describe_cost
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.state import RunEntry

log = logging.getLogger("usertune")

# A run is given up when it has killed the process this many times in a row at the same place.
_MAX_CRASHES = 2


class SweepJob:
    """The work of one `usertune sweep` command."""

    def __init__(self, books: SweepBooks, experiment: bool, only_copy: bool) -> None:
        self._books = books
        self._experiment, self._only_copy = experiment, only_copy
        self._max_examples = books.grid.sweep_config.max_examples

    def run_stage(self, runs: Iterable[tuple[GridPoint, int]]) -> None:
        """Books all the runs, each a point and a repeat, and then trains and validates those without a score yet."""
        names = self._books.book(runs)
        waiting = {number: self._books.state.entries[name] for number, name in enumerate(names, start=1)}
        waiting = {number: entry for number, entry in waiting.items() if is_waiting(entry)}
        if waiting:
            log.info("%s", describe_cost(self._books.state, self._books.grid))
        for number, entry in waiting.items():
            log.info("Run %d of %d: %s", number, len(names), entry.name)
            if self._books.give_up_if_lost(entry):
                self._books.save()
            else:
                self._attempt_run(entry)

    def score_on_test_split(self, entries: Sequence[RunEntry]) -> None:
        """Scores a chosen point's runs on the test split. The first call also scores the starting model."""
        first_run = self._books.folder_of(entries[0])
        for split in HELD_OUT_SPLITS:
            if split not in self._books.state.base_losses:
                self._books.state.base_losses[split] = loss_of(first_run.root, split, self._max_examples, of_base=True)
        for entry in entries:
            if entry.test_loss is None:
                entry.test_loss = loss_of(self._books.folder_of(entry).root, "test", self._max_examples)
        self._books.save()

    def _attempt_run(self, entry: RunEntry) -> None:
        """Trains or resumes a booked run, and scores it. An error is stored in its entry, and is not raised."""
        config = self._books.grid.config_for(entry.setting, entry.repeat)
        try:
            self._store_attempt(entry, config)
            self._train_and_validate(entry, config)
        except Exception as error:  # Whatever stops one run, the others may still work.
            # A full disk or a ledger's cap would stop them all, and is no fault of this run's.
            if is_storage_failure(error) or isinstance(error, LedgerError):
                raise
            entry.error = _first_line_of(error)
            log.warning("Warning: %s failed, and the sweep goes on. %s", entry.name, entry.error)
        finally:
            # A run that was given up keeps its mark, so that the next command skips it too.
            if entry.error != GIVEN_UP_ERROR:
                entry.attempt = None
            self._books.reconcile_charge(entry)
            self._books.save()

    def _store_attempt(self, entry: RunEntry, config: Config) -> None:
        """Marks in the stored state where the run is about to start, or raises if it has crashed there too often."""
        run_id = self._books.read_run_id(entry)
        saved_step = checkpoints.latest(self._books.folder_of(entry).checkpoints, run_id).step if run_id else 0
        attempt = f"after step {saved_step} with {config.execution}"
        crashed_here_before = entry.attempt == attempt
        entry.deaths = entry.deaths + 1 if crashed_here_before else 0
        entry.attempt = attempt
        if entry.deaths >= _MAX_CRASHES:
            raise TrainingError(GIVEN_UP_ERROR)
        entry.error = None
        self._books.save()

    def _train_and_validate(self, entry: RunEntry, config: Config) -> None:
        run = self._books.folder_of(entry)
        train(
            config,
            run.root,
            only_copy=self._only_copy,
            experiment=self._experiment,
            booking=self._books.booking_for(entry),
        )
        if score := read_statement(run.release).score:
            entry.private_score = score.accuracy if score.loss_gain is None else score.loss_gain
        loss = loss_of(run.root, "validation", self._max_examples)
        metrics = read_metrics(run)
        tokens = sum(row["tokens"] for row in metrics)
        seconds = sum(row["seconds"] for row in metrics)
        entry.tokens = tokens
        entry.seconds = seconds
        entry.validation_loss = loss


def _first_line_of(error: Exception) -> str:
    """Returns the first line of an error's message, or the name of its type if it has no message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if first_line else type(error).__name__
