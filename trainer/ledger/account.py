"""What a job does with its dataset's ledger: asks whether it may spend, and records that it does."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError, Dataset
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.ledger.events import History, LedgerError, Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.ledger.ties import check_is_tied_ledger, ledger_of, warn_of_unrecorded
from pipelines.dataset.paths import PathLike, locate
from trainer.ledger.balance import NOTHING, Amount, Balance, describe_limits, fits, left_under
from trainer.ledger.summary import describe_summary, summarize
from trainer.privacy.charges import Charge, has_guarantee, total_cost

log = logging.getLogger("usertune")


class Account:
    """One job's use of its dataset's ledger. For a public corpus it does nothing.

    With `experiment`, the owner has declared that what the job makes will not be published unless it has a guarantee.
    """

    def __init__(self, dataset: Dataset, experiment: bool = False) -> None:
        self._dataset = dataset
        self._experiment = experiment
        self._folder = ledger_of(UPath(dataset.path), dataset.manifest)
        self._is_capped = False

    def check(self, charges: Sequence[Charge], more: Amount = NOTHING) -> None:
        """Raises LedgerError if the cap would refuse these charges and `more`. It records and reserves nothing."""

        def read_and_check(ledger: LedgerLog) -> None:
            if history := self._take_note_of(ledger.read()):
                self._check_cap(Balance(history), _on_users(charges), more)

        self._use_ledger(read_and_check, is_writing=False)

    def record(
        self,
        job: str,
        path: PathLike,
        charges: Sequence[Charge],
        release: PathLike | None = None,
        is_past: bool = False,
    ) -> None:
        """Records all that a job's output costs, its own charge last, or raises LedgerError if the cap refuses it.

        Call it before any noise is drawn. A job that is recorded already, as after a resume, is not recorded again.
        One that `is_past` has spent already, so no cap can refuse it.
        """
        charges = _on_users(charges)

        def decide(history: History) -> Spend | None:
            self._take_note_of(history)
            balance = Balance(history)
            if balance.has_recorded(charges[-1]):
                return None
            if not is_past:
                self._check_cap(balance, charges, NOTHING)
            # A sweep's charge is long, and each of its runs would repeat it.
            known_sweeps = {charge.id for charge in balance.charges if charge.mechanisms}
            stored = [*(charge for charge in charges[:-1] if charge.id not in known_sweeps), charges[-1]]
            return Spend(
                job=job,
                path=str(locate(path)),
                release=None if release is None else str(locate(release)),
                dataset=self._dataset.path,
                fingerprint=self._dataset.fingerprint,
                charges=tuple(charge.model_dump(mode="json") for charge in stored),
                imported=is_past,
                experiment=self._experiment and not all(map(has_guarantee, charges)),
            )

        def append(ledger: LedgerLog) -> None:
            if self._take_note_of(ledger.read()) is None:
                ledger.read_or_create()
            history = ledger.append(decide)
            if not is_past:
                log.info("%s", describe_summary(summarize(ledger.folder, Balance(history))))

        self._use_ledger(append, is_writing=True)

    def summary(self) -> dict[str, Any] | None:
        """Returns the ledger's place, total and cap for a command's result, or None if there is no ledger to read."""
        if self._folder is None:
            return None
        try:
            history = self._take_note_of(LedgerLog(locate(self._folder)).read())
        except (DataError, OSError):  # The job has said so before it began, and its work is done.
            return None
        return summarize(self._folder, Balance(history)) if history else None

    def _use_ledger(self, use: Callable[[LedgerLog], None], is_writing: bool) -> None:
        """Calls `use`. Where the storage refuses, the job goes on only if nobody has asked for this ledger."""
        dataset = UPath(self._dataset.path)
        if self._folder is None:
            if is_writing and not self._dataset.public:
                warn_of_unrecorded(dataset, "it fills its whole bucket")
            return
        is_tied = self._dataset.manifest.ledger is not None
        try:
            use(LedgerLog(locate(self._folder) if is_tied else self._folder))
        except Exception as error:
            if is_tied or self._is_capped or not is_storage_failure(error):
                raise
            if is_writing:
                warn_of_unrecorded(dataset, error)

    def _take_note_of(self, history: History | None) -> History | None:
        """Returns the history, after noting whether it has a cap. Raises if it is not that of the dataset's ledger."""
        if tie := self._dataset.manifest.ledger:
            check_is_tied_ledger(history, tie, UPath(self._dataset.path))
        self._is_capped = bool(history and history.cap)
        return history

    def _check_cap(self, balance: Balance, charges: Sequence[Charge], more: Amount) -> None:
        if balance.cap is None or (charges and more == NOTHING and balance.has_recorded(charges[-1])):
            return
        flawed = [charge for charge in charges if not has_guarantee(charge)]
        if flawed and not self._experiment:
            raise LedgerError(
                f"The ledger {self._folder} has a cap, and this job has no guarantee. "
                f"{total_cost(flawed[:1]).why_no_guarantee[0]} If it is an experiment that will not be published, "
                "pass --experiment."
            )
        before, with_charges = balance.total_with(), balance.total_with(charges)
        if before is None or with_charges is None:
            units = sorted({repr(charge.unit) for charge in [*balance.charges, *charges]})
            same_people = "If they mean the same people, prepare this dataset with the ledger's --unit. If not, give"
            raise LedgerError(
                f"The ledger {self._folder} cannot add costs for different units ({' and '.join(units)}). "
                f"{same_people if before else 'Give'} each unit a ledger of its own, and --import its runs there."
            )
        after = with_charges.plus(more)
        if after != before and not fits(after, balance.cap):
            needed = after.minus(before)
            raise LedgerError(
                f"This job needs {needed}, and what is left is "
                f"{describe_limits(left_under(balance.cap, before))}: the ledger {self._folder} has spent {before} of "
                f"its cap of {describe_limits(balance.cap)}. Ask for less, or raise the cap with `usertune ledger`."
            )


def _on_users(charges: Sequence[Charge]) -> list[Charge]:
    return [charge for charge in charges if charge.kind != "public"]
