"""A ledger's entries, what they cost together, and whether one more fits under its cap."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

from accounting import round_up
from pipelines.dataset.ledger.events import Cap, ExperimentMark, History, Spend
from trainer.errors import TrainingError
from trainer.privacy.charges import Charge, has_guarantee, total_cost

# Three times 1e-6 is not exactly 3e-6 in binary. A total may pass the cap by this share of it.
_ROUNDING_ALLOWANCE = 1e-12


class Amount(NamedTuple):
    """An ε and a δ."""

    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"ε = {round_up(self.epsilon):g}, δ = {round_up(self.delta):g}"

    def plus(self, other: "Amount") -> "Amount":
        """Returns the two added."""
        return Amount(self.epsilon + other.epsilon, self.delta + other.delta)

    def minus(self, other: "Amount") -> "Amount":
        """Returns what this has more than the other, without the rounding error that a message would show."""
        return Amount(*(float(f"{max(0.0, own - less):.12g}") for own, less in zip(self, other, strict=True)))


NOTHING = Amount(0.0, 0.0)


@dataclass(frozen=True)
class Entry:
    """One job in a ledger."""

    number: int
    time: datetime
    spend: Spend
    charges: list[Charge]
    is_experiment: bool

    @property
    def has_guarantee(self) -> bool:
        """Whether the job, and all that it was made from, has a guarantee."""
        return all(map(has_guarantee, self.charges))


class Balance:
    """What a ledger's history comes to."""

    def __init__(self, history: History) -> None:
        self.cap = history.cap
        marked = {mark.entry for _, mark in history.events(ExperimentMark)}
        self.entries = [
            Entry(number, time, spend, _charges_in(spend), spend.experiment or number in marked)
            for number, (time, spend) in enumerate(history.events(Spend), start=1)
        ]

    @functools.cached_property
    def charges(self) -> list[Charge]:
        """The charges that count toward the total."""
        return counted_once(charge for entry in self.entries for charge in entry.charges)

    def total_with(self, more: Sequence[Charge] = ()) -> Amount | None:
        """Returns what the ledger's charges and these cost together, or None if they protect different units."""
        return amount_of(counted_once([*self.charges, *more]))

    @property
    def unprotected(self) -> list[Entry]:
        """The entries that have no guarantee, and may have been published."""
        return [entry for entry in self.entries if not entry.has_guarantee and not entry.is_experiment]

    def has_recorded(self, own: Charge) -> bool:
        """Returns whether the job with this charge of its own has an entry, which names its sweep if `own` does."""
        recorded = (entry.charges[-1] for entry in self.entries)
        return any(charge.id == own.id and own.part_of in (None, charge.part_of) for charge in recorded)


def counted_once(charges: Iterable[Charge]) -> list[Charge]:
    """Returns one copy of each charge that has a guarantee: the dearest, as part of any sweep that has paid for it.

    Copies differ because a survey is recorded at the most that it may cost, and a run does not know of its sweep.
    """
    by_id: dict[str, Charge] = {}
    for charge in filter(has_guarantee, charges):
        first = by_id.setdefault(charge.id, charge)
        if first is not charge:
            dearest = max(first, charge, key=lambda copy: (copy.epsilon, copy.delta))
            by_id[charge.id] = dearest.model_copy(update={"part_of": first.part_of or charge.part_of})
    return list(by_id.values())


def amount_of(charges: Sequence[Charge]) -> Amount | None:
    """Returns the total of charges that each have a guarantee, or None if they protect different units."""
    try:
        cost = total_cost(charges)
    except TrainingError:
        return None
    return Amount(cost.epsilon or 0.0, cost.delta or 0.0)


def fits(total: Amount, cap: Cap) -> bool:
    """Returns whether a total is within the cap. A δ of 1 guarantees nothing, so it fits no cap."""
    limits = zip(total, (cap.epsilon, cap.delta), strict=True)
    is_within = all(limit is None or spent <= limit * (1 + _ROUNDING_ALLOWANCE) for spent, limit in limits)
    return is_within and total.delta < 1


def left_under(cap: Cap, total: Amount) -> Cap:
    """Returns what may still be spent, rounded down to the four digits that a message shows."""

    def left(limit: float | None, spent: float) -> float | None:
        if limit is None:
            return None
        exact = max(0.0, limit * (1 + _ROUNDING_ALLOWANCE / 2) - spent)
        is_rounding_error = exact < limit * _ROUNDING_ALLOWANCE
        return 0.0 if is_rounding_error else float(Context(prec=4, rounding=ROUND_FLOOR).create_decimal(exact))

    return Cap(epsilon=left(cap.epsilon, total.epsilon), delta=left(cap.delta, total.delta))


def describe_limits(cap: Cap) -> str:
    """Returns the limits that a cap has, as in "ε = 10, δ = 1e-05"."""
    limits = {"ε": cap.epsilon, "δ": cap.delta}
    return ", ".join(f"{name} = {limit:.15g}" for name, limit in limits.items() if limit is not None)


def _charges_in(spend: Spend) -> list[Charge]:
    return [Charge.model_validate(charge) for charge in spend.charges]
