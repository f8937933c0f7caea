"""Brings one file into a folder. It gets its name only once its size and hash have been checked.

A checked file also gets a receipt, which spares later fetches the check and the request to the server.
"""

import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError

import google_crc32c
import pydantic
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.file_operations import make_folder
from pipelines.dataset.storage import is_local
from pipelines.fetching import remote
from pipelines.fetching.partial import PartialFile, open_partial, read_chunks
from pipelines.fetching.publications import file_name
from pipelines.fetching.remote import RemoteFile

# Holds receipts and unfinished files. It is hidden, so that `prepare` and `decontaminate` skip it.
_STATE_FOLDER = ".fetch"
_RECEIPT = pydantic.TypeAdapter(RemoteFile)


@dataclasses.dataclass(frozen=True)
class FileStatus:
    """How much of one published file a folder holds."""

    file: RemoteFile
    missing_bytes: int = 0
    done: bool = False
    unchecked: bool = False  # a file of that name is there, and has no receipt


def file_status(url: str, folder: UPath, listed_size: int | None) -> FileStatus:
    """Returns the status of the file at `url`. `listed_size` is its size in the folder, or None if it is absent."""
    is_present = listed_size is not None
    receipt = _read_receipt(folder, file_name(url)) if is_present else None
    # A listing may give the size of a link, not that of its target.
    if receipt and (receipt.size == listed_size or receipt.size == (folder / receipt.name).stat().st_size):
        return FileStatus(receipt, done=True)
    file = remote.describe(url)
    if is_present and not receipt:
        return FileStatus(file, unchecked=True)
    return FileStatus(file, missing_bytes=max(0, file.size - _open_partial(folder, file).size()))


def _receipt_path(folder: UPath, name: str) -> UPath:
    return folder / _STATE_FOLDER / f"{name}.receipt"


def _read_receipt(folder: UPath, name: str) -> RemoteFile | None:
    try:
        return _RECEIPT.validate_json(_receipt_path(folder, name).read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):
        return None


def _write_receipt(folder: UPath, file: RemoteFile) -> None:
    path = _receipt_path(folder, file.name)
    if is_local(path):
        make_folder(path.parent)
    path.write_bytes(_RECEIPT.dump_json(file))


def _open_partial(folder: UPath, file: RemoteFile) -> PartialFile:
    return open_partial(folder / _STATE_FOLDER / f"{file.name}.partial", file)


class DownloadCheck:
    """Hashes and counts bytes as they pass, to compare them with what the server says of the file."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self.size = 0
        self._hash = (
            google_crc32c.Checksum()
            if file.algorithm == "crc32c"
            else hashlib.new(file.algorithm or "md5", usedforsecurity=False)
        )

    def update(self, chunk: bytes) -> None:
        """Takes in the file's next bytes."""
        self._hash.update(chunk)
        self.size += len(chunk)

    def passes(self) -> bool:
        """Returns whether the bytes have the published size, and the published hash if there is one."""
        return self.size == self._file.size and self._file.digest in (None, self._hash.digest().hex())


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Completes files in `folder`, from any number of threads, until `stop` is set."""

    folder: UPath
    report_bytes: Callable[[int], object]  # called with the size of each chunk that arrives
    stop: threading.Event

    def complete(self, status: FileStatus) -> None:
        """Downloads the rest of a file, or checks one that is there without a receipt, which is never replaced."""
        if status.unchecked:
            self._check_existing(status.file)
        else:
            self._download(status.file)

    def _check_existing(self, file: RemoteFile) -> None:
        path = self.folder / file.name
        if not self._start_check(file, read_chunks(path)).passes():
            raise DataError(f"{path} is not the file at {file.url}. Move it away, or choose another folder.")
        _write_receipt(self.folder, file)

    def _download(self, file: RemoteFile) -> None:
        partial = _open_partial(self.folder, file)
        with partial.lock():
            check = self._start_check(file, partial.read())
            partial.append(check.size, self._receive_rest(file, check))
            if not check.passes():
                partial.discard()
                raise DataError(
                    f"What came from {file.url} does not match its published {file.algorithm or 'size'}, "
                    "and was discarded. Run the same command again."
                )
            partial.move_to(self.folder / file.name)
            _write_receipt(self.folder, file)
            partial.discard()

    def _start_check(self, file: RemoteFile, stored_chunks: Iterable[bytes]) -> DownloadCheck:
        check = DownloadCheck(file)
        for chunk in self._until_stopped(stored_chunks):
            check.update(chunk)
        return check

    def _receive_rest(self, file: RemoteFile, check: DownloadCheck) -> Iterator[bytes]:
        """Yields the bytes that `check` has not seen yet, from the server, and passes them through it."""
        for chunk in self._until_stopped(remote.read(file, check.size, self.stop)):
            check.update(chunk)
            self.report_bytes(len(chunk))
            yield chunk

    def _until_stopped(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self.stop.is_set():
                raise CancelledError
            yield chunk
