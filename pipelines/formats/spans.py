"""Shares one large file among workers, where a pattern marks the start of each record.

The file is cut at fixed offsets without being read. A record belongs to the span in which it starts.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import open_bytes

SPAN_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20
_LONGEST_MARK = 1 << 10  # no pattern may look further than this from where its match starts


class FileSpan(NamedTuple):
    name: UPath  # the file as the user knows it
    data: UPath  # where its bytes lie: the same file, or an unpacked copy
    start: int = 0
    end: int | None = None  # None at the end of the file

    @property
    def file(self) -> UPath:
        """For messages. The lines above a span are never read, so its line numbers count from its start."""
        return self.name.with_name(f"{self.name.name} from byte {self.start}") if self.start else self.name


class Piece(NamedTuple):
    line: int
    data: bytes
    ends_file: bool


def spans(name: UPath, data: UPath) -> list[FileSpan]:
    cuts = range(SPAN_BYTES, data.stat().st_size, SPAN_BYTES)
    return [FileSpan(name, data, start, end) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def pieces(span: FileSpan, mark: re.Pattern[bytes], limit: int) -> Iterator[Piece]:
    """The span's records, each running up to the next mark. Whatever precedes a file's first mark is a piece too."""
    line, held = 1, bytearray()
    ours = span.start == 0  # otherwise the first bytes are the tail of an earlier span's record
    place = span.start
    with open_bytes(span.data, lambda: line) as stream:
        stream.seek(span.start)
        unsearched, more = b"", True
        while more:
            chunk = stream.read(_CHUNK_BYTES)
            more, buffer = bool(chunk), unsearched + chunk
            sure = max(len(buffer) - _LONGEST_MARK, 0) if more else len(buffer)
            taken = 0
            for match in mark.finditer(buffer):
                if (cut := match.start()) >= sure:
                    break
                held += buffer[taken:cut]
                if ours and held:
                    _check_size(span, line, held, limit)
                    yield Piece(line, bytes(held), False)
                if span.end is not None and place + cut >= span.end:
                    return
                line += held.count(b"\n")
                held, taken, ours = bytearray(), cut, True
            held += buffer[taken:sure]
            unsearched, place = buffer[sure:], place + sure
            if ours:
                _check_size(span, line, held, limit)
            elif span.end is not None and place >= span.end:
                return
    if ours:
        yield Piece(line, bytes(held), True)


def _check_size(span: FileSpan, line: int, record: bytearray, limit: int) -> None:
    if len(record) > limit:
        raise DataError(f"{span.file}, line {line}: a record is over the limit of {limit >> 20} MiB. Remove it.")
