"""Treats a zip archive as a folder, whose files have paths such as `export.zip/general/2024-01-01.json`.

They are streamed from the archive. No name inside an archive is ever used to write a file.

An archive that lies beside its unpacked copy is read as well as that copy.
"""

import contextlib
import errno
import functools
import os
import re
import stat
import weakref
import zipfile
from collections.abc import Iterator
from typing import IO, Any, cast

from upath import UPath
from upath.extensions import ProxyUPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.dataset.file_operations import is_file

_END_OF_ZIP_NAME = re.compile(r"\.zip(?=/|$)", re.IGNORECASE)
_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_UNPACK_REMEDY = "Unpack it yourself and give the result."


class PathInZip(ProxyUPath):
    """A path that leads into a zip archive. It can be listed and read as any other, and sent to a worker.

    It overrides only what the readers use. A path that is derived from it, and lies outside the archive, still works.
    """

    __slots__ = ()

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        archive, name = self._look_up()
        return name in archive.members if archive else super().is_file()

    def is_dir(self) -> bool:
        archive, name = self._look_up()
        return name in archive.folders if archive else super().is_dir()

    def iterdir(self) -> Iterator[Any]:
        archive, name = self._look_up()
        return (self / child for child in sorted(archive.folders[name])) if archive else super().iterdir()

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        """Returns a result that holds only the file's size, once unpacked."""
        archive, name = self._look_up()
        if not archive:
            return super().stat()
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, archive.member(name).file_size, 0, 0, 0))

    def open(self, mode: str = "rb", *args: Any, **options: Any) -> Any:
        archive, name = self._look_up()
        return archive.open(name) if archive else super().open(mode, *args, **options)

    def read_bytes(self) -> bytes:
        with self.open("rb") as stream:
            return stream.read()

    def _look_up(self) -> tuple["_ZipArchive | None", str]:
        """Returns the archive that the path leads into, if any, and the path's name within it."""
        file, name = _split_at_zip(str(self))
        return (_open_archive(file, file.fs.ukey(file.path)), name) if file else (None, "")


def enter_zip(path: UPath) -> UPath:
    """Returns the path as a `PathInZip` if it is a zip archive or leads into one, and otherwise as it is."""
    archive, _ = _split_at_zip(str(path))
    return cast(UPath, PathInZip(str(path))) if archive else path


def is_zip(file: UPath) -> bool:
    """Returns whether the file is named as a zip archive."""
    return file.name.lower().endswith(".zip")


def stored_file(file: UPath) -> UPath:
    """Returns the file on a disk or in a bucket that holds this one: its zip archive, or else itself."""
    archive = _split_at_zip(str(file))[0] if isinstance(file, PathInZip) else None
    return archive or file


def _split_at_zip(path: str) -> tuple[UPath | None, str]:
    """Returns the outermost zip archive on the path, if there is one, and the rest of the path."""
    for match in _END_OF_ZIP_NAME.finditer(path):
        archive = UPath(path[: match.end()])
        if is_file(archive):
            return archive, path[match.end() :].strip("/")
    return None, ""


class _ZipArchive:
    """An open archive with its table of contents. Threads may share it."""

    def __init__(self, file: UPath) -> None:
        self._file = file
        self._zip = _open_zip(file)
        self.members: dict[str, zipfile.ZipInfo] = {}  # the files, by their names within the archive
        self.folders: dict[str, set[str]] = {"": set()}  # the names of each folder's children
        for member in self._zip.infolist():
            if not member.filename.endswith(("/", "\\")):
                self._add(member)
        if self.members.keys() & self.folders.keys():
            raise self._repeated_name_error()

    def _add(self, member: zipfile.ZipInfo) -> None:
        # Some Windows programs divide folders with backslashes. Without `..`, every path stays under the archive's.
        parts = [printable(part) for part in re.split(r"[/\\]", _name_of(member)) if part not in ("", ".", "..")]
        if self.members.setdefault("/".join(parts), member) is not member:
            raise self._repeated_name_error()
        for depth, part in enumerate(parts):
            self.folders.setdefault("/".join(parts[:depth]), set()).add(part)

    def _repeated_name_error(self) -> DataError:
        return DataError(f"{self._file} holds two files of one name. Unpack it, and give the files that you mean.")

    def member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise FileNotFoundError(f"{self._file}/{name}")
        return self.members[name]

    def open(self, name: str) -> IO[bytes]:
        member = self.member(name)
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise DataError(f"{self._file} needs a password. {_UNPACK_REMEDY}")
        if member.header_offset < 0:
            raise _damaged_error(self._file, "a file starts before the archive does")
        try:
            return self._zip.open(member)
        except NotImplementedError as error:
            raise DataError(f"{self._file} is packed in a way that is not read ({error}). {_UNPACK_REMEDY}") from None
        except (zipfile.BadZipFile, UnicodeError) as error:
            raise _damaged_error(self._file, error) from None


def _name_of(member: zipfile.ZipInfo) -> str:
    """Returns a file's name in the archive. Some programs write it in UTF-8 without the flag that says so.

    A name can be data, as that of a mailbox's trash folder is.
    """
    if not member.flag_bits & _UTF8_NAME_FLAG:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


@functools.lru_cache(maxsize=4)
def _open_archive(file: UPath, version: str) -> _ZipArchive:
    """Opens an archive. The latest stay open, since one of mail may have a million files to list.

    `version` is only part of the cache's key, so that a file that has changed is opened again.
    """
    return _ZipArchive(file)


def _open_zip(file: UPath) -> zipfile.ZipFile:
    try:
        stream = file.open("rb")
    except PermissionError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the file and who may read it.") from None
    try:
        opened = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        stream.close()
        raise_if_storage_failed(error)
        raise _damaged_error(file, error) from None
    weakref.finalize(opened, stream.close)
    return opened


def raise_if_storage_failed(error: BaseException) -> None:
    """Raises the failure of a disk or a bucket, if one lies behind an error that `zipfile` raised.

    The library reports any failure to read an archive's end as "not a zip file". And a damaged offset makes it seek to
    before the file's start, which is no failure of the disk.
    """
    cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
    if cause and is_storage_failure(cause) and getattr(cause, "errno", None) != errno.EINVAL:
        raise cause from None


def _damaged_error(file: UPath, problem: object) -> DataError:
    return DataError(
        f"{file} is truncated, damaged or not a zip archive ({printable(str(problem))[:200]}). Download it again."
    )
