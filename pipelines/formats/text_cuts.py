"""Cuts a large text file between records, so that several workers can read it."""

import codecs
import re
from collections.abc import Callable, Iterator

from upath import UPath

from pipelines.formats.inputs import RecordRange, open_bytes
from pipelines.records.record import MAX_RECORD_SIZE

PART_BYTES = 8 << 20
# A CR counts only once the next byte shows that it is not half of a CRLF.
LINE_END = rb"(?:\r?\n|\r(?=[^\n]))"
_ASCII_SUPERSET = re.compile(r"utf-8(-sig)?|ascii|cp125\d|iso8859-\d+")
_LONGEST_RECORD = 4 * MAX_RECORD_SIZE  # in bytes


def can_cut(file: UPath, encoding: str) -> bool:
    """A gzip stream has no way in but its start, and in UTF-16 a byte that looks like a newline may not be one."""
    plain = not file.name.lower().endswith(".gz") and _ASCII_SUPERSET.fullmatch(codecs.lookup(encoding).name)
    return bool(plain) and file.stat().st_size > PART_BYTES


def whole_lines(data: bytes, line: int) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def cut(file: UPath, whole_records: Callable[[bytes, int], int]) -> Iterator[RecordRange]:
    """Scans the file once. `whole_records(data, line)` is the length of the whole records that `data` starts with."""
    start, line, data = 0, 1, b""
    with open_bytes(file, lambda: line) as stream:
        while len(data) <= _LONGEST_RECORD and (more := stream.read(max(PART_BYTES, len(data)))):
            data += more
            if size := whole_records(data, line):
                yield RecordRange(start, start + size, line)
                line += data.count(b"\n", 0, size)
                if b"\r" in data:
                    line += data.count(b"\r", 0, size) - data.count(b"\r\n", 0, size)
                start, data = start + size, data[size:]
    if data:
        yield RecordRange(start, file.stat().st_size, line)
