"""Counts what a job read, dropped and wrote. Each worker reports its own tallies, and they add up in any order."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel, Field

from pipelines.dataset.manifest import BadRecord, Shard
from pipelines.partitioning.contents import ContentTally
from pipelines.records.record import MALFORMED, Dropped

MAX_MALFORMED_LISTED = 1000
TALLY_FILE = "tally.json"


class Tally(BaseModel):
    """The counts and findings of a job, or of a part of one. The manifest is made from their sum."""

    read: int = 0  # input records
    kept: int = 0
    dropped: Counter[str] = Field(default_factory=Counter)  # by reason
    malformed: list[BadRecord] = []
    capped: Counter[str] = Field(default_factory=Counter)
    lane_bytes: Counter[str] = Field(default_factory=Counter)  # the bytes of examples in each lane (see `layout`)
    features: Counter[str] = Field(default_factory=Counter)  # for each optional feature, the examples written with it
    tool_calls: int = 0  # in the examples written
    contents: ContentTally = Field(default_factory=ContentTally)  # of the examples written
    shards: dict[str, list[Shard]] = {}  # by split
    erased: set[str] = set()  # the hashes, in hexadecimal, of the excluded users whom the job met; never published
    # The message about bad input travels as data: a runner would retry an exception, and then bury it in its own.
    error: str | None = None

    def count_dropped(self, dropped: Dropped, file: str = "") -> None:
        """Counts the rows as read and dropped. A malformed record is also listed, in `file` unless it names its own."""
        self.read += dropped.rows
        self.dropped[dropped.reason] += dropped.rows
        if dropped.reason == MALFORMED:
            self.malformed.append(BadRecord(file=dropped.file or file, line=dropped.line, problem=dropped.problem))
            if len(self.malformed) > 2 * MAX_MALFORMED_LISTED:
                self.malformed = _first_malformed(self.malformed)

    def failure_message(self, max_bad_share: float) -> str | None:
        """Returns why the job must fail and write nothing, or None if it may go on."""
        if self.error:
            return self.error
        malformed_count = self.dropped[MALFORMED]
        if malformed_count and malformed_count / self.read > max_bad_share:
            places = "; ".join(f"{record.file}, line {record.line}: {record.problem}" for record in self.malformed[:3])
            return (
                f"{malformed_count:,} of {self.read:,} records are malformed, more than --max-bad-share "
                f"{max_bad_share:g} allows. First: {places}. Fix them, or raise --max-bad-share."
            )
        return None


def _first_malformed(records: list[BadRecord]) -> list[BadRecord]:
    """Returns the first MAX_MALFORMED_LISTED records, in order of file and line."""
    return sorted(records, key=lambda record: (record.file, record.line, record.problem))[:MAX_MALFORMED_LISTED]


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    """Returns the sum of the tallies. Of several errors it keeps one, and the same one in any order."""
    total = Tally()
    for tally in tallies:
        total.read += tally.read
        total.kept += tally.kept
        total.dropped += tally.dropped
        total.capped += tally.capped
        total.lane_bytes += tally.lane_bytes
        total.features += tally.features
        total.tool_calls += tally.tool_calls
        total.contents.add(tally.contents)
        total.erased |= tally.erased
        if tally.malformed:
            total.malformed = _first_malformed(total.malformed + tally.malformed)
        for split, shards in tally.shards.items():
            total.shards.setdefault(split, []).extend(shards)
        # Among errors that differ only in their line number, ordering by length and then text finds the lowest line.
        errors = [error for error in (total.error, tally.error) if error]
        total.error = min(errors, key=lambda error: (len(error), error), default=None)
    return total
