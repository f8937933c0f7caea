"""Books, trains and scores a sweep's runs one after another, and stores the state as it goes.

The order of the writes matters. A run's charge is stored before the run begins, and so is a mark of each attempt.
Whenever the process is killed, the stored state therefore covers every run that was booked.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from accounting import AccountingError
from pipelines.dataset import open_dataset
from pipelines.dataset.bucket import is_storage_failure
from trainer.config import Config, ReleaseConfig, TrainingConfig, TuningConfig
from trainer.errors import TrainingError
from trainer.evaluation.loss import loss_of
from trainer.files import write_atomically
from trainer.privacy.charges import Charge
from trainer.runs import checkpoints
from trainer.runs.claim import ConfirmClaim
from trainer.runs.metrics import read_metrics
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import make_spec
from trainer.runs.starting_point import open_starting_point
from trainer.training.workflow import train
from usertune.sweeps import table
from usertune.sweeps.grid import SweepGrid
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.state import RunEntry, SweepFolder, SweepState

log = logging.getLogger("usertune")

_HELD_OUT_SPLITS = ("validation", "test")
# A run is given up when it has killed the process this many times in a row at the same place.
_MAX_CRASHES = 2
# The error of such a run. It is stored, and later recognised by its text.
_GIVEN_UP_ERROR = (
    "It took the process down twice at one place, perhaps for lack of memory. Change `execution` to try again."
)
_DEFAULTS_BY_SECTION = {
    "tuning": TuningConfig().model_dump(),
    "release": ReleaseConfig().model_dump(),
    "training": TrainingConfig(steps=1).model_dump(exclude={"steps", "learning_rate"}),
}


class SweepJob:
    """The work of one `usertune sweep` command. It writes nothing before `open_state` has been called."""

    def __init__(self, grid: SweepGrid, folder: SweepFolder) -> None:
        self._grid = grid
        self._folder = folder
        self._max_examples = grid.sweep_config.max_examples
        config = grid.core_config
        self._dataset = open_dataset(config.data)
        for split in _HELD_OUT_SPLITS:
            if not self._dataset.split(split).examples:
                raise TrainingError(f"{config.data} has no {split} examples. Prepare it with a --{split}-share.")
        self._start = open_starting_point(config)
        hashes = {"data": self._dataset.fingerprint, "model": self._start.digest}
        # Going through JSON turns tuples into lists, so that these compare equal to the stored ones.
        constants = json.loads(json.dumps(grid.fixed_settings() | {"hashes": hashes}))
        self._state = SweepState(constants=constants)

    def check_any_run_can_start(self) -> None:
        """Refuses a grid in which no point can run."""
        errors = []
        for point in self._grid.points:
            error = self._make_entry(point, repeat=1).error
            if not error:
                return
            errors.append(error)
        raise TrainingError(f"No run of this grid can start. The first: {errors[0]}")

    def open_state(self, confirm_claim: ConfirmClaim) -> SweepState:
        """Returns the state that this job will keep up to date: the stored one if there is one, or else a new one.

        The caller must hold the claim on the folder from here on. A stored sweep with other fixed settings is refused.
        """
        self._confirm_claim = confirm_claim
        stored = self._folder.read()
        if stored:
            self._check_constants_match(stored.constants)
            self._state = stored
        return self._state

    def run_stage(self, runs: Iterable[tuple[GridPoint, int]]) -> None:
        """Books all the runs, each a point and a repeat, and then trains and validates those without a score yet."""
        names = self._book(runs)
        for number, name in enumerate(names, start=1):
            entry = self._state.entries[name]
            if entry.charge and entry.validation_loss is None:
                log.info("Run %d of %d: %s", number, len(names), name)
                self._attempt_run(entry)

    def score_on_test_split(self, entries: Sequence[RunEntry]) -> None:
        """Scores a chosen point's runs on the test split. The first call also scores the starting model."""
        first_run = self._folder_of(entries[0])
        for split in _HELD_OUT_SPLITS:
            if split not in self._state.base_losses:
                self._state.base_losses[split] = loss_of(first_run.root, split, self._max_examples, of_base=True)
        for entry in entries:
            if entry.test_loss is None:
                entry.test_loss = loss_of(self._folder_of(entry).root, "test", self._max_examples)
        self._save()

    def _check_constants_match(self, stored_constants: dict[str, Any]) -> None:
        for section, values in self._state.constants.items():
            # A sweep that an earlier version began lacks the keys that were added since, and had their defaults.
            stored_values = _DEFAULTS_BY_SECTION.get(section, {}) | stored_constants.get(section, {})
            current_values = _DEFAULTS_BY_SECTION.get(section, {}) | values
            for key in current_values | stored_values:
                if current_values.get(key) != stored_values.get(key):
                    what = f"The {key}" if section == "hashes" else f"`{section}.{key}`"
                    raise TrainingError(
                        f"{what} has changed since {self._folder.root} began. A sweep may change only its grid and "
                        "`execution`: undo that, or choose a new --out."
                    )

    def _book(self, runs: Iterable[tuple[GridPoint, int]]) -> list[str]:
        """Stores the charges of those runs that need booking as one stage, and returns the names of all the runs.

        Their costs may compose only because all of them are fixed here, before the first one begins.
        """
        names = []
        stage: list[Charge] = []
        for point, repeat in runs:
            name = point.run_name(repeat)
            names.append(name)
            earlier = self._state.entries.get(name)
            if earlier and earlier.charge and not self._is_lost(earlier):
                continue
            entry = self._make_entry(point, repeat)
            if earlier:  # Booking a run again does not reset its count of crashes.
                entry.attempt = earlier.attempt
                entry.deaths = earlier.deaths
            self._state.entries[name] = entry
            if entry.charge:
                stage.append(entry.charge)
        if stage:
            self._state.stages.append(stage)
        self._save()
        return names

    def _is_lost(self, entry: RunEntry) -> bool:
        """Returns whether a booked run has, or may have, begun, and its folder no longer holds it.

        Training it again would draw new noise, so it must be paid for again.
        """
        id_in_folder = self._read_run_id(entry)
        if entry.run_id:
            return entry.run_id != id_in_folder
        # The process was killed before it could store the id. The run may have had a folder that was since deleted.
        # One that has been given up is not trained again as things stand, and so is not booked again.
        was_killed = bool(entry.attempt) and entry.error != _GIVEN_UP_ERROR
        return was_killed and not id_in_folder

    def _make_entry(self, point: GridPoint, repeat: int) -> RunEntry:
        """Returns a new entry with the run's charge, or with the reason why the run cannot start.

        It also adds to the state the charges that the run inherits, and what its guarantee does not cover.
        """
        config = self._grid.config_for(point, repeat)
        try:
            spec = make_spec(config, self._dataset, self._start)
        except (TrainingError, AccountingError) as error:
            return RunEntry(setting=point, repeat=repeat, error=str(error))
        inherited_charges = spec.charges[:-1]
        self._state.inherited = list(dict.fromkeys([*self._state.inherited, *inherited_charges]))
        self._state.not_covered = list(dict.fromkeys([*self._state.not_covered, *spec.not_covered]))
        return RunEntry(setting=point, repeat=repeat, charge=spec.charge)

    def _attempt_run(self, entry: RunEntry) -> None:
        """Trains or resumes a booked run, and scores it. An error is stored in its entry, and is not raised."""
        config = self._grid.config_for(entry.setting, entry.repeat)
        try:
            self._store_attempt(entry, config)
            self._train_and_validate(entry, config)
        except Exception as error:  # Whatever stops one run, the others may still work.
            if is_storage_failure(error):  # A full disk would stop them all, and is no fault of this run's.
                raise
            entry.error = _first_line_of(error)
            log.warning("Warning: %s failed, and the sweep goes on. %s", entry.name, entry.error)
        finally:
            # A run that was given up keeps its mark, so that the next command skips it too.
            if entry.error != _GIVEN_UP_ERROR:
                entry.attempt = None
            self._reconcile_charge(entry)
            self._save()

    def _store_attempt(self, entry: RunEntry, config: Config) -> None:
        """Marks in the stored state where the run is about to start, or raises if it has crashed there too often."""
        run_id = self._read_run_id(entry)
        saved_step = checkpoints.latest(self._folder_of(entry).checkpoints, run_id).step if run_id else 0
        attempt = f"after step {saved_step} with {config.execution}"
        crashed_here_before = entry.attempt == attempt
        entry.deaths = entry.deaths + 1 if crashed_here_before else 0
        entry.attempt = attempt
        if entry.deaths >= _MAX_CRASHES:
            raise TrainingError(_GIVEN_UP_ERROR)
        entry.error = None
        self._save()

    def _train_and_validate(self, entry: RunEntry, config: Config) -> None:
        run = self._folder_of(entry)
        train(config, run.root)
        loss = loss_of(run.root, "validation", self._max_examples)
        metrics = read_metrics(run)
        tokens = sum(row["tokens"] for row in metrics)
        seconds = sum(row["seconds"] for row in metrics)
        entry.tokens = tokens
        entry.seconds = seconds
        entry.validation_loss = loss

    def _reconcile_charge(self, entry: RunEntry) -> None:
        """Notes the id of the run in the entry's folder, and charges for it on top if it is not the booked one.

        It may differ after an upgrade of usertune, or if the folder was deleted during the sweep.
        """
        if not entry.charge:
            return
        actual = self._read_charge(entry)
        if not actual:
            return
        is_another_run = entry.run_id not in (None, actual.id)
        # A run gets its own id when it begins, so the booked charge never has the same one.
        differs_from_booking = actual.model_copy(update={"id": entry.charge.id}) != entry.charge
        if is_another_run or differs_from_booking:
            entry.charge = actual
            self._state.stages.append([actual])
        entry.run_id = actual.id

    def _folder_of(self, entry: RunEntry) -> RunFolder:
        return self._folder.run(entry.name)

    def _read_run_id(self, entry: RunEntry) -> str | None:
        charge = self._read_charge(entry)
        return charge.id if charge else None

    def _read_charge(self, entry: RunEntry) -> Charge | None:
        """Returns the charge of the run in the entry's folder, or None if there is no run or it cannot be read."""
        try:
            spec = self._folder_of(entry).read_spec()
        except TrainingError:  # Training the run will say what is damaged.
            return None
        return spec.charge if spec else None

    def _save(self) -> None:
        """Writes the state and the table of results, after confirming that this job still holds the claim."""
        self._confirm_claim()
        self._folder.write(self._state)
        write_atomically(self._folder.table_file, table.as_csv(self._state))


def _first_line_of(error: Exception) -> str:
    """Returns the first line of an error's message, or the name of its type if it has no message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if first_line else type(error).__name__
