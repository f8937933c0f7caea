"""What a job read, dropped and wrote. Workers each report a part, and the parts add up in any order."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel, Field

from pipelines.dataset.manifest import BadRecord, Shard
from pipelines.records.record import MALFORMED, Dropped

MALFORMED_LISTED = 1000
TALLY_FILE = "tally.json"


class Tally(BaseModel):
    read: int = 0
    kept: int = 0
    dropped: Counter[str] = Field(default_factory=Counter)
    malformed: list[BadRecord] = []
    capped: Counter[str] = Field(default_factory=Counter)
    lane_bytes: Counter[str] = Field(default_factory=Counter)
    features: Counter[str] = Field(default_factory=Counter)  # the examples written with each optional one
    shards: dict[str, list[Shard]] = {}
    erased: set[str] = set()  # the hashes of the excluded users who were met; never published
    not_covered: set[str] = set()
    # Bad input travels as data: a runner would retry an exception, and bury it in its own.
    error: str | None = None

    def drop(self, result: Dropped, file: str = "") -> None:
        self.read += result.rows
        self.dropped[result.reason] += result.rows
        if result.reason == MALFORMED:
            self.malformed.append(BadRecord(file=result.file or file, line=result.line, problem=result.problem))
            if len(self.malformed) > 2 * MALFORMED_LISTED:
                self.malformed = _first(self.malformed)

    def failure(self, max_bad_share: float) -> str | None:
        """Why nothing should be written, if so."""
        if self.error:
            return self.error
        if (bad := self.dropped[MALFORMED]) and bad / self.read > max_bad_share:
            places = "; ".join(f"{row.file}, line {row.line}: {row.problem}" for row in self.malformed[:3])
            return (
                f"{bad:,} of {self.read:,} records are malformed, more than --max-bad-share "
                f"{max_bad_share:g} allows. First: {places}. Fix them, or raise --max-bad-share."
            )
        return None


def _first(rows: list[BadRecord]) -> list[BadRecord]:
    return sorted(rows, key=lambda row: (row.file, row.line, row.problem))[:MALFORMED_LISTED]


def add_up(parts: Iterable[Tally]) -> Tally:
    total = Tally()
    for part in parts:
        total.read += part.read
        total.kept += part.kept
        total.dropped += part.dropped
        total.capped += part.capped
        total.lane_bytes += part.lane_bytes
        total.features += part.features
        total.erased |= part.erased
        total.not_covered |= part.not_covered
        if part.malformed:
            total.malformed = _first(total.malformed + part.malformed)
        for split, shards in part.shards.items():
            total.shards.setdefault(split, []).extend(shards)
        # Among errors that differ only in their line, the shortest has the lowest.
        errors = filter(None, (total.error, part.error))
        total.error = min(errors, key=lambda error: (len(error), error), default=None)
    return total
