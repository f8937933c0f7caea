"""Checks and makes the changes that `usertune ledger` is asked for, and describes the ledger."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import Cap, CapChange, ExperimentMark, History, LedgerError, Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.ledger.ties import check_is_tied_ledger, dataset_beside, ledger_of, tie
from pipelines.dataset.manifest import MANIFEST_FILE, LedgerTie, read_manifest
from pipelines.dataset.paths import PathLike, as_path_list, locate
from trainer.ledger.balance import Balance, fits
from trainer.ledger.summary import describe_ledger
from trainer.privacy.charges import Charge
from trainer.run_paths import RunPaths, run_in

log = logging.getLogger("usertune")


class LedgerChanges(NamedTuple):
    """What to change. `usertune ledger --help` describes each flag.

    Setting a cap on the ledger that lies beside a dataset also ties that dataset to it.
    """

    cap_epsilon: float | None = None
    cap_delta: float | None = None
    remove_cap: bool = False
    reason: str | None = None
    import_from: PathLike | Sequence[PathLike] = ()
    tie: PathLike | Sequence[PathLike] = ()
    mark_experiments: Sequence[int] = ()

    @property
    def sets_cap(self) -> bool:
        """Whether a limit is given."""
        return self.cap_epsilon is not None or self.cap_delta is not None


def update_and_describe(path: PathLike, changes: LedgerChanges) -> dict[str, Any]:
    """Makes the changes to the ledger at `path`, or to that of the dataset there, and returns all that it lists.

    Everything is checked before anything is changed.
    """
    _check_cap_options(changes)
    ledger, history = _open(_dataset_of_run(path) or locate(path))
    spends = _spends_to_import(as_path_list(changes.import_from))
    datasets = [_private_dataset(dataset) for dataset in as_path_list(changes.tie)]
    own_dataset = _untied_dataset_beside(ledger.folder)
    if history is None and not (changes.sets_cap or spends or own_dataset):
        raise LedgerError(f"There is no ledger at {ledger.folder}. Check the path, or make one with --cap-epsilon E.")
    _check_are_unprotected(changes.mark_experiments, history)

    is_unused = history is None and not (datasets or own_dataset)
    history = ledger.read_or_create()
    own_tie = LedgerTie(path=str(ledger.folder), id=history.id)
    # A capped ledger must be missed if it goes missing, so the dataset that uses it already is tied to it first.
    if own_dataset and changes.sets_cap:
        tie(own_dataset, own_tie)
    for spend in spends:
        history = ledger.append(functools.partial(_unless_recorded, spend))
    for number in changes.mark_experiments:
        history = ledger.append(functools.partial(_mark_unless_marked, number))
    if changes.sets_cap or changes.remove_cap:
        history = ledger.append(functools.partial(_cap_change, changes))
    # Other datasets come last, so that none is ever on a ledger that still lacks its entries or its cap.
    for dataset in datasets:
        tie(dataset, own_tie)
    warnings = [*_warnings_of_disuse(ledger.folder, is_unused), *_warnings(Balance(history))]
    return describe_ledger(ledger.folder, history) | {"warnings": warnings}


def _check_cap_options(changes: LedgerChanges) -> None:
    for flag, value, limit in (("epsilon", changes.cap_epsilon, math.inf), ("delta", changes.cap_delta, 1)):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 <= value < limit):
            expected = "a finite number from 0 up" if flag == "epsilon" else "a number from 0 and below 1"
            raise LedgerError(f"--cap-{flag} is {value!r}. Give {expected}.")
    if changes.remove_cap and changes.sets_cap:
        raise LedgerError("--remove-cap does not go with --cap-epsilon or --cap-delta. Give one or the other.")
    if changes.reason is not None and not (changes.sets_cap or changes.remove_cap):
        raise LedgerError("--reason says why the cap changes. Give it with --cap-epsilon, --cap-delta or --remove-cap.")


def _dataset_of_run(path: PathLike) -> UPath | None:
    """Returns the dataset that a run or a `fit` trained on, or None if the path is neither."""
    run = run_in(path)
    if not is_file(RunPaths(run).spec_file):
        return None
    # This imports JAX, which takes seconds.
    from trainer.runs.run_folder import RunFolder

    spec = RunFolder(run).read_spec()
    assert spec
    return _private_dataset(spec.data)


def _open(path: UPath) -> tuple[LedgerLog, History | None]:
    """Returns the ledger at the path, or that of the dataset there, with its history if it exists."""
    if not is_file(path / MANIFEST_FILE):
        ledger = LedgerLog(path)
        return ledger, ledger.read()
    manifest = read_manifest(_private_dataset(path))
    folder = ledger_of(path, manifest)
    if folder is None:
        raise LedgerError(f"{path} has no ledger. Make one: usertune ledger PATH --cap-epsilon E --tie {path}")
    ledger = LedgerLog(locate(folder))
    history = ledger.read()
    if manifest.ledger:
        check_is_tied_ledger(history, manifest.ledger, path)
    return ledger, history


def _private_dataset(path: PathLike) -> UPath:
    folder = locate(path)
    if read_manifest(folder).public:
        raise LedgerError(f"{folder} is a public corpus, which costs no privacy and has no ledger.")
    return folder


def _untied_dataset_beside(ledger: UPath) -> UPath | None:
    """Returns the dataset that uses this ledger only because it lies beside it."""
    dataset = dataset_beside(ledger)
    if dataset is None:
        return None
    manifest = read_manifest(dataset)
    return None if manifest.ledger or manifest.public else dataset


def _spends_to_import(paths: Sequence[PathLike]) -> list[Spend]:
    if not paths:
        return []
    # This imports JAX, which takes seconds.
    from usertune.ledgers.importing import spends_in

    return [spend for path in paths for spend in spends_in(path)]


def _check_are_unprotected(numbers: Sequence[int], history: History | None) -> None:
    entries = {entry.number: entry for entry in Balance(history).entries} if history else {}
    for number in numbers:
        if number not in entries:
            raise LedgerError(f"--mark-experiment is {number!r}, and the ledger has {len(entries):,} entries.")
        if entries[number].has_guarantee:
            raise LedgerError(
                f"Entry {number} has a guarantee, and counts whether or not it is published: its result may have "
                "guided later jobs. Mark only entries that have none."
            )


def _unless_recorded(spend: Spend, history: History) -> Spend | None:
    """Returns the spend, unless the ledger has it. It has already happened, so no cap can refuse it."""
    return None if Balance(history).has_recorded(Charge.model_validate(spend.charges[-1])) else spend


def _mark_unless_marked(number: int, history: History) -> ExperimentMark | None:
    return None if Balance(history).entries[number - 1].is_experiment else ExperimentMark(entry=number)


def _cap_change(changes: LedgerChanges, history: History) -> CapChange | None:
    """Returns the change, if it is one. A limit that is not given stays as it is."""
    given = {"epsilon": changes.cap_epsilon, "delta": changes.cap_delta}
    limits = (history.cap or Cap()).model_dump() | {name: limit for name, limit in given.items() if limit is not None}
    cap = None if changes.remove_cap else Cap(**limits)
    return None if cap == history.cap else CapChange(cap=cap, reason=changes.reason)


def _warnings_of_disuse(ledger: UPath, is_unused: bool) -> list[str]:
    dataset = dataset_beside(ledger)
    other = read_manifest(dataset).ledger if dataset else None
    if other and other.path != str(ledger):
        return [f"{dataset} is tied to {other.path}, so this ledger and any cap on it do not apply to that dataset."]
    return ["This ledger is new, and no dataset uses it yet. Give it to `prepare --ledger`, or use --tie."] * is_unused


def _warnings(balance: Balance) -> list[str]:
    cap, total, warnings = balance.cap, balance.total_with(), []
    if cap and total and not fits(total, cap):
        warnings.append("More has been spent than the cap allows, so every new job that spends will be refused.")
    if cap and total is None:
        warnings.append(
            "Its entries cannot be added, so every job that spends will be refused. Make a ledger for each unit."
        )
    if cap and cap.delta is None:
        warnings.append("δ has no cap. Set --cap-delta well below 1 / the number of users.")
    if cap and cap.epsilon is None:
        warnings.append("ε has no cap. Set --cap-epsilon.")
    return warnings
