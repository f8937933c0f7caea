"""Microbatches as the peers' careful users make them: a row for each example, sorted by length."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.privacy.batching import Unit


class Padded(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray
    # 1 / the row's targets, and 0 on a prompt and on padding.
    weights: np.ndarray


def padded(units: Sequence[Unit], size: int, multiple: int = 1) -> list[Padded]:
    """Returns microbatches of `size` rows, each padded to its own longest row, rounded up to a `multiple`."""
    examples = sorted((example for unit in units for example in unit), key=len, reverse=True)
    microbatches = []
    for start in range(0, len(examples), size):
        some = examples[start : start + size]
        shape = len(some), math.ceil(some[0].input_count / multiple) * multiple
        rows = Padded(np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.float32))
        for row, example in enumerate(some):
            place = row, slice(example.input_count)
            rows.tokens[place], rows.targets[place] = example.tokens[:-1], example.tokens[1:]
            rows.weights[place] = example.target_mask / example.target_mask.sum()
        microbatches.append(rows)
    return microbatches
