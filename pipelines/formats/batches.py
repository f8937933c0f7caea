"""Groups small files into batches, since scheduling each by itself would cost a runner more than reading it."""

from collections.abc import Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.formats import spans

_FILES = 256


class FileBatch(NamedTuple):
    """Several files that one worker handles as a single part."""

    files: tuple[UPath, ...]

    @property
    def file(self) -> UPath:
        """Returns the first file, which stands for the batch in messages."""
        return self.files[0]


def batches(files: Sequence[UPath]) -> list[FileBatch]:
    """Groups the files, in order, into batches of a fixed number. It does not look up their sizes."""
    return [FileBatch(tuple(files[start : start + _FILES])) for start in range(0, len(files), _FILES)]


def part_by_size(batch: FileBatch) -> tuple[list[FileBatch], list[UPath]]:
    """Returns the small files, regrouped into batches of at most a span's size, and the files larger than a span."""
    small_groups: list[list[UPath]] = []
    large_files = []
    bytes_left = 0  # in the last group
    for file in batch.files:
        size = file.stat().st_size
        if size > spans.SPAN_BYTES:
            large_files.append(file)
            continue
        if size >= bytes_left:
            small_groups.append([])
            bytes_left = spans.SPAN_BYTES
        small_groups[-1].append(file)
        bytes_left -= size
    return [FileBatch(tuple(files)) for files in small_groups], large_files
