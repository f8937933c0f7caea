"""What a source yields for each input record: text with its owner, or the reason there is none."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset import DataError, Message
from pipelines.records.identity import normalise_id

MAX_RECORD_SIZE = 32 << 20  # several times the longest novel

MALFORMED = "malformed"
NO_OWNER = "no_owner"
BOT = "bot"
EMPTY = "empty"
EXCLUDED = "excluded_user"
NO_DATE = "no_date"
NO_LABEL = "no_label"
NO_REFERENCE = "no_reference"
DUPLICATE = "duplicate"
OVER_USER_CAP = "over_user_cap"


class Record(NamedTuple):
    user: str | None  # the normalised id; None in a public corpus
    text: str
    date: datetime | None = None  # in UTC
    url: str | None = None
    messages: tuple[Message, ...] | None = None
    split: str | None = None  # if the data comes split
    pieces: tuple[str, ...] | None = None  # the examples that the text is cut into, if not one
    rows: int = 1  # the input records that it stands for
    label: str | None = None
    fields: Mapping[str, str] | None = None
    split_key: str | None = None  # records that share it fall in one split, as the references of a table must


class Dropped(NamedTuple):
    reason: str
    line: int = 0
    problem: str = ""
    file: str = ""  # by default, the file of the part being read
    rows: int = 1


class Fragment(NamedTuple):
    """An input record that is only part of an example, as a turn is of a conversation."""

    key: str
    value: Any


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """One kind of input. It is pickled and sent to the workers.

    A part is a small picklable piece of work: a file, or an object with a `file`. However the input
    is cut into parts, the results must be the same. A part may have its own `not_covered`, for what only
    the file's content shows.
    """

    files: Sequence[UPath]
    options: dict[str, Any]  # the keywords that make this source again, as JSON values
    unit: str | None  # what one user is; None for a public corpus
    not_covered: tuple[str, ...] = ()  # what a release must disclose about how users were told apart
    comes_split: bool = False  # its records name their splits

    def parts(self) -> Iterable[Any]:
        """Runs where the job is launched, so it should read little."""
        return self.files

    def unpack(self, part: Any, scratch: UPath) -> Iterable[Any]:
        """The parts to read in place of this one. Runs on a worker, and for every part before any is read.

        It may scan the part for places to cut, or write under `scratch`, a folder that all workers share,
        that it must create, and that goes with the job.
        """
        return [part]

    @abstractmethod
    def read(self, part: Any) -> Iterator[Record | Dropped]:
        """Exactly one result per input record. Raises DataError if the file as a whole is bad."""

    def check(self) -> None:
        """A quick look before the job starts, so that a wrong field name fails at once."""
        for part in itertools.islice(self.parts(), 1):
            for result in itertools.islice(self.read(part), 20_000):
                if not isinstance(result, Dropped):
                    return

    def users_named(self, spelling: str) -> Iterable[str]:
        """Every `Record.user` that a line of --exclude-users may mean. Raises ValueError if it can mean none."""
        return filter(None, [normalise_id(spelling)])


class JoinedSource(Source):
    """A source whose `read` yields a `Fragment` in place of each `Record`."""

    @abstractmethod
    def join(self, values: Iterable[Any], excluded: Set[bytes]) -> Iterator[Record | Dropped]:
        """Takes all the fragments' values of some keys, in any order. The results' `rows` add up to their number.

        No fragment of a user whose hash is `excluded` may become part of another's record.
        """


def malformed(line: int, problem: str) -> Dropped:
    """`problem` is kept in the manifest, which an erasure does not clean. So it quotes nothing of the record."""
    return Dropped(MALFORMED, line, problem)


def clean(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0").strip()


def record(
    user: str | None,
    text: str,
    *,
    date: datetime | None = None,
    url: str | None = None,
    messages: tuple[Message, ...] | None = None,
    split: str | None = None,
    cut: Callable[[str], Iterable[str]] | None = None,
) -> Record | Dropped:
    """`cut` turns the cleaned text into several examples, such as its sentences."""
    text = clean(text)
    pieces = tuple(filter(None, cut(text))) if cut and text else None
    if not text or pieces == ():
        return Dropped(EMPTY)
    return Record(user, text, date, url or None, messages, split, pieces)


def truncated(file: UPath, line: int, sign: str) -> DataError:
    return DataError(f"{file}, line {line}: the file is truncated ({sign}). Download or export it again.")


def too_large(file: UPath, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}: a record is over the limit of {MAX_RECORD_SIZE >> 20} MiB. "
        "Cut it into several records, or close the quote if one was left open."
    )
