"""Checks on the public numbers that the accountant is given."""

import math
from numbers import Integral, Real

from accounting.errors import AccountingError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise AccountingError(f"{name} is {value!r}: give a whole number of at least {least}.")


def check_positive(name: str, value: object) -> None:
    if not 0 < _as_float(value) < math.inf:
        raise AccountingError(f"{name} is {value!r}: give a finite number above 0.")


def check_delta(delta: object) -> None:
    if not 0 < _as_float(delta) < 1:
        raise AccountingError(f"delta is {delta!r}: give a number above 0 and below 1, such as 1e-6.")


def check_sampling(rate: object, group_size: object, steps: object) -> None:
    if not 0 < _as_float(rate) <= 1:
        raise AccountingError(f"rate is {rate!r}: give a sampling probability above 0 and at most 1.")
    check_count("group_size", group_size)
    check_count("steps", steps)


def _as_float(value: object) -> float:
    """NaN, which fails every range check, for anything that is not a real number."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan
