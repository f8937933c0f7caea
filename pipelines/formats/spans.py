"""Shares files among workers in parts of about one size: spans of a large file, and batches of small ones.

A large file is cut at fixed offsets, without being read. A pattern marks the start of each record, and a record belongs
to the span in which it starts. Small files are batched, since scheduling one would cost a runner more than reading it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import open_bytes

SPAN_BYTES = 32 << 20
_FILES_PER_BATCH = 256
_CHUNK_BYTES = 1 << 20
_MAX_MARK_BYTES = 1 << 10  # no pattern may look further than this from where its match starts


class FileSpan(NamedTuple):
    """A range of a file's bytes, which may start and end in the middle of a record."""

    name: UPath  # the file as the user knows it
    data: UPath  # where its bytes lie: the same file, or an unpacked copy
    start: int = 0
    end: int | None = None  # None at the end of the file

    @property
    def file(self) -> UPath:
        """Returns the name to show in messages, which includes the offset at which a later span starts.

        The lines above a span are never read, so its line numbers count from that offset.
        """
        if not self.start:
            return self.name
        return self.name.with_name(f"{self.name.name} from byte {self.start}")


class FileSegment(NamedTuple):
    """The bytes from one mark up to the next, which normally hold one record."""

    line: int  # on which it starts, counted from the start of the span
    data: bytes
    ends_file: bool


def cut_into_spans(name: UPath, data: UPath) -> list[FileSpan]:
    """Cuts the plain file `data`, which the user knows as `name`, into spans of SPAN_BYTES."""
    offsets = range(SPAN_BYTES, data.stat().st_size, SPAN_BYTES)
    return [FileSpan(name, data, start, end) for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


def read_segments(span: FileSpan, mark: re.Pattern[bytes], max_bytes: int) -> Iterator[FileSegment]:
    """Yields the segments that start in the span, reading past its end to finish the last.

    Whatever precedes a file's first mark is a segment too. One over `max_bytes` raises DataError.
    """
    line = 1
    segment = bytearray()
    starts_in_span = span.start == 0  # otherwise the first bytes are the tail of an earlier span's segment
    buffer_offset = span.start  # in the file
    unsearched = b""
    at_end = False
    with open_bytes(span.data, lambda: line) as stream:
        stream.seek(span.start)
        while not at_end:
            chunk = stream.read(_CHUNK_BYTES)
            at_end = not chunk
            buffer = unsearched + chunk
            # A mark near the end of the buffer may be incomplete, so those bytes wait for the next chunk.
            search_end = len(buffer) if at_end else max(len(buffer) - _MAX_MARK_BYTES, 0)
            consumed = 0
            for match in mark.finditer(buffer):
                mark_start = match.start()
                if mark_start >= search_end:
                    break
                segment += buffer[consumed:mark_start]
                if starts_in_span and segment:
                    _check_size(span, line, segment, max_bytes)
                    yield FileSegment(line, bytes(segment), ends_file=False)
                if span.end is not None and buffer_offset + mark_start >= span.end:
                    return
                line += segment.count(b"\n")
                segment = bytearray()
                consumed = mark_start
                starts_in_span = True
            segment += buffer[consumed:search_end]
            unsearched = buffer[search_end:]
            buffer_offset += search_end
            if starts_in_span:
                _check_size(span, line, segment, max_bytes)
            elif span.end is not None and buffer_offset >= span.end:
                return
    if starts_in_span:
        yield FileSegment(line, bytes(segment), ends_file=True)


def _check_size(span: FileSpan, line: int, segment: bytearray, max_bytes: int) -> None:
    if len(segment) > max_bytes:
        raise DataError(f"{span.file}, line {line}: a record is over the limit of {max_bytes >> 20} MiB. Remove it.")


class FileBatch(NamedTuple):
    """Several files that one worker handles as a single part."""

    files: tuple[UPath, ...]

    @property
    def file(self) -> UPath:
        """Returns the first file, which stands for the batch in messages."""
        return self.files[0]


def batch_files(files: Sequence[UPath]) -> list[FileBatch]:
    """Groups the files, in order, into batches of a fixed number. It does not look up their sizes."""
    return [
        FileBatch(tuple(files[start : start + _FILES_PER_BATCH])) for start in range(0, len(files), _FILES_PER_BATCH)
    ]


def separate_large_files(batch: FileBatch) -> tuple[list[FileBatch], list[UPath]]:
    """Returns the small files, regrouped into batches of at most a span's size, and the files larger than a span."""
    small_groups: list[list[UPath]] = []
    large_files = []
    bytes_left = 0  # in the last group
    for file in batch.files:
        size = file.stat().st_size
        if size > SPAN_BYTES:
            large_files.append(file)
            continue
        if size >= bytes_left:
            small_groups.append([])
            bytes_left = SPAN_BYTES
        small_groups[-1].append(file)
        bytes_left -= size
    return [FileBatch(tuple(files)) for files in small_groups], large_files
