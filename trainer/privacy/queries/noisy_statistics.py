"""A count and a median, each ε-differentially private for adding or removing one user, with δ = 0.

All of it is exact rational arithmetic, after Canonne et al. 2020 (arXiv 2004.00010). Noise that is made from floats
has gaps and an end, and these mechanisms have no δ to pay for that.
"""

import itertools
import math
from fractions import Fraction

import numpy as np

from trainer.privacy.secret import Stream


def noisy_count(count: int, sensitivity: int, epsilon: float, stream: Stream) -> int:
    """Returns the count plus discrete Laplace noise. One user may change the count by at most `sensitivity`."""
    decay = Fraction(epsilon) / sensitivity
    return count + _geometric(decay, stream) - _geometric(decay, stream)


def noisy_median(user_bins: np.ndarray, bin_count: int, epsilon: float, stream: Stream) -> int:
    """Returns a bin near the median of the users' bins, chosen from range(bin_count) by the exponential mechanism.

    A bin's chance is proportional to exp(−ε · its imbalance). Adding a user raises each imbalance by 0 or 1, and
    since none falls, the usual factor of 2 is not needed.
    """
    imbalances = median_imbalances(user_bins, bin_count)
    excess = (imbalances - imbalances.min()).tolist()
    while True:
        candidate = _uniform_below(bin_count, stream)
        if _bernoulli_exp_minus(Fraction(epsilon) * excess[candidate], stream):
            return candidate


def median_imbalances(user_bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Returns, for each bin, the number of users below it or above it, whichever is larger."""
    users_within = np.bincount(user_bins, minlength=bin_count)
    users_up_to = np.cumsum(users_within)
    return np.maximum(users_up_to - users_within, len(user_bins) - users_up_to)


def _uniform_below(limit: int, stream: Stream) -> int:
    bits = limit.bit_length()
    while True:
        value = int.from_bytes(stream.words(math.ceil(bits / 64)).tobytes(), "little") % (1 << bits)
        if value < limit:
            return value


def _bernoulli_exp_minus(exponent: Fraction, stream: Stream) -> bool:
    """Returns True with a chance of exactly exp(−exponent)."""

    def at_most_one(part: Fraction) -> bool:
        # Flip coins with the chances part / 1, part / 2, ... The first to fail is an odd one with chance exp(−part).
        failures = (k for k in itertools.count(1) if _uniform_below(part.denominator * k, stream) >= part.numerator)
        return next(failures) % 2 == 1

    whole, remainder = divmod(exponent, 1)
    return all(at_most_one(Fraction(1)) for _ in range(whole)) and at_most_one(remainder)


def _geometric(decay: Fraction, stream: Stream) -> int:
    """Returns k = 0, 1, ... with a chance proportional to exp(−decay · k)."""
    scale = decay.denominator
    remainder = _uniform_below(scale, stream)
    while not _bernoulli_exp_minus(Fraction(remainder, scale), stream):
        remainder = _uniform_below(scale, stream)
    quotient = 0
    while _bernoulli_exp_minus(Fraction(1), stream):
        quotient += 1
    return (quotient * scale + remainder) // decay.numerator
