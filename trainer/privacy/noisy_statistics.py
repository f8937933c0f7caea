"""Counts and medians with ε-differential privacy, for adding or removing one user.

All of it is exact rational arithmetic, after Canonne et al. 2020 (arXiv 2004.00010): noise made from floats
has gaps and an end, and these mechanisms have no δ to pay for that.
"""

import itertools
from fractions import Fraction

import numpy as np

from trainer.privacy.secret import Stream


def noisy_count(count: int, sensitivity: int, epsilon: float, stream: Stream) -> int:
    """Adds the difference of two geometric variables, which is discrete Laplace noise."""
    decay = Fraction(epsilon) / sensitivity
    return count + _geometric(decay, stream) - _geometric(decay, stream)


def noisy_median(cells_U: np.ndarray, cells: int, epsilon: float, stream: Stream) -> int:
    """The exponential mechanism over range(cells), given each user's cell.

    A cell's cost is the number of users on its fuller side. Adding a user raises each cost by 0 or 1, and since
    none falls, the usual factor of 2 is not needed.
    """
    costs = median_costs(cells_U, cells)
    excess = (costs - costs.min()).tolist()
    while True:
        cell = _below(cells, stream)
        if _with_chance_exp_minus(Fraction(epsilon) * excess[cell], stream):
            return cell


def median_costs(cells_U: np.ndarray, cells: int) -> np.ndarray:
    within = np.bincount(cells_U, minlength=cells)
    up_to = np.cumsum(within)
    return np.maximum(up_to - within, len(cells_U) - up_to)


def _below(limit: int, stream: Stream) -> int:
    bits = limit.bit_length()
    while True:
        value = int.from_bytes(stream.words(-(-bits // 64)).tobytes(), "little") % (1 << bits)
        if value < limit:
            return value


def _with_chance_exp_minus(exponent: Fraction, stream: Stream) -> bool:
    def up_to_one(part: Fraction) -> bool:
        # The first of the coins part / 1, part / 2, ... to fail is an odd one with chance exp(-part).
        failures = (k for k in itertools.count(1) if _below(part.denominator * k, stream) >= part.numerator)
        return next(failures) % 2 == 1

    whole, rest = divmod(exponent, 1)
    return all(up_to_one(Fraction(1)) for _ in range(whole)) and up_to_one(rest)


def _geometric(decay: Fraction, stream: Stream) -> int:
    """k = 0, 1, ... with a chance proportional to exp(-decay · k)."""
    scale = decay.denominator
    part = _below(scale, stream)
    while not _with_chance_exp_minus(Fraction(part, scale), stream):
        part = _below(scale, stream)
    wholes = next(count for count in itertools.count() if not _with_chance_exp_minus(Fraction(1), stream))
    return (wholes * scale + part) // decay.numerator
