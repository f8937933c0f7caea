"""Keeps a ledger as a folder of numbered files, one for each event. No event's file is ever changed.

A writer reads all the events, decides on its own, and creates the file with the next number. A disk and a bucket both
let only one writer create a file, and make it appear whole. The other writer reads again, and decides again. So two
jobs cannot both spend the last of a budget, and a job that is killed leaves no lock and no half-written event.

Each file has a checksum, and that of the file before it. One more file says how many there are at least. These reveal
damage and loss. They do not stop someone who sets out to rewrite the ledger.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from pydantic import ValidationError
from upath import UPath

from pipelines.dataset.errors import quoted
from pipelines.dataset.file_operations import is_file, make_folder
from pipelines.dataset.ledger.events import Creation, Event, History, LedgerError, LedgerRecord
from pipelines.dataset.manifest import hash_json
from pipelines.dataset.storage import CONCURRENT_REQUESTS, is_local

FORMAT_VERSION = 1

_RECORD_NAME = re.compile(r"(\d{6})\.json")
_COUNT_FILE = "count.json"


class LedgerLog:
    """The ledger in one folder, which need not exist yet."""

    def __init__(self, folder: UPath) -> None:
        self.folder = folder

    def exists(self) -> bool:
        """Returns whether the folder seems to hold a ledger, without checking it."""
        return is_file(self._file_of(1))

    def read(self) -> History | None:
        """Returns the ledger's history, or None if there is no ledger here. Raises LedgerError if it is damaged."""
        count = self._count_records()
        if not count:
            return None
        # By number and not from the listing, which may skip a file that another job creates meanwhile.
        files = [self._file_of(number) for number in range(1, count + 1)]
        with ThreadPoolExecutor(1 if is_local(self.folder) else CONCURRENT_REQUESTS) as pool:
            records, checksums = zip(*pool.map(self._read_record, files), strict=True)
        for file, record, previous in zip(files, records, (None, *checksums), strict=False):
            if record.previous != previous:
                raise self._damaged(file, "does not follow the file before it")
        return History(records, checksums[-1])

    def read_or_create(self) -> History:
        """Returns the ledger's history, after making an empty ledger if there is none."""
        while (history := self.read()) is None:
            make_folder(self.folder)
            self._write_next(None, Creation(id=secrets.token_hex(16)))
        return history

    def append(self, decide: Callable[[History], Event | None]) -> History:
        """Records the event that `decide` returns for the latest history, if any, and returns the history with it.

        `decide` is called again whenever another job has recorded something first. It may raise, to refuse.
        """
        while True:
            history = self.read()
            if history is None:
                raise LedgerError(f"The ledger {self.folder} is missing. Restore it from a backup.")
            event = decide(history)
            if event is None:
                return history
            if longer := self._write_next(history, event):
                return longer

    def _file_of(self, number: int) -> UPath:
        return self.folder / f"{number:06d}.json"

    def _count_records(self) -> int:
        """Returns how many records there should be: the highest number among the files, or the stored count."""
        self.folder.fs.invalidate_cache()
        if is_file(self.folder):
            raise LedgerError(
                f"{self.folder} is a file, and a ledger is a folder. Restore the ledger, or choose another path."
            )
        try:
            paths = self.folder.fs.ls(self.folder.path, detail=False)
        except FileNotFoundError:
            return 0
        # A bucket may list the folder itself. Hidden files are unfinished writes, or a file browser's.
        names = [os.path.basename(path) for path in paths if path.rstrip("/") != self.folder.path.rstrip("/")]
        names = sorted(name for name in names if not name.startswith("."))
        numbers = [int(match[1]) for match in map(_RECORD_NAME.fullmatch, names) if match]
        if _COUNT_FILE in names:
            numbers.append(self._read_stored_count())
        if names and not numbers:
            raise LedgerError(f"{self.folder} is not a ledger: it holds {quoted(names[0])}. Choose another path.")
        return max(numbers, default=0)

    def _read_stored_count(self) -> int:
        file = self.folder / _COUNT_FILE
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(file.fs.cat_file(file.path)):
                case {"records": int(count)} if 0 < count < 10**6:
                    return count
        raise self._damaged(file, "is damaged")

    def _read_record(self, file: UPath) -> tuple[LedgerRecord, str]:
        """Returns the record in a file, and its checksum."""
        try:
            fields = json.loads(file.fs.cat_file(file.path))
        except FileNotFoundError:
            raise self._damaged(file, "is missing") from None
        except (ValueError, RecursionError):
            raise self._damaged(file, "is not valid JSON") from None
        checksum = fields.pop("checksum", None) if isinstance(fields, dict) else None
        if checksum != hash_json(fields):
            raise self._damaged(file, "does not match its checksum")
        if fields.get("format_version", 0) > FORMAT_VERSION:
            raise LedgerError(
                f"{file} has format version {fields['format_version']}, which is newer. Upgrade usertune."
            )
        try:
            return LedgerRecord.model_validate(fields), checksum
        except ValidationError:
            raise self._damaged(file, "has missing or invalid fields") from None

    def _write_next(self, history: History | None, event: Event) -> History | None:
        """Returns the history with the event stored after it, or None if another job has taken that place."""
        now = datetime.now(UTC).replace(microsecond=0)
        record = LedgerRecord(time=now, previous=history.last_checksum if history else None, event=event)
        records = (*(history.records if history else ()), record)
        fields = {"format_version": FORMAT_VERSION, **record.model_dump(mode="json")}
        checksum = hash_json(fields)
        try:
            _create(self._file_of(len(records)), _as_json(fields | {"checksum": checksum}))
        except FileExistsError:
            return None
        # A slower job may put an older count back. That is harmless, since the count is only a lower limit.
        _replace(self.folder / _COUNT_FILE, _as_json({"records": len(records)}))
        return History(records, checksum)

    def _damaged(self, file: UPath, problem: str) -> LedgerError:
        return LedgerError(
            f"The ledger {self.folder} is damaged: {file.name} {problem}, so what has been spent is not known. Restore "
            "it from a backup. Or move it aside, and make a new one with `usertune ledger`, --import and --tie."
        )


def is_ledger_file(file: UPath) -> bool:
    """Returns whether a file is one of a ledger's own, and so holds nobody's text."""
    if not (_RECORD_NAME.fullmatch(file.name) or file.name == _COUNT_FILE):
        return False
    if not is_file(file.parent / _COUNT_FILE):
        return False
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        match json.loads(file.fs.cat_file((file.parent / "000001.json").path, 0, 1024)):
            case {"event": {"kind": "creation"}, "checksum": _}:
                return True
    return False


def _as_json(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def _create(file: UPath, content: bytes) -> None:
    """Makes a file appear whole, or raises FileExistsError."""
    if not is_local(file):
        file.fs.pipe_file(file.path, content, mode="create")
        return
    with _written_beside(file, content) as temporary:
        os.link(temporary, file.path)
    # The new name must outlast a power cut, since the job goes on to spend.
    folder = os.open(file.parent.path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _replace(file: UPath, content: bytes) -> None:
    """Replaces a file whole. Several jobs may do so at once."""
    if not is_local(file):
        file.fs.pipe_file(file.path, content)
        return
    with _written_beside(file, content) as temporary:
        os.replace(temporary, file.path)


@contextlib.contextmanager
def _written_beside(file: UPath, content: bytes) -> Iterator[str]:
    """Yields the path of a hidden file that has the content, in the same local folder, and then removes it."""
    temporary = os.path.join(file.parent.path, f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        yield temporary
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
