"""Finds the conversations in a table whose rows name no conversation, but the row that each replies to.

A reply may lie anywhere in the input, so one worker first reads the ids of all rows, and follows the replies in a
temporary SQLite database. That lies on disk, so memory does not grow with the input. It leaves a small file for each
part of the input, with the conversation of each row. The parts are then read by all workers, as any row per turn is.

A row that replies to nothing, to itself or to a missing message starts a conversation, and replies that form a circle
are malformed. Branches are merged in the order of --order-field, and at a tie a reply follows its message. Rows with
one id are copies. The job stops if they differ in their author, their text or the message that they reply to, and also
if there are replies and none finds its message.
"""

import contextlib
import hashlib
import itertools
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.file_operations import make_folder
from pipelines.formats.cells import BadRow, CellReader, CellValues
from pipelines.records.record import Dropped, Fragment, clean_text, malformed
from pipelines.sources.table.conversations import Turn
from pipelines.sources.table.readers import TablePart, TurnTableSource

REPLIES_NOT_COVERED = (
    "Conversations were put together from the message that each row replies to. So one person's rows can join or "
    "split another's conversations, and where they are missing, the answers to them may be kept for another customer."
)
_PLACE = struct.Struct("<qq")  # a row's conversation, and its depth: the number of replies from the first message
_NO_CONVERSATION = -1
_PLACES_PER_READ = 1 << 14
_CACHE_KIB = 16 << 10
_DIGEST_BYTES = 8

# A message starts a conversation if it replies to nothing, to itself, or to a message that is not in the input.
_FOLLOW_REPLIES = """
    CREATE TABLE places (id TEXT PRIMARY KEY, conversation INTEGER, depth INTEGER) WITHOUT ROWID;
    INSERT INTO places
    WITH RECURSIVE reached (id, conversation, depth) AS (
        SELECT id, number, 0 FROM messages WHERE parent IS NULL OR parent NOT IN (SELECT id FROM messages)
        UNION ALL
        SELECT messages.id, conversation, depth + 1 FROM reached JOIN messages ON messages.parent = reached.id
    )
    SELECT * FROM reached ORDER BY id;
"""
_FIRST_WITH_A_REUSED_ID = "SELECT min(number) FROM messages WHERE versions > 1"
_OTHER_MESSAGE_WITH_THAT_ID = f"""
    SELECT min(other.number) FROM rows AS first JOIN rows AS other ON other.id = first.id
    WHERE first.number = ({_FIRST_WITH_A_REUSED_ID}) AND other.digest != first.digest
"""


class _Link(NamedTuple):
    """A row's id, and what it takes to link it to the message that it replies to."""

    line: int
    id: str
    parent: str | None
    digest: bytes  # of its parent, author and text, which tell a copy of a message from another with the same id


class _ThreadedPart(NamedTuple):
    """A part of the input, with the file that holds a `_PLACE` for each of its rows."""

    file: UPath
    part: TablePart
    places: UPath


@dataclass(frozen=True)
class ReplyTableSource(TurnTableSource):
    """Reads a table in which each row is one turn, with an id and the id of the turn that it replies to."""

    def parts(self) -> list[Sequence[UPath]]:
        """Returns all the files as one part, since a reply and its message may lie in any two of them."""
        return [self.files]

    def check(self) -> None:
        """Reads the first row, so that a wrong field name fails at once."""
        next(super().read(self.files[0]), None)

    def unpack(self, part: Any, scratch: UPath) -> list[Any]:
        """Returns the files as ranges of rows, each with the conversations of its rows."""
        parts = [piece for file in part for piece in TurnTableSource.unpack(self, file, scratch)]
        make_folder(scratch)
        threaded = [_ThreadedPart(piece.file, piece, scratch / f"places-{n}") for n, piece in enumerate(parts)]
        with _temporary_database() as database:
            chains = _ReplyChains(database)
            row_counts = [chains.add(piece.file, self._read_rows(piece, self._read_link)) for piece in parts]
            chains.follow_replies()
            places = chains.places()
            for piece, row_count in zip(threaded, row_counts, strict=True):
                with piece.places.open("wb") as stream:
                    for place in itertools.islice(places, row_count):
                        stream.write(_PLACE.pack(*place))
        return threaded

    def read(self, part: Any) -> Iterator[Any]:
        """Yields each row as a fragment of the conversation that `unpack` found for it."""
        for result, place in itertools.zip_longest(super().read(part.part), _read_places(part.places)):
            if result is None or place is None:
                raise DataError(f"{part.file} changed while it was being read. Run the job again.")
            if isinstance(result, Dropped):
                yield result
                continue
            turn = Turn._make(result.value)
            conversation, depth = place
            if conversation == _NO_CONVERSATION:
                yield malformed(turn.line, "the replies above this row go round in a circle")
            else:
                yield Fragment(str(conversation), tuple(turn._replace(conversation=str(conversation), depth=depth)))

    def _read_conversation(self, cells: CellReader, row: Mapping[str, CellValues]) -> str:
        """Returns the row's own id, which `read` replaces. A row that gave `unpack` no link is malformed here too."""
        return self._read_ids(cells, row)[0]

    def _read_ids(self, cells: CellReader, row: Mapping[str, CellValues]) -> tuple[str, str | None]:
        """Returns the row's own id, and that of the message which it replies to, if any."""
        own_id = self._read_exact_id(cells, "id", row)
        if own_id is None:
            raise BadRow(f"{self.fields['id'].name!r} holds no id")
        parent = self._read_exact_id(cells, "reply", row)
        return own_id, None if parent == own_id else parent

    def _read_link(self, cells: CellReader, row: Mapping[str, CellValues], file: str, line: int) -> _Link:
        own_id, parent = self._read_ids(cells, row)
        author = text = None
        with contextlib.suppress(BadRow):  # a malformed row still holds its chain together
            author = cells.id(self.fields["user"], row["user"]) if "user" in row else None
            text = clean_text(self._read_text(cells, row))
        digest = hashlib.blake2b(repr((parent, author, text)).encode(), digest_size=_DIGEST_BYTES).digest()
        return _Link(line, own_id, parent, digest)


class _ReplyChains:
    """The links between all rows of the input, which are numbered in the order that they are added."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._files: list[UPath] = []
        database.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, file, line, id TEXT, parent TEXT, digest)")

    def add(self, file: UPath, links: Iterable[_Link | Dropped]) -> int:
        """Adds the rows of a part of the file, and returns how many they are. A dropped row has no id."""
        file_number = len(self._files)
        self._files.append(file)
        rows = ((file_number, *(link if isinstance(link, _Link) else (link.line, None, None, None))) for link in links)
        return self._database.executemany("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?)", rows).rowcount

    def follow_replies(self) -> None:
        """Finds the conversation of each message. Raises DataError if the ids do not make chains."""
        # Rows with one id must be copies of one message, as where two exports overlap.
        self._database.executescript("""
            CREATE TABLE messages (id TEXT PRIMARY KEY, parent TEXT, number INTEGER, versions INTEGER) WITHOUT ROWID;
            INSERT INTO messages
            SELECT id, max(parent), min(number), count(DISTINCT digest) FROM rows
            WHERE id IS NOT NULL GROUP BY id;
            CREATE INDEX replies ON messages (parent);
        """)
        if place := self._first_row(_FIRST_WITH_A_REUSED_ID):
            raise DataError(
                f"{place} and {self._first_row(_OTHER_MESSAGE_WITH_THAT_ID)}: two different messages have the same id, "
                "so a reply to it could join either. Name a field that differs for every message with --id-field. If "
                "the ids start again in each file, put the file's name before them, in that field and in "
                "--reply-field. If these are two versions of one message, remove one."
            )
        self._database.executescript(_FOLLOW_REPLIES)
        finds_a_reply = self._database.execute("SELECT 1 FROM places WHERE depth > 0 LIMIT 1").fetchone()
        if not finds_a_reply and (place := self._first_row("SELECT min(number) FROM rows WHERE parent IS NOT NULL")):
            raise DataError(
                f"{place}: neither this row nor any other replies to a message that is in the input. "
                "Check that --id-field and --reply-field name the right fields, and that both spell ids the same way."
            )

    def _first_row(self, query: str) -> str | None:
        """Returns the file and the line of the row whose number the query gives, or None if it gives none."""
        row = self._database.execute(f"SELECT file, line FROM rows WHERE number = ({query})").fetchone()
        return f"{self._files[row[0]]}, line {row[1]}" if row else None

    def places(self) -> Iterator[tuple[int, int]]:
        """Yields the conversation and the depth of every row, in order."""
        return self._database.execute(
            "SELECT ifnull(conversation, ?), ifnull(depth, 0) FROM rows LEFT JOIN places USING (id) ORDER BY number",
            [_NO_CONVERSATION],
        )


@contextlib.contextmanager
def _temporary_database() -> Iterator[sqlite3.Connection]:
    """Opens a database in a file without a name, which is gone once it is closed or the process dies."""
    with contextlib.closing(sqlite3.connect("")) as database:
        database.executescript(f"PRAGMA temp_store=FILE; PRAGMA journal_mode=OFF; PRAGMA cache_size=-{_CACHE_KIB};")
        try:
            yield database
        except sqlite3.OperationalError as error:
            raise DataError(
                f"Cannot follow the replies in the folder for temporary files: {error}. "
                "Set TMPDIR to a folder with room for 200 bytes a row."
            ) from None


def _read_places(file: UPath) -> Iterator[tuple[int, int]]:
    with file.open("rb") as stream:
        while data := stream.read(_PLACE.size * _PLACES_PER_READ):
            yield from _PLACE.iter_unpack(data)
