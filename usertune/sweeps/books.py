"""Books a sweep's runs: stores their charges in its state, and records them in the ledger.

The order of the writes matters. A run's charge is stored, and then recorded, before the run begins. Whenever the
process is killed, the state and the ledger therefore cover every run that has drawn any noise.
"""

import json
from collections.abc import Iterable
from typing import Any

from accounting import AccountingError
from pipelines.dataset import open_dataset
from pipelines.dataset.ledger.events import LedgerError
from trainer.config import ReleaseConfig, TrainingConfig, TuningConfig
from trainer.errors import TrainingError
from trainer.files import write_atomically
from trainer.ledger.account import Account
from trainer.privacy.charges import Charge
from trainer.privacy.key_file import folder_identity, mark_home
from trainer.run_paths import RunPaths
from trainer.runs.booking import Booking
from trainer.runs.claim import ConfirmClaim
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import make_spec
from trainer.runs.starting_point import open_starting_point
from usertune.sweeps import table
from usertune.sweeps.budget import check_scores_can_tell, fitted_to_total
from usertune.sweeps.grid import SweepGrid
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.stages import charges_of_stage, runs_in
from usertune.sweeps.state import FORMAT_VERSION, RunEntry, SweepFolder, SweepState

HELD_OUT_SPLITS = ("validation", "test")
# The error of a run that has killed the process too often. It is stored, and later recognised by its text.
GIVEN_UP_ERROR = (
    "It took the process down twice at one place, perhaps for lack of memory. Change `execution` to try again."
)
_LOST_ERROR = "Its folder is gone, and training it again would cost more than the sweep has stated."
_MAY_CHANGE = "A sweep may change only its grid and `execution`"
_MAY_CHANGE_IF_CLOSED = "A sweep with a total or a private choice may change only `execution`"
_DEFAULTS_BY_SECTION = {
    "tuning": TuningConfig().model_dump(),
    "release": ReleaseConfig().model_dump(),
    "training": TrainingConfig(steps=1).model_dump(exclude={"steps", "learning_rate"}),
}


class SweepBooks:
    """The state of a sweep, as one command keeps it. It writes nothing before `open_state` has been called."""

    def __init__(self, grid: SweepGrid, folder: SweepFolder, experiment: bool) -> None:
        self._folder = folder
        config = grid.core_config
        self._dataset = open_dataset(config.data)
        for split in HELD_OUT_SPLITS:
            if not self._dataset.split(split).examples:
                raise TrainingError(f"{config.data} has no {split} examples. Prepare it with a --{split}-share.")
        self._start = open_starting_point(config)
        self.account = Account(self._dataset, experiment)
        hashes = {"data": self._dataset.fingerprint, "model": self._start.digest}
        # Going through JSON turns tuples into lists, so that these compare equal to the stored ones.
        constants = json.loads(json.dumps(grid.fixed_settings() | {"hashes": hashes}))
        self.state = SweepState(
            constants=constants, format_version=FORMAT_VERSION if grid.sweep_config.is_closed else 1
        )
        self.grid = self._with_run_epsilon(grid)

    def check_any_run_can_start(self) -> None:
        """Refuses a grid in which no point can run, or in which a private score would tell nothing."""
        if self.state.chooses_privately:
            charges = (charge for point in self.grid.points for charge in self._make_entry(point, repeat=1)[1])
            check_scores_can_tell(charges, self.grid.core_config.task, self._dataset)
        errors = []
        for point in self.grid.points:
            entry, _ = self._make_entry(point, repeat=1)
            if not entry.error:
                return
            errors.append(entry.error)
        raise TrainingError(f"No run of this grid can start. The first: {errors[0]}")

    def open_state(self, confirm_claim: ConfirmClaim, only_copy: bool) -> SweepState:
        """Returns the state that this job will keep up to date: the stored one if there is one, or else a new one.

        The caller must hold the claim on the folder from here on. A stored sweep with other fixed settings is refused.
        """
        self._confirm_claim = confirm_claim
        stored = self._folder.read()
        if stored:
            self._check_constants_match(stored.constants)
            self.state = stored
        if self.state.chooses_privately:
            self._check_original(only_copy or not stored)
        return self.state

    def book(self, runs: Iterable[tuple[GridPoint, int]]) -> list[str]:
        """Stores the charges of those runs that need booking as one stage, and returns the names of all the runs.

        Their costs may compose only because all of them are fixed here, before the first one begins.
        """
        self._record_begun_stages()
        before = self.state.model_copy(deep=True)
        names = []
        stage: list[Charge] = []
        for point, repeat in runs:
            name = point.run_name(repeat)
            names.append(name)
            earlier = self.state.entries.get(name)
            if earlier and earlier.charge and not self._is_lost(earlier):
                if earlier.error == _LOST_ERROR:  # Its folder has been put back.
                    earlier.error = None
                continue
            if self.state.is_closed and before.entries:
                _give_up_closed_run(earlier)
                continue
            entry, charges = self._make_entry(point, repeat)
            if earlier:  # Booking a run again does not reset its count of crashes.
                entry.attempt = earlier.attempt
                entry.deaths = earlier.deaths
            self.state.entries[name] = entry
            stage += charges
        if stage:
            self.state.stages.append(stage)
            self._check_can_be_paid(stage)
        self.save()
        try:
            self._record_stages_of(self.state.entries[name] for name in names)
        except LedgerError:  # Another job has spent what was left, and no run of this stage has begun.
            if before.entries:
                self._folder.write(before)
            else:
                self._folder.clear()
            raise
        return names

    def booking_for(self, entry: RunEntry) -> Booking:
        """Returns what the entry's stage has paid for its run, which may be nothing."""

        def note_run() -> None:
            if self.give_up_if_lost(entry):
                raise TrainingError(_LOST_ERROR)
            self.reconcile_charge(entry)
            self.save()

        stage = next(stage for stage in self.state.stages if entry.charge in stage)
        return (self.state.booking_of(stage) or Booking(charges=()))._replace(note_run=note_run)

    def give_up_if_lost(self, entry: RunEntry) -> bool:
        """Returns whether this is a closed sweep's run whose folder no longer holds it, and if so drops its results."""
        is_lost = self.state.is_closed and self._is_lost(entry)
        if is_lost:
            _give_up_closed_run(entry)
        return is_lost

    def reconcile_charge(self, entry: RunEntry) -> None:
        """Notes the id of the run in the entry's folder, and charges for it on top if it is not the booked one.

        It may differ after an upgrade of usertune, or if the folder was deleted during the sweep.
        """
        if not entry.charge or self.give_up_if_lost(entry):
            return
        actual = self._read_charge(entry)
        if not actual:
            return
        is_another_run = entry.run_id not in (None, actual.id)
        # A run gets its own id when it begins, so the booked charge never has the same one.
        differs_from_booking = actual.model_copy(update={"id": entry.charge.id, "part_of": None}) != entry.charge
        if is_another_run or differs_from_booking:
            entry.charge = actual
            self.state.stages.append([actual])
        entry.run_id = actual.id

    def folder_of(self, entry: RunEntry) -> RunFolder:
        """Returns the folder of an entry's run."""
        return self._folder.run(entry.name)

    def read_run_id(self, entry: RunEntry) -> str | None:
        """Returns the id of the run in the entry's folder, or None if there is no run or it cannot be read."""
        charge = self._read_charge(entry)
        return charge.id if charge else None

    def save(self) -> None:
        """Writes the state and the table of results, after confirming that this job still holds the claim."""
        self._confirm_claim()
        self._folder.write(self.state)
        write_atomically(self._folder.table_file, table.as_csv(self.state))

    def _check_original(self, is_vouched_for: bool) -> None:
        """Refuses a copy of an unfinished sweep. The releases of two copies would state one cost for twice the runs."""
        paths = RunPaths(self._folder.root)
        if is_vouched_for:
            self.state.home = mark_home(paths)
        elif self.state.home != folder_identity(paths) and any(map(is_waiting, self.state.entries.values())):
            raise TrainingError(
                f"{self._folder.root} is a copy of an unfinished sweep, and finishing two copies would cost twice what "
                "their releases state. Resume the original; if it is gone and never finished, pass --only-copy."
            )

    def _with_run_epsilon(self, grid: SweepGrid) -> SweepGrid:
        """Returns the grid with the ε of each run, if the sweep has a total: the stored one, or else a new one."""
        stored = self._folder.read() if grid.sweep_config.total_epsilon else None
        if stored is None:
            return fitted_to_total(grid, self._dataset)
        self._check_constants_match(stored.constants)
        epsilons = [entry.setting.epsilon for entry in stored.entries.values() if entry.setting.epsilon]
        return grid.with_run_epsilon(epsilons[0]) if epsilons else grid

    def _check_constants_match(self, stored_constants: dict[str, Any]) -> None:
        for section, values in self.state.constants.items():
            # A sweep that an earlier version began lacks the keys that were added since, and had their defaults.
            stored_values = _DEFAULTS_BY_SECTION.get(section, {}) | stored_constants.get(section, {})
            current_values = _DEFAULTS_BY_SECTION.get(section, {}) | values
            for key in current_values | stored_values:
                if current_values.get(key) != stored_values.get(key):
                    what = f"The {key}" if section == "hashes" else f"`{section}.{key}`"
                    if (section, key) == ("sweep", "grid"):
                        what = "The grid"
                    is_closed = "grid" in stored_constants["sweep"]
                    raise TrainingError(
                        f"{what} has changed since {self._folder.root} began. "
                        f"{_MAY_CHANGE_IF_CLOSED if is_closed else _MAY_CHANGE}: undo that, or choose a new --out."
                    )

    def _check_can_be_paid(self, stage: list[Charge]) -> None:
        """Refuses a new stage that the ledger's cap would not allow, or that a closed sweep cannot pay for at once."""
        if self.state.is_closed and any(charge.mechanism for charge in stage) and not self.state.booking_of(stage):
            raise TrainingError(
                "These runs are too many, or too long, to be accounted together, as `sweep.total_epsilon` and "
                "`sweep.choose: private` need. Shorten the lists under `sweep`."
            )
        self.account.check([*self.state.inherited, *charges_of_stage(stage)])

    def _record_begun_stages(self) -> None:
        """Records in the ledger what the sweep has spent without it, as under an earlier version of usertune."""
        entries = {entry.charge.id: entry for entry in self.state.entries.values() if entry.charge}
        for stage in self.state.stages:
            own_entries = [entries[charge.id] for charge in stage if charge.id in entries]
            booking = self.state.booking_of(stage)
            has_begun = any(entry.run_id for entry in own_entries) or len(own_entries) < len(runs_in(stage))
            spent = [booking.charges] if booking and has_begun else []
            for entry in own_entries:
                if entry.charge and entry.run_id and not is_waiting(entry) and not (booking and entry.charge.mechanism):
                    spent.append((entry.charge.model_copy(update={"id": entry.run_id}),))
            # A stage that has runs still to train must fit under the cap.
            is_past = not (booking and any(map(is_waiting, own_entries)))
            for charges in spent:
                self.account.record("sweep", self._folder.root, [*self.state.inherited, *charges], is_past=is_past)

    def _record_stages_of(self, entries: Iterable[RunEntry]) -> None:
        """Records in the ledger each stage that pays for one of these runs, if that run has still to be trained."""
        waiting = {entry.charge.id for entry in entries if entry.charge and is_waiting(entry)}
        for stage in self.state.stages:
            booking = self.state.booking_of(stage) if waiting & {charge.id for charge in stage} else None
            if booking:
                self.account.record("sweep", self._folder.root, [*self.state.inherited, *booking.charges])

    def _is_lost(self, entry: RunEntry) -> bool:
        """Returns whether a booked run has, or may have, begun, and its folder no longer holds it.

        Training it again would draw new noise, so it must be paid for again.
        """
        id_in_folder = self.read_run_id(entry)
        if entry.run_id:
            return entry.run_id != id_in_folder
        if entry.notes_id_first:
            return False
        # An earlier version was killed before it stored the id. The run may have had a folder that was since deleted.
        # One that has been given up is not trained again as things stand, and so is not booked again.
        was_killed = bool(entry.attempt) and entry.error != GIVEN_UP_ERROR
        return was_killed and not id_in_folder

    def _make_entry(self, point: GridPoint, repeat: int) -> tuple[RunEntry, list[Charge]]:
        """Returns a new entry and the charges to book for it, or one with the reason why the run cannot start.

        It also adds to the state the charges that the run inherits, and what its guarantee does not cover.
        """
        config = self.grid.config_for(point, repeat)
        try:
            spec = make_spec(config, self._dataset, self._start)
        except (TrainingError, AccountingError) as error:
            return RunEntry(setting=point, repeat=repeat, error=str(error)), []
        inherited_charges = spec.charges[: -len(spec.own_charges)]
        self.state.inherited = list(dict.fromkeys([*self.state.inherited, *inherited_charges]))
        self.state.not_covered = list(dict.fromkeys([*self.state.not_covered, *spec.not_covered]))
        return RunEntry(setting=point, repeat=repeat, charge=spec.charge, notes_id_first=True), spec.own_charges

    def _read_charge(self, entry: RunEntry) -> Charge | None:
        """Returns the charge of the run in the entry's folder, or None if there is no run or it cannot be read."""
        try:
            spec = self.folder_of(entry).read_spec()
        except TrainingError:  # Training the run will say what is damaged.
            return None
        return spec.charge if spec else None


def is_waiting(entry: RunEntry) -> bool:
    """Returns whether a run is booked, and has still to be trained or scored."""
    return entry.charge is not None and entry.validation_loss is None and entry.error != _LOST_ERROR


def _give_up_closed_run(entry: RunEntry | None) -> None:
    """Drops the results of a closed sweep's run whose folder is gone. Training it again would cost more."""
    if entry and entry.charge:
        entry.error = _LOST_ERROR
        entry.private_score = entry.validation_loss = entry.test_loss = None
