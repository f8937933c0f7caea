"""Cuts a large text file between records, so that several workers can read it."""

import codecs
import re
from collections.abc import Callable, Iterator

from upath import UPath

from pipelines.formats.inputs import RecordRange, is_packed, open_bytes
from pipelines.records.record import MAX_RECORD_SIZE

PART_BYTES = 8 << 20  # about how much of a table one worker reads at a time
# A CR counts only once the next byte shows that it is not half of a CRLF.
LINE_END = rb"(?:\r?\n|\r(?=[^\n]))"
_ASCII_SUPERSET = re.compile(r"utf-8(-sig)?|ascii|cp125\d|iso8859-\d+")
_MAX_RECORD_BYTES = 4 * MAX_RECORD_SIZE  # a character takes up to four bytes


def can_cut(file: UPath, encoding: str) -> bool:
    """Returns whether the file is larger than one part, and can be read from the middle.

    A packed file can be read only from its start, and in UTF-16 a byte that looks like a newline may not be one.
    """
    if is_packed(file) or not _ASCII_SUPERSET.fullmatch(codecs.lookup(encoding).name):
        return False
    return file.stat().st_size > PART_BYTES


def whole_lines_length(data: bytes, first_line: int) -> int:
    """Returns the length of the whole lines that `data` starts with. A final CR may be half of a CRLF, so it waits."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def cut_between_records(file: UPath, whole_records_length: Callable[[bytes, int], int]) -> Iterator[RecordRange]:
    """Scans the file once, and yields ranges of whole records that together cover it.

    `whole_records_length(data, first_line)` returns the length of the whole records that `data` starts with.
    If no record ends within the size limit, the rest of the file is one range, and its reader reports the problem.
    """
    start = 0
    line = 1
    pending = b""  # read from `start` on, and not yet in a range
    with open_bytes(file, lambda: line) as stream:
        while len(pending) <= _MAX_RECORD_BYTES:
            chunk = stream.read(max(PART_BYTES, len(pending)))
            if not chunk:
                break
            pending += chunk
            if length := whole_records_length(pending, line):
                yield RecordRange(start, start + length, line)
                line += _count_line_ends(pending, length)
                start += length
                pending = pending[length:]
    if pending:
        yield RecordRange(start, file.stat().st_size, line)


def _count_line_ends(data: bytes, length: int) -> int:
    """Counts each LF, CRLF and lone CR in the first `length` bytes."""
    count = data.count(b"\n", 0, length)
    if b"\r" in data:
        count += data.count(b"\r", 0, length) - data.count(b"\r\n", 0, length)
    return count
