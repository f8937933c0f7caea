"""Lays units out in padded microbatches of a few fixed shapes.

Guarantee: every unit is processed whole, exactly once, in a row that holds no other unit, and its loss is
normalised by its own tokens alone. A shared row would be unsafe, because attention masks do not stop a NaN.

A row holds its unit's examples end to end. A unit too long for that takes several *pieces*, whose gradients are
added before it is clipped.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.models.encoded import EncodedExample
from trainer.models.network import Rows

# The examples whose mean gradient is clipped as one. It is empty if the task could use none of those drawn.
Unit = tuple[EncodedExample, ...]


class Shape(NamedTuple):
    """One device's part of a microbatch: `units` rows, each in `pieces` of `length` tokens."""

    units: int
    pieces: int
    length: int


def input_count(unit: Unit) -> int:
    """Returns the number of positions that a unit takes in its row."""
    return sum(example.input_count for example in unit)


def shapes_needed(units: Sequence[Unit], shapes: Sequence[Shape]) -> np.ndarray:
    """Returns, for each unit, the index of the first shape that holds it. `shapes` rise in capacity."""
    capacities = [shape.pieces * shape.length for shape in shapes]
    return np.searchsorted(capacities, [input_count(unit) for unit in units])


def microbatches(
    units: Sequence[Unit],
    shapes: Sequence[Shape],
    devices: int,
    by_token: bool = False,
    shape_groups: Sequence[int] | None = None,
    gather: Callable[[np.ndarray], np.ndarray] = np.atleast_2d,
) -> Iterator[Rows]:
    """Yields microbatches for this host's `devices` that hold all the units, longest first.

    A microbatch with spare rows is topped up with shorter units, but only from its own group of shapes.
    `shape_groups` gives each shape's group, in rising order, so a unit's group follows from its own length alone.
    `PrivateMean.shape_groups` says why that matters.

    `gather` stacks every host's counts of units by shape, so that all hosts run the same shapes in turn.
    """
    shape_groups = shape_groups or [0] * len(shapes)
    needed = shapes_needed(units, shapes)
    counts_by_host = gather(np.bincount(needed, minlength=len(shapes)).astype(np.int32))
    longest_first = sorted(zip(needed.tolist(), units, strict=True), key=lambda pair: -pair[0])
    waiting = collections.deque((shape_groups[index], unit) for index, unit in longest_first)
    # For each host, the units that need the current shape and have no row yet. Topping up makes it negative.
    unplaced = np.zeros(len(counts_by_host), int)
    for index, shape in reversed(list(enumerate(shapes))):
        group, row_count = shape_groups[index], shape.units * devices
        follows_same_group = index + 1 < len(shapes) and shape_groups[index + 1] == group
        unplaced = counts_by_host[:, index] + (unplaced if follows_same_group else 0)
        while unplaced.max() > 0:
            members: list[Unit] = []
            while waiting and len(members) < row_count and waiting[0][0] == group:
                members.append(waiting.popleft()[1])
            yield pack(members, shape._replace(units=row_count), by_token)
            unplaced = unplaced - row_count


def empty_rows(shape: Shape) -> Rows:
    """Returns a microbatch that is all padding."""
    return Rows(
        tokens=np.zeros(shape, np.int32),
        positions=np.zeros(shape, np.int32),
        targets=np.zeros(shape, np.int32),
        loss_weights=np.zeros(shape, np.float32),
    )


def pack(units: Sequence[Unit], shape: Shape, by_token: bool = False) -> Rows:
    """Returns one microbatch, with a row for each unit.

    The loss weights make a unit's loss the mean, over its examples, of each example's mean over its targets.
    `by_token` weighs all of a unit's targets equally instead, as suits a corpus that is cut at arbitrary places.
    """
    rows = empty_rows(shape)
    for row, unit in enumerate(units):
        if not unit:
            continue
        # Padding repeats the unit's first token, so it cannot give a NaN where the unit itself would not.
        rows.tokens[row] = unit[0].tokens[0]
        target_counts = [np.count_nonzero(example.target_mask) for example in unit]
        piece = start = 0
        for example, target_count in zip(unit, target_counts, strict=True):
            size = example.input_count
            if start + size > shape.length:
                piece, start = piece + 1, 0
            place = row, piece, slice(start, start + size)
            normaliser = sum(target_counts) if by_token else target_count * len(unit)
            rows.tokens[place] = example.tokens[:-1]
            rows.positions[place] = np.arange(size)
            # A classifier has fewer outputs than tokens, so a token that is not predicted is no valid target.
            rows.targets[place] = np.where(example.target_mask, example.tokens[1:], 0)
            rows.loss_weights[place] = example.target_mask / normaliser
            start += size
    return rows
