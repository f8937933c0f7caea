"""A sweep's folder and its stored state: every run that it has booked, how each went, and what they cost together.

The state is in private/sweep.json, and the dataset's ledger has an entry for each of its stages.
"""

import collections
import statistics
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from pipelines.dataset.file_operations import is_file, remove_file
from trainer.errors import TrainingError
from trainer.files import PathLike, as_path, read_versioned, write_json
from trainer.privacy.charges import Charge, Cost, total_cost
from trainer.runs.booking import Booking
from trainer.runs.run_folder import RunFolder, names_in
from usertune.sweeps.grid_point import GridPoint, ResultCategory
from usertune.sweeps.stages import charges_of_stage, joint_charges

# Only a closed sweep has version 2, since a reader of version 1 would add runs to it, or choose by exact scores.
FORMAT_VERSION = 2


class RunEntry(BaseModel):
    """What a sweep knows about one of its runs. The fields are stored in sweep.json."""

    setting: GridPoint
    repeat: int
    # The charge that was booked before the run began. A run that cannot start has none.
    charge: Charge | None = None
    # The id of the run that was then made in its folder.
    run_id: str | None = None
    # Whether that id is stored before the run draws any noise, so that a run without one has spent nothing.
    notes_id_first: bool = False
    # Where the current attempt began, and with which `execution`. It is stored before training and cleared after it,
    # so finding it set means that the process was killed, as for lack of memory.
    attempt: str | None = None
    # How many attempts in a row, all from that same place, have killed the process.
    deaths: int = 0
    error: str | None = None
    tokens: int | None = None
    seconds: float | None = None
    # If the sweep chooses by private scores: the release's noised gain in loss, or its accuracy. Higher is better.
    private_score: float | None = None
    validation_loss: float | None = None
    test_loss: float | None = None

    @property
    def name(self) -> str:
        """The name of the run's folder, which is also its key among the sweep's entries."""
        return self.setting.run_name(self.repeat)


class _PointRank(NamedTuple):
    """Orders the grid points of a category: by fewest failed runs, and then by lowest loss or highest score."""

    failed_runs: int
    mean_loss: float


class SweepState(BaseModel):
    """The content of sweep.json."""

    format_version: int = 1
    # The settings, and the hashes of the data and the model, that may not change when the sweep is resumed.
    constants: dict[str, Any]
    # The charges of the starting model and of planning. All the runs share them, so they count once.
    inherited: list[Charge] = []
    # The sentences in which the runs' releases say what their guarantee does not cover.
    not_covered: list[str] = []
    # The charges of each stage. A stage's runs were fixed together, and a later stage may depend on their results.
    stages: list[list[Charge]] = []
    entries: dict[str, RunEntry] = {}
    # The starting model's loss on each held-out split.
    base_losses: dict[str, float] = {}
    # If it chooses by private scores, the identity of the folder that it began in.
    home: str | None = Field(default=None, exclude_if=lambda home: home is None)

    @property
    def is_closed(self) -> bool:
        """Whether the sweep's whole cost was fixed when it began."""
        return "grid" in self.constants["sweep"]

    @property
    def chooses_privately(self) -> bool:
        """Whether the sweep chooses by private scores, and each of its releases states its whole cost."""
        return self.constants["sweep"].get("choose") == "private"

    def booking_of(self, stage: list[Charge]) -> Booking | None:
        """Returns what a stage pays for its private runs together, or None if each pays for itself."""
        # Such a stage was added after the fact, for a run that was not the one booked.
        is_the_run_itself = any(entry.run_id == stage[0].id for entry in self.entries.values())
        charges = [] if is_the_run_itself else joint_charges(stage)
        if not charges:
            return None
        return Booking(tuple(charges), self.is_closed, self.chooses_privately, tuple(self.not_covered))

    def is_in_grid(self, entry: RunEntry) -> bool:
        """Returns whether a run would have been made whatever the scores, unlike a repeat of a chosen point."""
        return self.constants["sweep"]["repeat"] == "all" or entry.repeat == 1

    def chosen_runs(self) -> dict[GridPoint, list[RunEntry]]:
        """Returns the best grid point of each category, with those of its runs that have a score."""
        entries_by_point = collections.defaultdict(list)
        for entry in self.entries.values():
            entries_by_point[entry.setting].append(entry)

        best_points: dict[ResultCategory, GridPoint] = {}
        best_ranks: dict[ResultCategory, _PointRank] = {}
        for point, entries in entries_by_point.items():
            rank = self._rank(entries)
            if rank is None:
                continue
            if point.category not in best_ranks or rank < best_ranks[point.category]:
                best_points[point.category] = point
                best_ranks[point.category] = rank

        chosen = {}
        for point in best_points.values():
            chosen[point] = [entry for entry in entries_by_point[point] if self._loss_to_rank(entry) is not None]
        return chosen

    def _rank(self, entries: list[RunEntry]) -> _PointRank | None:
        """Returns the rank of a point with these runs, or None if it has no score yet.

        Repeats that were made because the point was chosen do not count, so that they cannot change the choice.
        """
        counted = [entry for entry in entries if self.is_in_grid(entry)]
        losses = [loss for loss in map(self._loss_to_rank, counted) if loss is not None]
        if not losses:
            return None
        # A private choice may rest on nothing else that was measured on the data, not even a failure to measure.
        failures = len(counted) - len(losses) if self.chooses_privately else sum(bool(entry.error) for entry in counted)
        return _PointRank(failures, statistics.fmean(losses))

    def _loss_to_rank(self, entry: RunEntry) -> float | None:
        if not self.chooses_privately:
            return entry.validation_loss
        return None if entry.private_score is None else -entry.private_score

    def cost(self, private_runs_only: bool = False) -> Cost:
        """Returns the privacy cost of the whole sweep. Runs compose within a stage, and the stages add up.

        A run counts from when it is booked, even if it never ends, since the decision to stop may depend on a result.
        With `private_runs_only`, the sweep's runs without privacy are left out.
        """
        return total_cost(self.charges(private_runs_only))

    def charges(self, private_runs_only: bool = False) -> list[Charge]:
        """Returns the charges behind that cost."""
        own = [charge for stage in self.stages for charge in charges_of_stage(stage)]
        return [*self.inherited, *(charge for charge in own if charge.all_mechanisms or not private_runs_only)]


class SweepFolder:
    """The folder of one sweep, which may not have begun yet. It holds the runs, and a private folder of its own."""

    def __init__(self, path: PathLike) -> None:
        self.root = as_path(path)
        self.private = self.root / "private"
        self.table_file = self.private / "results.csv"
        self._state_file = self.private / "sweep.json"
        self._runs = self.root / "runs"

    def run(self, name: str) -> RunFolder:
        """Returns the folder of one of the sweep's runs."""
        return RunFolder(self._runs / name)

    def check_vacant_or_sweep(self) -> None:
        """Refuses a folder that holds anything but a sweep, or the remains of one that never began."""
        names = names_in(self.root) | names_in(self.private)
        is_sweep = self._state_file.name in names
        left_before_first_write = {self.private.name, "claim", "home", f"{self._state_file.name}.partial"}
        if self.root.is_file() or (not is_sweep and names - left_before_first_write):
            raise TrainingError(f"{self.root} holds something that is not a sweep. Choose a new or empty --out.")

    def read(self) -> SweepState | None:
        """Returns the stored state, or None if no sweep has begun here."""
        if not is_file(self._state_file):
            return None
        return read_versioned(self._state_file, SweepState, FORMAT_VERSION)

    def write(self, state: SweepState) -> None:
        """Replaces the stored state. The caller must hold the claim on the folder."""
        write_json(self._state_file, state.model_dump(mode="json"))

    def clear(self) -> None:
        """Removes the state of a sweep that has trained nothing, so that the folder can take another."""
        remove_file(self.table_file)
        remove_file(self._state_file)
