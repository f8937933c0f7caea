"""Finds what an earlier run, release, fit, sweep, scaling grid, plan or ledger has spent, as entries for a ledger."""

from collections.abc import Sequence
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import LedgerError, Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.paths import PathLike, locate
from trainer.config import PlanningConfig
from trainer.config_file import planning_in
from trainer.ledger.balance import Balance
from trainer.privacy.charges import Charge
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.booking import Booking
from trainer.runs.run_folder import RunFolder, names_in
from trainer.runs.spec import planning_charges
from trainer.runs.verification import check_release
from usertune.fitting import FitFolder
from usertune.planning.plan_file import PlanFile
from usertune.sweeps.state import SweepFolder, SweepState


def spends_in(path: PathLike) -> list[Spend]:
    """Returns an entry for each job whose output is at the path. Raises LedgerError if nothing there has spent."""
    found = locate(path)
    if not found.exists():
        raise LedgerError(f"Cannot import {found}: it is not there. Check the path.")
    spends = [spend for spend in _all_spends_in(found) if spend.charges]
    if not spends:
        raise LedgerError(
            f"Cannot import {found}: nothing in it has used people's data. Give a run, a release, a plan, a ledger, "
            "or the --out of `fit`, `sweep` or `scaling run`."
        )
    return spends


def _all_spends_in(path: UPath) -> list[Spend]:
    if is_file(path):
        return _of_plan(path)
    run, sweep, fit = RunFolder(path), SweepFolder(path), FitFolder(path)
    if is_file(run.spec_file):
        return _of_run(run)
    for release in (run.release, path):
        if is_file(release / STATEMENT_FILE):
            return [_spend("train", release, check_release(release)[1], release=str(release))]
    if state := sweep.read():
        return _of_sweep(sweep, state)
    if LedgerLog(path).exists():
        return _of_ledger(path)
    runs = [fit.run, *(RunFolder(path / "runs" / name) for name in sorted(names_in(path / "runs")))]
    return [*_of_plan(fit.plan_file), *(spend for each in runs for spend in _of_run(each))]


def _of_run(run: RunFolder, booking: Booking | None = None) -> list[Spend]:
    """Returns the entry of a run that has begun. It counts in full, however far it got."""
    spec = run.read_spec()
    if spec is None:
        return []
    charges = booking.charges_of(spec) if booking else spec.charges
    # The sweep's own entry has its charges.
    charges = [charge for charge in charges if not (booking and charge in booking.charges)]
    return [
        _spend("train", run.root, charges, release=str(run.release), dataset=spec.data, fingerprint=spec.fingerprint)
    ]


def _of_plan(path: UPath) -> list[Spend]:
    planning = PlanFile(str(path)).read_history_file().spent
    planning = planning.merged_with(planning_in(str(path)) if is_file(path) else PlanningConfig())
    return [_spend("plan", path, [charge]) for charge in planning_charges(planning)]


def _of_sweep(folder: SweepFolder, state: SweepState) -> list[Spend]:
    spends = []
    for stage in state.stages:
        booking = state.booking_of(stage)
        if booking:
            spends.append(_spend("sweep", folder.root, [*state.inherited, *booking.charges]))
        for charge in stage:
            if charge.kind == "score":
                continue
            entry = next((entry for entry in state.entries.values() if entry.charge == charge), None)
            of_run = _of_run(folder.run(entry.name), booking) if entry else []
            if of_run or (booking and charge.mechanism):
                spends += of_run
            else:  # No joint charge pays for it, and its folder is gone or was never made.
                known = charge.model_copy(update={"id": entry.run_id}) if entry and entry.run_id else charge
                spends.append(_spend("sweep", folder.root, [*state.inherited, known]))
    return spends


def _of_ledger(path: UPath) -> list[Spend]:
    history = LedgerLog(path).read()
    entries = Balance(history).entries if history else []
    return [entry.spend.model_copy(update={"experiment": entry.is_experiment, "imported": True}) for entry in entries]


def _spend(job: str, path: UPath, charges: Sequence[Charge], **fields: Any) -> Spend:
    stored = tuple(charge.model_dump(mode="json") for charge in charges if charge.kind != "public")
    return Spend(job=job, path=str(path), charges=stored, imported=True, **fields)
