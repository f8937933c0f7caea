"""Unpacks compressed inputs into the job's scratch folder, where several workers can share them."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, cast

import py7zr
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.dataset.file_operations import make_folder
from pipelines.formats.containers.compression import DAMAGE_ERRORS
from pipelines.formats.containers.zip_files import stored_file
from pipelines.formats.inputs import compression_of, is_packed, open_bytes

# The limit on unpacked size over packed size. Posts pack to about a sixth, and a table of votes to a twentieth.
MAX_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 64 << 20  # any file may unpack to this size, whatever its ratio
_CHUNK_BYTES = 1 << 20
_DAMAGE_ERRORS = (py7zr.exceptions.ArchiveError, py7zr.exceptions.AbsolutePathError, EOFError, *DAMAGE_ERRORS)


class PackedFile(NamedTuple):
    """An input that may need unpacking: a file as the user gave it, or one member of a 7z archive."""

    file: UPath
    member: str | None = None

    @property
    def path(self) -> UPath:
        """Returns the path that names this input, treating an archive as a folder that holds its members."""
        if self.member is None:
            return self.file
        return self.file / printable(self.member).lstrip("/")

    @property
    def is_plain(self) -> bool:
        """Returns whether the input can be read as it is, being neither compressed nor in an archive."""
        return self.member is None and not is_packed(self.file)


def list_members(archive: UPath) -> list[PackedFile]:
    """Lists the files in a 7z archive, sorted by name. Refuses an archive that expands too far or repeats a name."""
    with _explain_errors(archive), open_bytes(archive, lambda: 1) as stream, py7zr.SevenZipFile(stream) as opened:
        entries = [entry for entry in opened.list() if not entry.is_directory]
    _check_expansion(archive, sum(entry.uncompressed for entry in entries), archive.stat().st_size)
    names = sorted(entry.filename for entry in entries)
    if len(set(names)) < len(names):
        raise DataError(f"{archive} holds two files of one name. Unpack it, and give the files that you mean.")
    return [PackedFile(archive, name) for name in names]


def unpack(packed: PackedFile, scratch: UPath, check_start: Callable[[bytes], object]) -> UPath:
    """Returns a plain file with the input's contents: the input itself, or an unpacked copy under `scratch`.

    `check_start` is called with the first bytes of a copy, so that it can refuse a wrong file at once.
    """
    if packed.is_plain:
        return packed.file
    with _explain_errors(packed.file), packed.file.open("rb") as compressed:
        target = scratch_file(scratch, str(packed.path))
        with target.open("wb") as stream:
            writer = _CheckedWriter(packed.file, stream, check_start)
            if packed.member is None:
                compression = compression_of(packed.file)  # a file in a zip archive may have none of its own
                with compression.open(compressed) if compression else compressed as decompressed:
                    shutil.copyfileobj(decompressed, writer, _CHUNK_BYTES)
            else:
                with py7zr.SevenZipFile(compressed) as archive:
                    archive.extract(targets=[packed.member], factory=writer)
    return target


def scratch_file(scratch: UPath, name: str) -> UPath:
    """Returns the path for `name` in the scratch folder, and creates the folder.

    The file is named by a hash, so that a name inside an archive never becomes a path.
    """
    make_folder(scratch)
    return scratch / hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]


class _CheckedWriter(py7zr.io.NullIO, py7zr.io.WriterFactory):
    """Writes unpacked bytes to a stream, checking how they start and how many there are.

    py7zr wants a factory of writers, so this is also a factory that returns itself.
    """

    def __init__(self, packed_file: UPath, stream: IO[bytes], check_start: Callable[[bytes], object]) -> None:
        self._packed_file = packed_file
        self._stream = stream
        self._check_start = check_start
        self._packed_bytes = stored_file(packed_file).stat().st_size
        self._written_bytes = 0

    def create(self, filename: str) -> "_CheckedWriter":
        return self

    def write(self, data: bytes | bytearray) -> int:
        if not self._written_bytes:
            self._check_start(bytes(data[:_CHUNK_BYTES]))
        self._written_bytes += len(data)
        _check_expansion(self._packed_file, self._written_bytes, self._packed_bytes)
        return self._stream.write(cast(bytes, data))


def _check_expansion(file: UPath, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes):
        raise DataError(
            f"{file} unpacks to over the limit of {MAX_EXPANSION} times its size. "
            "If that is as it should be, unpack it yourself and give the result."
        )


@contextlib.contextmanager
def _explain_errors(file: UPath) -> Iterator[None]:
    """Turns a failure to unpack `file` into a DataError with a remedy."""
    try:
        yield
    except py7zr.PasswordRequired:
        raise DataError(f"{file} needs a password. Unpack it yourself and give the result.") from None
    except _DAMAGE_ERRORS as error:
        if is_storage_failure(error):
            raise  # the file may be fine, and a runner such as Dataflow tries again
        problem = printable(str(error))[:200] or type(error).__name__
        raise DataError(
            f"{file} is truncated, damaged or not what its name says ({problem}). Download it again."
        ) from None
