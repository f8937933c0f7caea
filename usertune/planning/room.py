"""Asks the ledger, before a plan spends anything, whether its cap has room for the whole run."""

import logging
from collections.abc import Sequence

from pipelines.dataset import Dataset
from pipelines.dataset.ledger.events import LedgerError
from trainer.config import PlanningConfig
from trainer.ledger.account import Account
from trainer.ledger.balance import Amount
from trainer.privacy.charges import Charge
from trainer.runs.spec import planning_charges

log = logging.getLogger("usertune")


def check_room(
    dataset: Dataset, budget: Amount, spent: PlanningConfig, inherited: Sequence[Charge], experiment: bool
) -> None:
    """Raises LedgerError unless the cap allows the starting model's charges and all of a plan's `budget`.

    That budget includes what the plan has `spent` already.
    """
    rest = budget.minus(Amount(spent.epsilon, 0.0))
    Account(dataset, experiment).check([*inherited, *planning_charges(spent)], rest)


def room_warnings(dataset: Dataset, budget: Amount, spent: PlanningConfig, inherited: Sequence[Charge]) -> list[str]:
    """Logs and returns a warning if `train` would be refused for the size of this plan. A missing ledger raises."""
    Account(dataset).check([])
    try:
        check_room(dataset, budget, spent, inherited, experiment=True)
    except LedgerError as error:
        warning = f"Training this plan would be refused. {error}"
        log.warning("Warning: %s", warning)
        return [warning]
    return []
