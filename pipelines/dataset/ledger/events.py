"""The events that a ledger records, and the state that follows from them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from pipelines.dataset.errors import DataError


class LedgerError(DataError):
    """A ledger is missing or damaged, or its cap refuses a job."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Cap(_Stored):
    """The most that may be spent in all. None sets no limit."""

    epsilon: float | None = None
    delta: float | None = None


class Creation(_Stored):
    """The first event of every ledger."""

    kind: Literal["creation"] = "creation"
    # A random value, by which a dataset tells its ledger from a later one at the same path.
    id: str


class CapChange(_Stored):
    """The cap is set, changed or removed."""

    kind: Literal["cap"] = "cap"
    cap: Cap | None
    reason: str | None = None


class Spend(_Stored):
    """A job is about to use the data, or an earlier one is imported."""

    kind: Literal["spend"] = "spend"
    # The command, such as "train", and where it writes.
    job: str
    path: str
    # Where its release is or will be, if it makes one.
    release: str | None = None
    # The dataset that it reads. That of an imported release is not known.
    dataset: str | None = None
    fingerprint: str | None = None
    # All that its output costs, as privacy.json lists it. The last charge is the job's own.
    charges: tuple[dict[str, Any], ...]
    # Whether its owner has declared that it will not be published.
    experiment: bool = False
    imported: bool = False


class ExperimentMark(_Stored):
    """The owner declares, after the fact, that a job without a guarantee will not be published."""

    kind: Literal["experiment"] = "experiment"
    # The job's place among the ledger's spends, from 1.
    entry: int


Event = Annotated[Creation | CapChange | Spend | ExperimentMark, Field(discriminator="kind")]
_Event = TypeVar("_Event", Creation, CapChange, Spend, ExperimentMark)


class LedgerRecord(_Stored):
    """One event, with its time and its place in the chain."""

    time: datetime
    # The checksum of the record before it.
    previous: str | None
    event: Event


@dataclass(frozen=True)
class History:
    """All that a ledger has recorded, oldest first."""

    records: tuple[LedgerRecord, ...]
    last_checksum: str

    @property
    def id(self) -> str:
        """The value that tells this ledger from any other."""
        return self.events(Creation)[0][1].id

    @property
    def cap(self) -> Cap | None:
        """The cap that is in force."""
        changes = self.events(CapChange)
        return changes[-1][1].cap if changes else None

    def events(self, kind: type[_Event]) -> list[tuple[datetime, _Event]]:
        """Returns the events of one kind, each with its time."""
        return [(record.time, record.event) for record in self.records if isinstance(record.event, kind)]
