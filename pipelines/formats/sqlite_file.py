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
_BLOCKS_KEPT = 16  # a scan goes back and forth between a table's leaves and its inner pages


class _File:
    """What SQLite asks of a file that never changes."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size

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


class _OneFileSystem(apsw.VFS):
    def __init__(self, name: str, file: _File) -> None:
        super().__init__(name, base="")
        self._file = file

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        return self._file


@contextlib.contextmanager
def open_database(file: UPath, name: UPath) -> Iterator[apsw.Connection]:
    """`name` is the file as the user knows it."""
    caching: dict[str, Any] = {"cache_type": "blockcache", "cache_options": {"maxblocks": _BLOCKS_KEPT}}
    with file.open("rb") if is_local(file) else file.fs.open(file.path, block_size=_BLOCK_BYTES, **caching) as stream:
        system_name = uuid.uuid4().hex
        system = _OneFileSystem(system_name, _File(stream, file.stat().st_size))
        try:
            connection = apsw.Connection("database", flags=apsw.SQLITE_OPEN_READONLY, vfs=system_name)
            with contextlib.closing(connection):
                yield connection
        except (apsw.CorruptError, apsw.NotADBError, apsw.CantOpenError) as error:
            raise DataError(f"{name} is truncated, damaged or not SQLite ({error}). Download it again.") from None
        finally:
            system.unregister()
