"""privacy.json: what a release cost, as a list of charges that a stranger can account again."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator
from upath import UPath

from accounting import Mechanism, Query, epsilon_of, epsilon_of_queries, noise_draws_needed
from pipelines.dataset import EXAMPLE_UNIT
from trainer.errors import TrainingError
from trainer.files import read_versioned

FORMAT_VERSION = 1
FILE_NAME = "privacy.json"

_FIELDS = {
    "training": {"unit", "mechanism", "epsilon", "delta"},
    "planning": {"unit", "queries", "epsilon", "delta"},
    "non_private": {"unit"},
    "public": set(),
}


class Charge(BaseModel):
    """One use of data. `public` training costs nothing, and `non_private` training everything."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    id: str
    kind: Literal["training", "planning", "non_private", "public"]
    unit: str | None = None
    mechanism: Mechanism | None = None
    queries: tuple[Query, ...] | None = None
    epsilon: float | None = None
    delta: float | None = None
    fixed_seed: bool = False
    # In an ancestor's charge, the SHA-256 of the weights that it released.
    weights: str | None = None

    @model_validator(mode="after")
    def _fields_fit_the_kind(self) -> Self:
        given = {name for names in _FIELDS.values() for name in names if getattr(self, name) is not None}
        if given != _FIELDS[self.kind]:
            raise ValueError(f"the fields do not fit a charge of kind {self.kind}")
        if self.kind == "planning" and self.delta != 0:
            raise ValueError("planning has a δ of 0")
        return self

    def recomputed_epsilon(self) -> float | None:
        if self.mechanism and self.delta is not None:
            return epsilon_of(self.mechanism, self.delta)
        return None if self.queries is None else epsilon_of_queries(self.queries)


class Cost(BaseModel):
    """With a fixed seed, ε is what the run would have had with a secret one."""

    guarantee: bool
    why_no_guarantee: list[str]
    unit: str | None
    level: Literal["user", "example"] | None
    epsilon: float | None
    delta: float | None

    @property
    def neighbours(self) -> str:
        return "add or remove " + ("one example" if self.level == "example" else "all the data of one user")


class Statement(Cost):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    adjacency: str
    charges: list[Charge]
    not_covered: list[str]
    settings: dict[str, Any]
    files: dict[str, str]

    @property
    def lineage(self) -> list[Charge]:
        """The charges as a descendant inherits them."""
        own = [
            charge.model_copy(update={"weights": self.files.get("model.safetensors")}) for charge in self.charges[-1:]
        ]
        return [*self.charges[:-1], *own]


def total_cost(charges: Sequence[Charge]) -> Cost:
    """A run may have been chosen after seeing the ones before it, so their ε and δ add."""
    private = [charge for charge in charges if charge.kind in ("training", "planning")]
    units = sorted({charge.unit for charge in private if charge.unit})
    if len(units) > 1:
        raise TrainingError(
            f"The runs protect different units ({units[0]!r} and {units[1]!r}), so their ε cannot be added. "
            "If both mean the same people, prepare the datasets with the same --unit."
        )
    exposed = [charge for charge in charges if charge.kind == "non_private"]
    epsilon = _sum_up(charge.epsilon for charge in private)
    delta = _sum_up(charge.delta for charge in private)
    flaws = {
        "It was trained without privacy on data that was not declared public.": exposed,
        "It was trained with a fixed seed, so anyone can compute its noise.": any(c.fixed_seed for c in charges),
        "It was trained on public data only, without privacy.": not private and not exposed,
        "Its noise is too small to hide a user who is sampled.": any(map(_noise_falls_short, private)),
        "Its δ adds up to 1 or more.": delta >= 1,
    }
    accounted = bool(private) and not exposed
    unit = next((charge.unit for charge in private + exposed), None)
    return Cost(
        guarantee=not any(flaws.values()),
        why_no_guarantee=[flaw for flaw, present in flaws.items() if present],
        unit=unit,
        level=None if unit is None else "example" if unit == EXAMPLE_UNIT else "user",
        epsilon=epsilon if accounted else None,
        delta=delta if accounted else None,
    )


def _noise_falls_short(charge: Charge) -> bool:
    mechanism, delta = charge.mechanism, charge.delta
    if not (mechanism and delta) or charge.fixed_seed:
        return False
    return mechanism.noise_draws < noise_draws_needed(mechanism, delta)


def _sum_up(values: Iterable[float | None]) -> float:
    terms = [value or 0.0 for value in values]
    total = math.fsum(terms)
    return total if math.fsum([*terms, -total]) <= 0 else math.nextafter(total, math.inf)


def read_statement(release: UPath) -> Statement:
    return read_versioned(release / FILE_NAME, Statement, FORMAT_VERSION)
