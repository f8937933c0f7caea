"""Defines a source, and what it yields for each input record: text with its owner, or why the record is dropped."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset import DataError, Message
from pipelines.dataset.example import JsonObjects
from pipelines.records.identity import normalise_id

MAX_RECORD_SIZE = 32 << 20  # several times the longest novel
_MAX_RECORDS_CHECKED = 20_000

# Reasons for dropping a record, as the manifest names them.
MALFORMED = "malformed"
NO_OWNER = "no_owner"
BOT = "bot"
EMPTY = "empty"
EXCLUDED = "excluded_user"
NO_DATE = "no_date"
NO_LABEL = "no_label"
NO_REFERENCE = "no_reference"
DUPLICATE = "duplicate"
SHARED = "shared_conversation"
OVER_USER_CAP = "over_user_cap"


class Record(NamedTuple):
    """An input record that was read successfully: its text, the user who owns it, and what else is known of it."""

    user: str | None  # the normalised id; None in a public corpus
    text: str
    date: datetime | None = None  # in UTC
    url: str | None = None
    messages: tuple[Message, ...] | None = None
    split: str | None = None  # its split, if the data comes already split
    pieces: tuple[str, ...] | None = None  # the examples that the text is cut into; None if it stays whole
    rows: int = 1  # how many input records it stands for, as a conversation does for its turns
    label: str | None = None
    fields: Mapping[str, str] | None = None  # further values to store with the example, by name
    split_key: str | None = None  # records that share it fall in one split, as the references of a table must
    tools: JsonObjects | None = None  # a chat's tool definitions
    documents: JsonObjects | None = None


class Dropped(NamedTuple):
    """An input record that is left out of the dataset, and is counted in the manifest under its reason."""

    reason: str
    line: int = 0
    problem: str = ""  # what is wrong with a malformed record
    file: str = ""  # by default, the file of the part being read
    rows: int = 1  # how many input records it stands for


class Fragment(NamedTuple):
    """An input record that is only part of an example, as a turn is of a conversation."""

    key: str  # shared by the fragments of one example
    value: Any


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """A reader of one kind of input, such as tables or mail. It is pickled and sent to the workers.

    A source divides its work into parts. A part is small and picklable: a file, or an object with a `file`. However
    the input is cut into parts, the results must be the same. One user's record may stop the job, but must never
    change how another user's is read. `not_covered` must follow from the options alone, since a release shows it.
    """

    files: Sequence[UPath]
    options: dict[str, Any]  # the keywords that make this source again, as JSON values
    unit: str | None  # the privacy unit: what one user is, such as "registered domain"; None for a public corpus
    not_covered: tuple[str, ...] = ()  # sentences that a release must disclose about how users were told apart
    person_fields: tuple[str, ...] = ()  # the input's unread fields whose names suggest that they identify people
    comes_split: bool = False  # whether its records name their splits

    def parts(self) -> Iterable[Any]:
        """Returns the parts, by default one for each file. Runs where the job is launched, so it should read little."""
        return self.files

    def unpack(self, part: Any, scratch: UPath) -> Iterable[Any]:
        """Returns the parts to read in place of this one. Runs on a worker, and for every part before any is read.

        It may scan the part for places to cut, or write under `scratch`. All workers share that folder, which this
        method must create, and which is deleted with the job.
        """
        return [part]

    @abstractmethod
    def read(self, part: Any) -> Iterator[Record | Dropped]:
        """Yields exactly one result for each input record. Raises DataError if the file as a whole is bad."""

    def check(self) -> None:
        """Reads up to the first usable record before the job starts, so that a wrong field name fails at once."""
        for part in itertools.islice(self.parts(), 1):
            for result in itertools.islice(self.read(part), _MAX_RECORDS_CHECKED):
                if not isinstance(result, Dropped):
                    return

    def users_named(self, spelling: str) -> Iterable[str]:
        """Returns every `Record.user` that a line of --exclude-users may mean.

        A placeholder such as `NULL` gives none. Raises ValueError if the line cannot be read as an id.
        """
        user = normalise_id(spelling)
        return [user] if user else []


class JoinedSource(Source):
    """A source that builds an example from several input records. Its `read` yields `Fragment`s, not `Record`s."""

    @abstractmethod
    def join(self, values: Iterable[Any], excluded: Set[bytes]) -> Iterator[Record | Dropped]:
        """Joins fragments into records. `values` holds the values of all fragments of some keys, in any order.

        The results' `rows` must add up to the number of values. No fragment of a user whose hash is in `excluded`
        may become part of another user's record.
        """


def malformed(line: int, problem: str) -> Dropped:
    """Returns the result for a record that cannot be read.

    `problem` must quote nothing from the record. It is kept in the manifest, which erasing a user does not clean.
    """
    return Dropped(MALFORMED, line, problem)


def clean_text(text: str) -> str:
    """Returns the text with Unix line ends, and without trailing NULs or surrounding space."""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0").strip()


def make_record(
    user: str | None,
    text: str,
    *,
    date: datetime | None = None,
    url: str | None = None,
    messages: tuple[Message, ...] | None = None,
    split: str | None = None,
    cut: Callable[[str], Iterable[str]] | None = None,
) -> Record | Dropped:
    """Returns a Record of the cleaned text, or a Dropped if no text is left.

    `cut` turns the cleaned text into several examples, such as its sentences.
    """
    text = clean_text(text)
    if not text:
        return Dropped(EMPTY)
    pieces = None
    if cut:
        pieces = tuple(piece for piece in cut(text) if piece)
        if not pieces:
            return Dropped(EMPTY)
    return Record(user, text, date, url or None, messages, split, pieces)


def truncated_error(file: UPath, line: int, evidence: str) -> DataError:
    """Returns the error for a file that ends early. `evidence` says how that shows."""
    return DataError(f"{file}, line {line}: the file is truncated ({evidence}). Download or export it again.")


class RecordTooLarge(DataError):
    """A record of the input is over MAX_RECORD_SIZE."""


def too_large_error(file: UPath, line: int) -> DataError:
    """Returns the error for a record that is over MAX_RECORD_SIZE."""
    return RecordTooLarge(
        f"{file}, line {line}: a record is over the limit of {MAX_RECORD_SIZE >> 20} MiB. "
        "Cut it into several records, or close the quote if one was left open."
    )
