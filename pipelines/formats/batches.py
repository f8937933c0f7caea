"""Makes parts of many small files, since a part for each would cost a runner more than reading it."""

from collections.abc import Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.formats import spans

_FILES = 256


class FileBatch(NamedTuple):
    files: tuple[UPath, ...]

    @property
    def file(self) -> UPath:
        return self.files[0]


def batches(files: Sequence[UPath]) -> list[FileBatch]:
    return [FileBatch(tuple(files[start : start + _FILES])) for start in range(0, len(files), _FILES)]


def part_by_size(batch: FileBatch) -> tuple[list[FileBatch], list[UPath]]:
    """The small files, in batches of about a span's size, and the files that are larger than a span."""
    small: list[list[UPath]] = []
    large, room = [], 0
    for file in batch.files:
        if (size := file.stat().st_size) > spans.SPAN_BYTES:
            large.append(file)
            continue
        if size >= room:
            small.append([])
            room = spans.SPAN_BYTES
        small[-1].append(file)
        room -= size
    return [FileBatch(tuple(files)) for files in small], large
