"""Records a survey or a census in the ledger before it draws any noise."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from accounting import Query, epsilon_of_queries
from pipelines.dataset import Dataset
from trainer.ledger.account import Account
from trainer.privacy.charges import Charge


class PlanOwner(NamedTuple):
    """The plan that a survey is for, as the ledger names it."""

    path: str
    # Whether a survey with a fixed seed may pass a cap.
    experiment: bool = False


def reserve(owner: PlanOwner, dataset: Dataset, epsilon: float, seed: int | None, earlier: Sequence[Charge]) -> str:
    """Records that a survey will spend at most `epsilon`, and returns the id that its charge must have.

    Its exact queries are not known yet, since their rates follow from its first answer. `earlier` are the charges of
    the model that it measures.
    """
    queries = (Query.with_cost("planning", epsilon),)
    charge = Charge(
        id=secrets.token_hex(16),
        kind="planning",
        unit=dataset.unit,
        queries=queries,
        epsilon=epsilon_of_queries(queries),
        delta=0,
        fixed_seed=seed is not None,
    )
    Account(dataset, owner.experiment).record("plan", owner.path, [*earlier, charge])
    return charge.id
