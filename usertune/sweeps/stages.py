"""The joint cost of a *stage*: the runs of a sweep that were all fixed before any of them began."""

import hashlib
from collections.abc import Sequence

from accounting import AccountingError, joint_epsilon
from trainer.privacy.charges import Charge


def joint_charges(stage: Sequence[Charge]) -> list[Charge]:
    """Returns the charges that pay for all the private runs of a stage, and for their private scores.

    That is one charge, or two where the scores fall on other users than the training. It is none if there is no
    private run, or if the runs have too many steps to be composed at their δ. The same stage gives the same ids.
    """
    runs = [charge for charge in stage if charge.kind == "training"]
    scores = [charge for charge in stage if charge.kind == "score"]
    if not runs:
        return []
    try:
        if scores and all(score.apart_from for score in scores):
            for_runs = _composed(runs, _largest_delta(runs))
            return [for_runs, _composed(scores, _largest_delta(scores), apart_from=for_runs.id)]
        return [_composed([*runs, *scores], _largest_delta(runs) + _largest_delta(scores))]
    except AccountingError:
        return []


def runs_in(stage: Sequence[Charge]) -> list[Charge]:
    """Returns the charges of a stage's runs, without those of their scores."""
    return [charge for charge in stage if charge.kind != "score"]


def charges_of_stage(stage: Sequence[Charge]) -> list[Charge]:
    """Returns all that a stage costs. Where its runs do not compose, the sum of their own charges is a bound too."""
    joint = joint_charges(stage)
    return [*joint, *(charge for charge in stage if not (joint and charge.mechanism))]


def _composed(charges: Sequence[Charge], delta: float, apart_from: str | None = None) -> Charge:
    mechanisms = tuple(charge.mechanism for charge in charges if charge.mechanism)
    return Charge(
        id=hashlib.sha256(" ".join(["sweep", *(charge.id for charge in charges)]).encode()).hexdigest()[:32],
        kind="sweep",
        unit=charges[0].unit,
        mechanisms=mechanisms,
        epsilon=joint_epsilon(mechanisms, delta),
        delta=delta,
        fixed_seed=any(charge.fixed_seed for charge in charges),
        apart_from=apart_from,
    )


def _largest_delta(charges: Sequence[Charge]) -> float:
    return max((charge.delta or 0.0 for charge in charges), default=0.0)
