"""Lays units out in padded microbatches of a few fixed shapes. Nothing is ever left out.

A row holds one unit, with its examples end to end. A unit too long for a row takes several pieces, whose
gradients are added before it is clipped.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.models.network import Rows

# A unit's examples. Each has one token more than it has inputs: the last target.
Unit = tuple[np.ndarray, ...]

_ALIGNMENT = 8


class Shape(NamedTuple):
    """One device's part of a microbatch."""

    units: int
    pieces: int
    length: int


def given(tokens: Any) -> Any:
    """Marks tokens as inputs that are not predicted, by making them negative. Doing it again unmarks them."""
    return ~tokens


def unmarked(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens < 0, given(tokens), tokens)


def tokens_in(unit: Unit) -> int:
    return sum(len(example) - 1 for example in unit)


def shapes_for(
    sequence_length: int,
    group_size: int,
    microbatch_size: int,
    buckets: int,
    most_units: int | None = None,
    stretch: int = 1,
) -> list[Shape]:
    """In order of capacity. Each holds about `microbatch_size` full-length examples.

    There are `buckets` lengths up to one example's, and three quarters as many in each doubling after that. A
    lone unit's row may be `stretch` microbatches long, which spares it a last piece that is mostly padding.
    """

    def steps(low: int, high: int, count: int, limit: int) -> set[int]:
        ends = (low + (high - low) * number / count for number in range(1, count + 1))
        return {min(math.ceil(end / _ALIGNMENT) * _ALIGNMENT, limit) for end in ends}

    tokens, longest = microbatch_size * sequence_length, min(group_size, stretch * microbatch_size) * sequence_length
    lengths = steps(0, sequence_length, buckets, sequence_length)
    while (low := max(lengths)) < longest:
        lengths |= steps(low, 2 * low, max(1, buckets * 3 // 4), longest)
    shapes = [Shape(min(max(1, tokens // length), most_units or tokens), 1, length) for length in sorted(lengths)]
    if group_size > stretch * microbatch_size:
        shapes.append(Shape(1, math.ceil(group_size / microbatch_size), tokens))
    return shapes


def shapes_needed(units: Sequence[Unit], shapes: Sequence[Shape]) -> np.ndarray:
    """For each unit, the place of the first shape that holds it."""
    return np.searchsorted([shape.pieces * shape.length for shape in shapes], [tokens_in(unit) for unit in units])


def microbatches(
    units: Sequence[Unit],
    shapes: Sequence[Shape],
    devices: int,
    by_token: bool = False,
    families: Sequence[int] | None = None,
    gather: Callable[[np.ndarray], np.ndarray] = np.atleast_2d,
) -> Iterator[Rows]:
    """Longest first. A shape's spare rows go to the next longest units of its family. `families` numbers
    the shapes in rising order, and a unit's family follows from its own length alone.

    `gather` stacks every host's counts of units by shape, so that all hosts run the same shapes in turn.
    """
    families = families or [0] * len(shapes)
    needs = shapes_needed(units, shapes)
    counts = gather(np.bincount(needs, minlength=len(shapes)).astype(np.int32))
    waiting = collections.deque(sorted(zip(needs.tolist(), units, strict=True), key=lambda pair: -pair[0]))
    # On each host, the units that need this shape and have no row yet. Rows that were topped up count against it.
    due = np.zeros(len(counts), int)
    for index, shape in reversed(list(enumerate(shapes))):
        rows = shape.units * devices
        inherits = index + 1 < len(shapes) and families[index + 1] == families[index]
        due = counts[:, index] + (due if inherits else 0)
        while due.max() > 0:
            some: list[Unit] = []
            while waiting and len(some) < rows and families[waiting[0][0]] == families[index]:
                some.append(waiting.popleft()[1])
            yield pack(some, shape._replace(units=rows), by_token)
            due = due - rows


def blank(shape: Shape) -> Rows:
    return Rows(*(np.zeros(shape, dtype) for dtype in (np.int32, np.int32, np.int32, np.float32)))


def pack(units: Sequence[Unit], shape: Shape, by_token: bool = False) -> Rows:
    """The weights make a unit's loss the mean, over its examples, of each one's mean over its targets.

    `by_token` weighs a unit's tokens equally instead, as suits a corpus cut at arbitrary places.
    """
    rows = blank(shape)
    for row, unit in enumerate(units):
        if not unit:
            continue
        # Padding repeats the unit's first input, so it cannot fail where the unit would not.
        rows.tokens[row] = unmarked(unit[0][:1])
        targets = [np.count_nonzero(example[1:] >= 0) for example in unit]
        piece = start = 0
        for example, own_targets in zip(unit, targets, strict=True):
            size = len(example) - 1
            if start + size > shape.length:
                piece, start = piece + 1, 0
            place = row, piece, slice(start, start + size)
            rows.tokens[place], rows.targets[place] = unmarked(example[:-1]), np.maximum(example[1:], 0)
            rows.positions[place] = np.arange(size)
            rows.weights[place] = (example[1:] >= 0) / (sum(targets) if by_token else own_targets * len(unit))
            start += size
    return rows
