"""Stores an unfinished download in a hidden folder, on a disk or in a bucket, so that a later fetch can resume it."""

import abc
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.file_operations import make_folder, move_file, remove_tree
from pipelines.dataset.storage import is_local
from pipelines.fetching.remote import RemoteFile

CHUNK_BYTES = 1 << 20
PIECE_BYTES = 32 << 20
_MAX_MERGED_OBJECTS = 32  # Google Cloud Storage's limit for one request


def read_chunks(file: UPath) -> Iterator[bytes]:
    """Yields a stored file's bytes, a chunk at a time."""
    with file.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


class PartialFile(abc.ABC):
    """The bytes of a file that have arrived so far, kept as pieces in a folder of their own.

    A piece is named for the file's version and its own offset, so pieces of two versions are never joined.
    """

    def __init__(self, folder: UPath, file: RemoteFile) -> None:
        self._folder = folder
        version = f"{file.size} {file.digest or file.etag}"
        self._version = hashlib.sha256(version.encode()).hexdigest()[:16]

    def _piece_at(self, offset: int) -> UPath:
        return self._folder / f"{self._version}-{offset:015d}"

    def _piece_sizes(self) -> dict[str, int]:
        """Returns each piece's path and size, in order, up to the first gap."""
        self._folder.fs.invalidate_cache(self._folder.path)
        listing = self._folder.fs.find(self._folder.path, detail=True)
        sizes = {}
        offset = 0
        while piece := listing.pop(self._piece_at(offset).path, None):
            sizes[piece["name"]] = piece["size"]
            offset += piece["size"]
        return sizes

    def size(self) -> int:
        """Returns the number of bytes that have arrived."""
        return sum(self._piece_sizes().values())

    def read(self) -> Iterator[bytes]:
        """Yields the bytes that have arrived."""
        for path in self._piece_sizes():
            yield from read_chunks(self._folder / os.path.basename(path))

    def discard(self) -> None:
        """Deletes the folder, with the pieces of every version."""
        with contextlib.suppress(FileNotFoundError):
            remove_tree(self._folder)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other fetches from writing meanwhile, where that would do harm."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def append(self, offset: int, chunks: Iterable[bytes]) -> None:
        """Stores `chunks` after the `offset` bytes that have arrived."""

    @abc.abstractmethod
    def move_to(self, destination: UPath) -> None:
        """Turns the pieces into the file `destination`, which appears whole or not at all."""


class _PartialOnDisk(PartialFile):
    """A single piece that grows."""

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        make_folder(self._folder)
        with open(self._piece_at(0).path, "ab") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"Another fetch is writing to {self._folder}. Wait for it, or stop it.") from None
            yield

    def append(self, offset: int, chunks: Iterable[bytes]) -> None:
        with open(self._piece_at(0).path, "ab") as stream:
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())

    def move_to(self, destination: UPath) -> None:
        os.replace(self._piece_at(0).path, destination.path)


class _PartialInBucket(PartialFile):
    """An object for each piece, since objects cannot grow. Two fetches write the same pieces, so they need no lock."""

    def append(self, offset: int, chunks: Iterable[bytes]) -> None:
        buffer = bytearray()
        for chunk in chunks:
            buffer += chunk
            while len(buffer) >= PIECE_BYTES:
                self._piece_at(offset).write_bytes(bytes(buffer[:PIECE_BYTES]))
                del buffer[:PIECE_BYTES]
                offset += PIECE_BYTES
        if buffer or offset == 0:  # an empty file needs a piece too
            self._piece_at(offset).write_bytes(bytes(buffer))

    def move_to(self, destination: UPath) -> None:
        whole = self._folder / "whole"
        if destination.protocol in ("gs", "gcs"):  # this store joins objects itself, with no download
            pieces = list(self._piece_sizes())
            per_request = _MAX_MERGED_OBJECTS - 1
            for start in range(0, len(pieces), per_request):
                merged_so_far = [whole.path] if start else []
                destination.fs.merge(whole.path, merged_so_far + pieces[start : start + per_request])
        else:
            with whole.open("wb") as stream:
                for chunk in self.read():
                    stream.write(chunk)
        move_file(whole, destination)


def open_partial(folder: UPath, file: RemoteFile) -> PartialFile:
    """Returns the unfinished download of `file` in `folder`, which need not exist yet."""
    if is_local(folder):
        return _PartialOnDisk(folder, file)
    return _PartialInBucket(folder, file)
