"""Opens a SQLite database for reading wherever it lies, fetching only the pages that a query needs."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import IO, Any

import apsw
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.storage import is_local

_BLOCK_BYTES = 4 << 20
_MAX_CACHED_BLOCKS = 16  # a scan goes back and forth between a table's leaves and its inner pages


class _ImmutableFile:
    """Presents a stream to SQLite as a file that never changes. SQLite fixes the names of the methods."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._size = size

    def xRead(self, amount: int, offset: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(amount)

    def xFileSize(self) -> int:
        return self._size

    def xSectorSize(self) -> int:
        return 4096

    def xDeviceCharacteristics(self) -> int:
        return apsw.SQLITE_IOCAP_IMMUTABLE

    def xFileControl(self, operation: int, pointer: int) -> bool:
        return False

    def xUnlock(self, level: int) -> None:
        pass

    def xClose(self) -> None:
        pass


class _SingleFileVfs(apsw.VFS):
    """A SQLite virtual file system in which every name opens the same file."""

    def __init__(self, name: str, file: _ImmutableFile) -> None:
        super().__init__(name, base="")
        self._file = file

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        return self._file


@contextlib.contextmanager
def open_database(file: UPath, name: UPath) -> Iterator[apsw.Connection]:
    """Opens a read-only connection to the database in `file`, which messages call `name`.

    Damage that a query meets inside the `with` block raises DataError.
    """
    with _open_for_random_access(file) as stream:
        vfs_name = uuid.uuid4().hex
        vfs = _SingleFileVfs(vfs_name, _ImmutableFile(stream, file.stat().st_size))
        try:
            connection = apsw.Connection("database", flags=apsw.SQLITE_OPEN_READONLY, vfs=vfs_name)
            with contextlib.closing(connection):
                yield connection
        except (apsw.CorruptError, apsw.NotADBError, apsw.CantOpenError) as error:
            raise DataError(f"{name} is truncated, damaged or not SQLite ({error}). Download it again.") from None
        finally:
            vfs.unregister()


def _open_for_random_access(file: UPath) -> IO[bytes]:
    if is_local(file):
        return file.open("rb")
    cache_options = {"maxblocks": _MAX_CACHED_BLOCKS}
    return file.fs.open(file.path, block_size=_BLOCK_BYTES, cache_type="blockcache", cache_options=cache_options)
