"""Books a sweep's runs, then makes and scores them one after another. The same call resumes."""

import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from accounting import AccountingError
from pipelines.dataset import open_dataset
from trainer.audit.records import kept_results
from trainer.errors import TrainingError
from trainer.evaluation.loss import loss_of
from trainer.files import is_local, write_whole
from trainer.models.starting import starting_point
from trainer.runs import checkpoints
from trainer.runs.claim import Confirm, claim
from trainer.runs.metrics import read_records
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import make_plan
from trainer.runs.statement import Charge
from trainer.runs.verification import ancestry
from trainer.training import workflow as training
from usertune import api
from usertune.sweeps import table
from usertune.sweeps.grid import Grid, Setting
from usertune.sweeps.ledger import Entry, Ledger, SweepFolder

log = logging.getLogger("usertune")

_MOST_DEATHS = 2
_DIED = "It took the process down twice at one place, perhaps for lack of memory. Change `execution` to try again."

_DONE_MARKS = {"audit": "audit-canaries.json", "personalize": "personalization-test.json"}

Wanted = Iterable[tuple[Setting, int]]


def run_sweep(grid: Grid, out: str) -> dict[str, Any]:
    folder = SweepFolder(out)
    _check_vacant(folder)
    sweep = _Sweep(grid, folder)
    first = [(setting, repeat) for repeat in range(1, grid.tuning_repeats + 1) for setting in grid.settings]
    sweep.check(grid.settings)
    folder.private.mkdir(parents=True, exist_ok=True)
    if is_local(folder.private):
        os.chmod(folder.private.path, 0o700)
    with claim(folder.private) as confirm_claim:
        ledger = sweep.open(confirm_claim)
        sweep.run_stage(first)
        if not (choices := ledger.choices()):
            cause = next(entry.error for entry in ledger.entries.values() if entry.error)
            raise TrainingError(f"Every run failed. The first: {cause}")
        later = range(grid.tuning_repeats + 1, grid.axes.repeats + 1)
        sweep.run_stage([(setting, repeat) for repeat in later for setting in choices])
        for entries in ledger.choices().values():
            sweep.test(entries)
    audits = {name: kept_results(RunFolder(folder.runs / name)).get("canaries") for name in ledger.entries}
    refuted = [name for name, audit in audits.items() if audit and audit["refuted"]]
    return table.summary_of(ledger) | {"refuted": refuted, "sweep": out, "table": str(folder.table)}


def _check_vacant(folder: SweepFolder) -> None:
    names = [path.name for path in folder.root.iterdir()] if folder.root.is_dir() else []
    names += [path.name for path in folder.private.iterdir()] if folder.private.is_dir() else []
    unbegun = {"private", "claim", "sweep.json.partial"}
    if folder.root.is_file() or ("sweep.json" not in names and set(names) - unbegun):
        raise TrainingError(f"{folder.root} holds something that is not a sweep. Choose a new or empty --out.")


class _Sweep:
    def __init__(self, grid: Grid, folder: SweepFolder) -> None:
        self._grid, self._folder, self._limit = grid, folder, grid.axes.max_examples
        self._dataset = open_dataset(grid.plain.data)
        for name in ("validation", "test"):
            if not self._dataset.split(name).examples:
                raise TrainingError(f"{grid.plain.data} has no {name} examples. Prepare it with a --{name}-share.")
        self._base, self._location = starting_point(grid.plain)
        self._ancestor = ancestry(self._location) if grid.plain.model.name else None
        hashes = {"hashes": {"data": self._dataset.fingerprint, "model": self._base.digest()}}
        self._ledger = Ledger(constants=json.loads(json.dumps(grid.constants | hashes)))

    def check(self, settings: Sequence[Setting]) -> None:
        """Refuses a grid in which nothing can run, before anything is written."""
        errors = []
        for setting in settings:
            if not (entry := self._planned(setting, 1)).error:
                return
            errors.append(entry.error)
        raise TrainingError(f"No run of this grid can start. The first: {errors[0]}")

    def open(self, confirm_claim: Confirm) -> Ledger:
        self._confirm_claim = confirm_claim
        if earlier := self._folder.read():
            for section, settings in self._ledger.constants.items():
                before = earlier.constants.get(section, {})
                if changed := [key for key in settings | before if settings.get(key) != before.get(key)]:
                    what = f"The {changed[0]}" if section == "hashes" else f"`{section}.{changed[0]}`"
                    raise TrainingError(
                        f"{what} has changed since {self._folder.root} began. A sweep may change only its grid and "
                        "`execution`: undo that, or choose a new --out."
                    )
            self._ledger = earlier
        return self._ledger

    def run_stage(self, wanted: Wanted) -> None:
        names = self._book(wanted)
        for number, name in enumerate(names, start=1):
            entry = self._ledger.entries[name]
            if entry.charge and entry.validation_loss is None:
                log.info("Run %d of %d: %s", number, len(names), name)
                self._attempt(entry)

    def test(self, entries: list[Entry]) -> None:
        """Only the chosen runs meet the test split."""
        base_losses, first = self._ledger.base_losses, self._run_of(entries[0]).root
        for split in ("validation", "test"):
            if split not in base_losses:
                base_losses[split] = loss_of(first, split, self._limit, of_base=True)
        for entry in entries:
            if entry.test_loss is None:
                entry.test_loss = loss_of(self._run_of(entry).root, "test", self._limit)
        self._save()
        for action in self._grid.axes.then:
            if not (first / "private" / _DONE_MARKS[action]).is_file():
                try:
                    api.audit(str(first)) if action == "audit" else api.personalize(str(first), split="test")
                except TrainingError as error:
                    log.warning("Warning: could not %s %s. %s", action, first.name, error)

    def _book(self, wanted: Wanted) -> list[str]:
        """Writes down the cost of every new run before the first begins, which is what lets them compose."""
        entries, names, stage = self._ledger.entries, [], list[Charge]()
        for setting, repeat in wanted:
            names.append(name := setting.name(repeat))
            known = entries.get(name)
            if not known or not known.charge or self._is_gone(known):
                deaths = known.model_dump(include={"attempt", "deaths"}) if known else {}
                entries[name] = self._planned(setting, repeat).model_copy(update=deaths)
                stage += filter(None, [entries[name].charge])
        self._ledger.stages += [stage] if stage else []
        self._save()
        return names

    def _is_gone(self, entry: Entry) -> bool:
        """Such a run would draw new noise, and so costs again. One that was killed at work may have had a folder."""
        found = self._id_of(entry)
        return entry.run_id != found if entry.run_id else bool(entry.attempt and not found and entry.error != _DIED)

    def _planned(self, setting: Setting, repeat: int) -> Entry:
        config = self._grid.config(setting, repeat)
        try:
            plan = make_plan(config, self._dataset, self._base, self._location, self._ancestor)
        except (TrainingError, AccountingError) as error:
            return Entry(setting=setting, repeat=repeat, error=str(error))
        self._ledger.inherited = list(dict.fromkeys([*self._ledger.inherited, *plan.charges[:-1]]))
        self._ledger.not_covered = list(dict.fromkeys([*self._ledger.not_covered, *plan.not_covered]))
        return Entry(setting=setting, repeat=repeat, charge=plan.charge)

    def _attempt(self, entry: Entry) -> None:
        run, config = self._run_of(entry), self._grid.config(entry.setting, entry.repeat)
        try:
            saved = checkpoints.latest(run.checkpoints, run_id).step if (run_id := self._id_of(entry)) else 0
            attempt = f"after step {saved} with {config.execution}"
            entry.deaths, entry.attempt = entry.deaths + 1 if entry.attempt == attempt else 0, attempt
            if entry.deaths >= _MOST_DEATHS:
                raise TrainingError(_DIED)
            entry.error = None
            self._save()
            training.train(config, run.root)
            if not math.isfinite(loss := loss_of(run.root, "validation", self._limit)):
                raise TrainingError("Its validation loss is not finite. Lower the learning rate.")
            records = read_records(run)
            entry.tokens, entry.seconds = (sum(record[key] for record in records) for key in ("tokens", "seconds"))
            entry.validation_loss = loss
        except Exception as error:  # Whatever stops one run, the others may still work.
            entry.error = str(error).strip().partition("\n")[0] or type(error).__name__
            log.warning("Warning: %s failed, and the sweep goes on. %s", entry.name, entry.error)
        finally:
            entry.attempt = entry.attempt if entry.error == _DIED else None
            self._reconcile(entry)
            self._save()

    def _reconcile(self, entry: Entry) -> None:
        """A run that is not quite the one that was booked, as after an upgrade or a deletion, is charged on top."""
        if entry.charge and (made := self._charge_of(entry)):
            if entry.run_id not in (None, made.id) or made.model_copy(update={"id": entry.charge.id}) != entry.charge:
                entry.charge = made
                self._ledger.stages.append([made])
            entry.run_id = made.id

    def _run_of(self, entry: Entry) -> RunFolder:
        return RunFolder(self._folder.runs / entry.name)

    def _id_of(self, entry: Entry) -> str | None:
        return charge.id if (charge := self._charge_of(entry)) else None

    def _charge_of(self, entry: Entry) -> Charge | None:
        try:
            plan = self._run_of(entry).read_plan()
        except TrainingError:  # Training it will say what is damaged.
            return None
        return plan.charge if plan else None

    def _save(self) -> None:
        self._confirm_claim()
        self._folder.write(self._ledger)
        write_whole(self._folder.table, table.as_csv(self._ledger))
