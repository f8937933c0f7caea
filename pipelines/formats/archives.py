"""Unpacks compressed inputs into the job's scratch folder, where several workers can share them."""

import contextlib
import errno
import gzip
import hashlib
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, cast

import py7zr
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable
from pipelines.formats.inputs import open_bytes

MAX_EXPANSION = 200  # posts pack to about a sixth, and a table of votes to a twentieth
_ALWAYS_ALLOWED_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".lzma": lzma.open, ".xz": lzma.open}
_DAMAGE = (py7zr.exceptions.ArchiveError, py7zr.exceptions.AbsolutePathError, lzma.LZMAError, zlib.error, EOFError)


class Packed(NamedTuple):
    """A file as the user gave it, or a member of a 7z archive."""

    file: UPath
    member: str | None = None

    @property
    def path(self) -> UPath:
        """As if the archive were a folder."""
        return self.file if self.member is None else self.file / printable(self.member).lstrip("/")

    @property
    def is_plain(self) -> bool:
        return self.member is None and self.file.suffix.lower() not in _OPENERS


def members(archive: UPath) -> list[Packed]:
    with _explained(archive), open_bytes(archive, lambda: 1) as stream, py7zr.SevenZipFile(stream) as opened:
        entries = [entry for entry in opened.list() if not entry.is_directory]
    _check_expansion(archive, sum(entry.uncompressed for entry in entries), archive.stat().st_size)
    names = sorted(entry.filename for entry in entries)
    if len(set(names)) < len(names):
        raise DataError(f"{archive} holds two files of one name. Unpack it, and give the files that you mean.")
    return [Packed(archive, name) for name in names]


def unpack(packed: Packed, scratch: UPath, check_start: Callable[[bytes], object]) -> UPath:
    """A plain file with the same contents. `check_start` sees the first bytes, to refuse a wrong file at once."""
    if packed.is_plain:
        return packed.file
    with _explained(packed.file), packed.file.open("rb") as source:
        target = scratch_file(scratch, str(packed.path))
        with target.open("wb") as stream:
            sink = _Sink(packed.file, stream, check_start)
            if packed.member is None:
                with _OPENERS[packed.file.suffix.lower()](source) as unzipped:
                    shutil.copyfileobj(unzipped, sink, _CHUNK_BYTES)
            else:
                with py7zr.SevenZipFile(source) as opened:
                    opened.extract(targets=[packed.member], factory=sink)
    return target


def scratch_file(scratch: UPath, name: str) -> UPath:
    """Named by a hash, so that a name inside an archive never becomes a path."""
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch / hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]


class _Sink(py7zr.io.NullIO, py7zr.io.WriterFactory):
    """Passes unpacked bytes on to a stream. py7zr takes a factory of files, and this is its own."""

    def __init__(self, origin: UPath, stream: IO[bytes], check_start: Callable[[bytes], object]) -> None:
        self._origin, self._stream, self._check_start = origin, stream, check_start
        self._packed_bytes, self._written = origin.stat().st_size, 0

    def create(self, filename: str) -> "_Sink":
        return self

    def write(self, data: bytes | bytearray) -> int:
        if not self._written:
            self._check_start(bytes(data[:_CHUNK_BYTES]))
        self._written += len(data)
        _check_expansion(self._origin, self._written, self._packed_bytes)
        return self._stream.write(cast(bytes, data))


def _check_expansion(file: UPath, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes):
        raise DataError(
            f"{file} unpacks to over the limit of {MAX_EXPANSION} times its size. "
            "If that is as it should be, unpack it yourself and give the result."
        )


@contextlib.contextmanager
def _explained(file: UPath) -> Iterator[None]:
    try:
        yield
    except py7zr.PasswordRequired:
        raise DataError(f"{file} needs a password. Unpack it yourself and give the result.") from None
    except (*_DAMAGE, OSError) as error:
        code = getattr(error, "errno", None)  # bzip2 and gzip report damage as an OSError without one
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DataError(f"There is no room to unpack {file}. Choose an --out with more space.") from None
        if code in (errno.ENOENT, errno.EACCES):
            raise DataError(f"Cannot unpack {file}: {error}. Check the file and who may read it.") from None
        if code:
            raise  # the store's fault, not the file's
        problem = printable(str(error))[:200] or type(error).__name__
        raise DataError(
            f"{file} is truncated, damaged or not what its name says ({problem}). Download it again."
        ) from None
