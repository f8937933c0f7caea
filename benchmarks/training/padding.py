"""Microbatches as the peers' users make them: a row for each example, padded on the right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.privacy.batching import Unit


class Padded(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    # 1 / the row's real tokens, and 0 on padding.
    weights: np.ndarray


def padded(units: Sequence[Unit], size: int, by_length: bool, multiple: int = 1) -> list[Padded]:
    """Rows are as long as the batch's longest or, `by_length`, sorted and as long as their microbatch's."""
    examples = [example.tokens for unit in units for example in unit]
    if by_length:
        examples.sort(key=len)
    microbatches = []
    for start in range(0, len(examples), size):
        some = examples[start : start + size]
        longest = max(map(len, some if by_length else examples)) - 1
        shape = len(some), math.ceil(longest / multiple) * multiple
        rows = Padded(np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.float32))
        for row, example in enumerate(some):
            place = row, slice(len(example) - 1)
            rows.tokens[place], rows.targets[place] = example[:-1], example[1:]
            rows.weights[place] = 1 / (len(example) - 1)
        microbatches.append(rows)
    return microbatches
