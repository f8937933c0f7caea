"""The one error that the accountant raises, and the checks on the public numbers that it is given."""

import math
from numbers import Integral, Real


class AccountingError(ValueError):
    """A request that cannot be accounted. The message names the argument and the remedy."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raises unless `value` is a whole number, not below the minimum. A bool is refused, and so is a float like 8.0."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise AccountingError(f"{name} is {value!r}: give a whole number of at least {minimum}.")


def check_positive(name: str, value: object) -> None:
    """Raises unless `value` is a finite number above 0."""
    if not 0 < _float_or_nan(value) < math.inf:
        raise AccountingError(f"{name} is {value!r}: give a finite number above 0.")


def check_delta(delta: object) -> None:
    """Raises unless `delta` is a number above 0 and below 1."""
    if not 0 < _float_or_nan(delta) < 1:
        raise AccountingError(f"delta is {delta!r}: give a number above 0 and below 1, such as 1e-6.")


def check_rate(rate: object) -> None:
    """Raises unless `rate` is a number above 0 and at most 1."""
    if not 0 < _float_or_nan(rate) <= 1:
        raise AccountingError(f"rate is {rate!r}: give a sampling probability above 0 and at most 1.")


def _float_or_nan(value: object) -> float:
    """Returns `value` as a float. A bool, a non-number or an overflow gives NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan
