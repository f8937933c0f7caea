"""Finds what earlier runs, releases, sweeps, plans, synthetic data and ledgers have spent, as entries for a ledger."""

import os
from collections.abc import Sequence
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import LedgerError, Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import is_local
from trainer.config import PlanningConfig
from trainer.config_file import planning_in
from trainer.ledger.balance import Balance
from trainer.privacy.charges import Charge
from trainer.run_paths import ADAPTER_FOLDER, STATEMENT_FILE
from trainer.runs.booking import Booking
from trainer.runs.run_folder import RunFolder, names_in
from trainer.runs.spec import planning_charges
from trainer.runs.verification import check_release
from trainer.synthesis.folder import SynthesisFolder
from usertune.planning.plan_file import HISTORY_SUFFIX, PlanFile
from usertune.sweeps.stages import runs_in
from usertune.sweeps.state import SweepFolder, SweepState


def spends_in(path: PathLike) -> list[Spend]:
    """Returns an entry for each job whose output is at the path. Raises LedgerError if nothing there has spent."""
    found = locate(path)
    if not found.exists():
        raise LedgerError(f"Cannot import {found}: it is not there. Check the path.")
    spends = [spend for spend in _all_spends_in(found, set()) if spend.charges]
    if not spends:
        raise LedgerError(
            f"Cannot import {found}: it holds no record of a job on people's data. Give a run, a release, a plan, a "
            "ledger, or a folder with some of those in it."
        )
    return spends


def _all_spends_in(path: UPath, seen: set[str]) -> list[Spend]:
    """Returns the entries of one job's output, or of all the outputs at any depth below a folder."""
    real_path = os.path.realpath(path.path) if is_local(path) else path.path
    if real_path in seen or is_file(path / MANIFEST_FILE):
        return []
    seen.add(real_path)
    if is_file(path):
        return _of_plan(path)
    if LedgerLog(path).exists():
        return _of_ledger(path)
    spends = _of_job(path)
    own_folders = ("private", "release", ADAPTER_FOLDER) if spends else ()
    for name in sorted(names_in(path)):
        if name.endswith(HISTORY_SUFFIX):
            spends += _of_plan(path / name.removesuffix(HISTORY_SUFFIX))
        elif not name.startswith(".") and name not in own_folders and (path / name).is_dir():
            spends += _all_spends_in(path / name, seen)
    return spends


def _of_job(path: UPath) -> list[Spend]:
    """Returns the entries of the run, release, synthetic data or sweep in this very folder, if there is one."""
    run, sweep, synthesis = RunFolder(path), SweepFolder(path), SynthesisFolder(path)
    if is_file(run.spec_file):
        return _of_run(run)
    if made := synthesis.read_spec():
        fields = {"release": str(synthesis.release), "dataset": made.data, "fingerprint": made.fingerprint}
        return [_spend("synthesize", path, made.charges, **fields)]
    for release in (run.release, path):
        if is_file(release / STATEMENT_FILE):
            statement, charges = check_release(release)
            return [_spend("synthesize" if statement.synthetic else "train", release, charges, release=str(release))]
    if names_in(run.checkpoints) or names_in(run.release):
        raise LedgerError(f"Cannot import {path}: it has lost both its run.json and its {STATEMENT_FILE}. Restore one.")
    state = sweep.read()
    return _of_sweep(sweep, state) if state else []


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
        for charge in runs_in(stage):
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
