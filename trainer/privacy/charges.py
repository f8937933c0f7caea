"""What a model has cost in privacy: a *charge* for each use of the data, and their total.

Guarantee: the total is an upper bound for publishing everything that the charges paid for, even if each use was
chosen after seeing the results of those before it.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from accounting import (
    Mechanism,
    Query,
    composed_epsilon,
    epsilon_of,
    epsilon_of_queries,
    joint_epsilon,
    noise_draws_needed,
)
from pipelines.dataset import EXAMPLE_UNIT
from trainer.config import Level
from trainer.errors import TrainingError

# A ledger asks again for each of its charges whenever it is added up.
_draws_needed = functools.lru_cache(maxsize=4096)(noise_draws_needed)
# The optional fields that each kind of charge must have. It may have none of the others.
_FIELDS_OF_KIND = {
    "training": {"unit", "mechanism", "epsilon", "delta"},
    "score": {"unit", "mechanism", "epsilon", "delta"},
    "votes": {"unit", "mechanism", "epsilon", "delta"},
    "planning": {"unit", "queries", "epsilon", "delta"},
    "sweep": {"unit", "mechanisms", "epsilon", "delta"},
    "non_private": {"unit"},
    "public": set(),
}


class Charge(BaseModel):
    """One use of data. Training on `public` data costs nothing, and `non_private` training voids the guarantee.

    A `sweep` pays at once for several runs, or for their scores, which were all fixed before any of them began. The
    `votes` are the users' noisy histograms, by which synthetic texts are chosen.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    id: str
    kind: Literal["training", "score", "votes", "planning", "sweep", "non_private", "public"]
    # The privacy unit, which is what one user is: "customer account", for example.
    unit: str | None = None
    mechanism: Mechanism | None = None
    queries: tuple[Query, ...] | None = None
    epsilon: float | None = None
    delta: float | None = None
    fixed_seed: bool = False
    # In an ancestor's charge, the SHA-256 of the weights that it released.
    weights: str | None = None
    # In a score's charge, the id of a training charge that falls on other users. No user then pays for both.
    # In the charge for a sweep's scores, it is the id of the charge for that sweep's runs.
    apart_from: str | None = None
    # In a sweep's charge, the mechanism of each run or score that it pays for.
    mechanisms: tuple[Mechanism, ...] | None = Field(default=None, min_length=1, exclude_if=lambda value: value is None)
    # In the charge of such a run or score, the id of the sweep's charge. Beside that one, this one adds nothing.
    part_of: str | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_fields_fit_the_kind(self) -> Self:
        optional_fields = set().union(*_FIELDS_OF_KIND.values())
        present = {name for name in optional_fields if getattr(self, name) is not None}
        if present != _FIELDS_OF_KIND[self.kind]:
            raise ValueError(f"the fields do not fit a charge of kind {self.kind}")
        if self.apart_from and self.kind not in ("score", "sweep"):
            raise ValueError("only a score can fall on other users than training does")
        if self.part_of and not self.mechanism:
            raise ValueError("only training or a score can be part of a sweep")
        if self.kind == "planning" and self.delta != 0:
            raise ValueError("planning has a δ of 0")
        return self

    @property
    def all_mechanisms(self) -> tuple[Mechanism, ...]:
        """The mechanisms that it pays for: its one, a sweep's many, or none."""
        return (self.mechanism,) if self.mechanism else self.mechanisms or ()

    def recomputed_epsilon(self) -> float | None:
        """Returns the ε that follows from the mechanism or the queries, whatever the charge states."""
        if self.mechanism and self.delta is not None:
            return epsilon_of(self.mechanism, self.delta)
        if self.mechanisms and self.delta is not None:
            return joint_epsilon(self.mechanisms, self.delta)
        if self.queries is not None:
            return epsilon_of_queries(self.queries)
        return None


class Cost(BaseModel):
    """The total of some charges. With a fixed seed there is no guarantee, and ε is what a secret one would give."""

    guarantee: bool
    why_no_guarantee: list[str]
    unit: str | None
    level: Level | None
    epsilon: float | None
    delta: float | None

    @property
    def neighbours(self) -> str:
        """The change to the dataset that the guarantee hides, in words."""
        return "add or remove " + ("one example" if self.level == "example" else "all the data of one user")


def level_of(privacy_unit: str | None) -> Level | None:
    """Returns whether a privacy unit is a user or a single example. Public data has neither."""
    if privacy_unit is None:
        return None
    return "example" if privacy_unit == EXAMPLE_UNIT else "user"


def total_cost(charges: Sequence[Charge]) -> Cost:
    """Returns the total of the charges. Each may have been chosen after seeing the earlier ones, so ε and δ add.

    There are two exceptions. A score that falls on other users than its training counts, with that training, as the
    larger of the two. And what a sweep's charge has paid for is not added again.
    """
    private = [charge for charge in charges if charge.epsilon is not None]
    non_private = [charge for charge in charges if charge.kind == "non_private"]
    _check_same_privacy_unit(private)
    alternatives = added_groups(private)
    epsilon = _sum_rounded_up(max(charge.epsilon or 0.0 for charge in either) for either in alternatives)
    delta = _sum_rounded_up(max(charge.delta or 0.0 for charge in either) for either in alternatives)

    flaws = []
    if non_private:
        flaws.append("It was trained without privacy on data that was not declared public.")
    if any(charge.fixed_seed for charge in charges):
        flaws.append("It was trained with a fixed seed, so anyone can compute its noise.")
    if not private and not non_private:
        flaws.append("It was trained on public data only, without privacy.")
    if any(_noise_falls_short(charge) for charge in private):
        flaws.append("Its noise is too small to hide a user who is sampled.")
    if delta >= 1:
        flaws.append("Its δ adds up to 1 or more.")

    is_bounded = bool(private) and not non_private
    privacy_unit = next((charge.unit for charge in private + non_private), None)
    return Cost(
        guarantee=not flaws,
        why_no_guarantee=flaws,
        unit=privacy_unit,
        level=level_of(privacy_unit),
        epsilon=epsilon if is_bounded else None,
        delta=delta if is_bounded else None,
    )


@functools.lru_cache(maxsize=4096)
def has_guarantee(charge: Charge) -> bool:
    """Returns whether this one use of the data has a guarantee, whatever came before it."""
    return total_cost([charge]).guarantee


def cost_after(charges: Sequence[Charge], steps: int) -> Cost:
    """Returns the total of a run's charges, had it stopped after this many of its steps. The last charge is its own."""
    return total_cost(charges_after(charges, steps))


def charges_after(charges: Sequence[Charge], steps: int) -> list[Charge]:
    """Returns the charges behind `cost_after`. The last has the ε of these steps, and still its whole mechanism."""
    *earlier, own = charges
    if not (own.mechanism and own.delta) or steps >= own.mechanism.steps:
        return list(charges)
    epsilon = composed_epsilon(own.mechanism.segments(steps), own.delta) if steps else 0.0
    # A run's own score comes just before its training in the list, and is taken only at the end.
    if earlier and earlier[-1].kind == "score":
        earlier.pop()
    return [*earlier, own.model_copy(update={"epsilon": epsilon})]


def added_groups(charges: Sequence[Charge]) -> list[list[Charge]]:
    """Returns the charges whose ε counts, in groups whose costs add.

    Any one user pays at most one charge of a group, which is a single charge, or a training and its score.
    """
    counted = _not_paid_by_a_sweep([charge for charge in charges if charge.epsilon is not None])
    groups = [[charge] for charge in counted if not charge.apart_from]
    unpaired_training = {group[0].id: group for group in groups if group[0].kind in ("training", "sweep")}
    for score in counted:
        if score.apart_from in unpaired_training:
            unpaired_training.pop(score.apart_from).append(score)
        elif score.apart_from:
            groups.append([score])
    return groups


def _not_paid_by_a_sweep(charges: Sequence[Charge]) -> list[Charge]:
    """Returns the charges without those that a sweep among them has paid for. Each of its mechanisms pays for one."""
    sweeps = {charge.id: charge for charge in charges if charge.mechanisms}
    unused = {sweep.id: collections.Counter(sweep.all_mechanisms) for sweep in sweeps.values()}
    counted = []
    for charge in charges:
        sweep = sweeps.get(charge.part_of or "")
        if sweep and charge.mechanism and unused[sweep.id][charge.mechanism]:
            unused[sweep.id][charge.mechanism] -= 1
        else:
            counted.append(charge)
    return counted


def _check_same_privacy_unit(private_charges: Iterable[Charge]) -> None:
    """Refuses charges that protect different things, since their ε cannot be added."""
    privacy_units = sorted({charge.unit for charge in private_charges if charge.unit})
    if len(privacy_units) > 1:
        raise TrainingError(
            f"The runs protect different units ({privacy_units[0]!r} and {privacy_units[1]!r}), so their ε cannot "
            "be added. If both mean the same people, prepare the datasets with the same --unit."
        )


def _noise_falls_short(charge: Charge) -> bool:
    """Returns whether a run's noise ends too soon for its δ (see `accounting.reach`)."""
    delta = charge.delta
    if not delta or charge.fixed_seed:
        return False
    return any(each.noise_draws < _draws_needed(each, delta) for each in set(charge.all_mechanisms))


def _sum_rounded_up(values: Iterable[float]) -> float:
    """Returns the least float that is not below the exact sum."""
    terms = list(values)
    total = math.fsum(terms)
    was_rounded_down = math.fsum([*terms, -total]) > 0
    return math.nextafter(total, math.inf) if was_rounded_down else total
