"""A sweep's folder and its stored state: every run that it has booked, how each went, and what they cost together.

The state is in private/sweep.json, which is the only record of what the sweep has spent.
"""

import collections
import statistics
from typing import Any, NamedTuple

from pydantic import BaseModel

from accounting import AccountingError, joint_epsilon
from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.files import PathLike, as_path, read_versioned, write_json
from trainer.privacy.charges import Charge, Cost, total_cost
from trainer.runs.run_folder import RunFolder, names_in
from usertune.sweeps.grid_point import GridPoint, ResultCategory

FORMAT_VERSION = 1


class RunEntry(BaseModel):
    """What a sweep knows about one of its runs. The fields are stored in sweep.json."""

    setting: GridPoint
    repeat: int
    # The charge that was booked before the run began. A run that cannot start has none.
    charge: Charge | None = None
    # The id of the run that was then made in its folder.
    run_id: str | None = None
    # Where the current attempt began, and with which `execution`. It is stored before training and cleared after it,
    # so finding it set means that the process was killed, as for lack of memory.
    attempt: str | None = None
    # How many attempts in a row, all from that same place, have killed the process.
    deaths: int = 0
    error: str | None = None
    tokens: int | None = None
    seconds: float | None = None
    validation_loss: float | None = None
    test_loss: float | None = None

    @property
    def name(self) -> str:
        """The name of the run's folder, which is also its key among the sweep's entries."""
        return self.setting.run_name(self.repeat)


class _PointRank(NamedTuple):
    """Orders the grid points of a category: by fewest failed runs, and then by lowest loss."""

    failed_runs: int
    mean_validation_loss: float


class SweepState(BaseModel):
    """The content of sweep.json."""

    format_version: int = FORMAT_VERSION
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

    def is_in_grid(self, entry: RunEntry) -> bool:
        """Returns whether a run would have been made whatever the scores, unlike a repeat of a chosen point."""
        return self.constants["sweep"]["repeat"] == "all" or entry.repeat == 1

    def chosen_runs(self) -> dict[GridPoint, list[RunEntry]]:
        """Returns the best grid point of each category, with those of its runs that have a validation loss."""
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
            chosen[point] = [entry for entry in entries_by_point[point] if entry.validation_loss is not None]
        return chosen

    def _rank(self, entries: list[RunEntry]) -> _PointRank | None:
        """Returns the rank of a point with these runs, or None if it has no score yet.

        Repeats that were made because the point was chosen do not count, so that they cannot change the choice.
        """
        counted = [entry for entry in entries if self.is_in_grid(entry)]
        losses = [entry.validation_loss for entry in counted if entry.validation_loss is not None]
        if not losses:
            return None
        return _PointRank(sum(bool(entry.error) for entry in counted), statistics.fmean(losses))

    def cost(self, private_runs_only: bool = False) -> Cost:
        """Returns the privacy cost of the whole sweep. Runs compose within a stage, and the stages add up.

        A run counts from when it is booked, even if it never ends, since the decision to stop may depend on a result.
        With `private_runs_only`, the sweep's runs without privacy are left out.
        """
        charges = list(self.inherited)
        for stage in self.stages:
            charges += _compose([charge for charge in stage if charge.mechanism])
            if not private_runs_only:
                charges += [charge for charge in stage if not charge.mechanism]
        return total_cost(charges)


def _compose(charges: list[Charge]) -> list[Charge]:
    """Returns one charge that covers all the private runs of a stage, or their own charges if they do not compose."""
    if not charges:
        return []
    delta = max(0.0 if charge.delta is None else charge.delta for charge in charges)
    try:
        epsilon = joint_epsilon([charge.mechanism for charge in charges if charge.mechanism], delta)
    except AccountingError:  # There are too many steps to compose at this δ. The sum of the charges is a bound too.
        return charges
    # If any run has no guarantee, as with a fixed seed, the joint charge is a copy of that run's and has none either.
    weakest = min(charges, key=lambda charge: total_cost([charge]).guarantee)
    return [weakest.model_copy(update={"epsilon": epsilon, "delta": delta})]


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
        left_before_first_write = {self.private.name, "claim", f"{self._state_file.name}.partial"}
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
