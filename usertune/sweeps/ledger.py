"""private/sweep.json: every run that a sweep has set out to make, what came of it, and what they all cost."""

import collections
import statistics
from typing import Any

from pydantic import BaseModel
from upath import UPath

from accounting import AccountingError, joint_epsilon
from trainer.files import read_versioned, write_json
from trainer.runs.statement import Charge, Cost, total_cost
from usertune.sweeps.grid import Setting

FORMAT_VERSION = 1


class Entry(BaseModel):
    setting: Setting
    repeat: int
    # Booked before the run begins, and the id of the run that then did.
    charge: Charge | None = None
    run_id: str | None = None
    # Set while the run is at work, so that it is still there if the run takes the process down.
    attempt: str | None = None
    deaths: int = 0
    error: str | None = None
    tokens: int | None = None
    seconds: float | None = None
    validation_loss: float | None = None
    test_loss: float | None = None

    @property
    def name(self) -> str:
        return self.setting.name(self.repeat)


class Ledger(BaseModel):
    format_version: int = FORMAT_VERSION
    constants: dict[str, Any]
    # The starting model's and the planning's, which all runs share.
    inherited: list[Charge] = []
    not_covered: list[str] = []
    # The runs of a stage were fixed together, and those of the next may depend on their results.
    stages: list[list[Charge]] = []
    entries: dict[str, Entry] = {}
    base_losses: dict[str, float] = {}

    def is_in_grid(self, entry: Entry) -> bool:
        """Whether it would have run whatever the scores, unlike a repeat of a chosen setting."""
        return self.constants["sweep"]["repeat"] == "all" or entry.repeat == 1

    def choices(self) -> dict[Setting, list[Entry]]:
        """For each method, ε and budget, the setting with the least validation loss, and its scored runs."""
        runs = collections.defaultdict(list)
        for entry in self.entries.values():
            runs[entry.setting].append(entry)
        best: dict[Any, tuple[tuple[int, float], Setting]] = {}
        for setting, entries in runs.items():
            entries = list(filter(self.is_in_grid, entries))
            if losses := [entry.validation_loss for entry in entries if entry.validation_loss is not None]:
                merit = sum(bool(entry.error) for entry in entries), statistics.fmean(losses)
                if setting.contest not in best or merit < best[setting.contest][0]:
                    best[setting.contest] = merit, setting
        return {
            setting: [entry for entry in runs[setting] if entry.validation_loss is not None]
            for _, setting in best.values()
        }

    def cost(self, of_private_runs: bool = False) -> Cost:
        """A run counts from when it is booked, since stopping early may follow from a result."""
        charges = list(self.inherited)
        for stage in self.stages:
            charges += _composed([charge for charge in stage if charge.mechanism])
            charges += [] if of_private_runs else [charge for charge in stage if not charge.mechanism]
        return total_cost(charges)


def _composed(charges: list[Charge]) -> list[Charge]:
    if not charges:
        return []
    delta = max(charge.delta or 0.0 for charge in charges)
    try:
        epsilon = joint_epsilon([charge.mechanism for charge in charges if charge.mechanism], delta)
    except AccountingError:  # Too many steps to compose at this δ. Adding them up is a bound too.
        return charges
    # It stands for them all, so it must carry any flaw.
    weakest = min(charges, key=lambda charge: total_cost([charge]).guarantee)
    return [weakest.model_copy(update={"epsilon": epsilon, "delta": delta})]


class SweepFolder:
    def __init__(self, path: Any) -> None:
        self.root = UPath(path)
        self.private, self.runs = self.root / "private", self.root / "runs"
        self.table, self._ledger = self.private / "results.csv", self.private / "sweep.json"

    def read(self) -> Ledger | None:
        return read_versioned(self._ledger, Ledger, FORMAT_VERSION) if self._ledger.is_file() else None

    def write(self, ledger: Ledger) -> None:
        write_json(self._ledger, ledger.model_dump(mode="json"))
