"""Finds where a falling function comes down to a target, such as the ε at which δ(ε) is small enough."""

import functools
import math
from collections.abc import Callable

from scipy import optimize


def find_threshold(
    function: Callable[[float], float],
    target: float,
    *,
    start: float,
    low: float,
    high: float,
    tolerance: float,
) -> float | None:
    """Returns the smallest x in [low, high] with function(x) <= target, to a relative tolerance, or None if none has.

    It returns only an x at which the function was evaluated and met the target. So the answer is safe even if the
    function does not fall everywhere, or the search stops early.
    """
    meeting_target = []

    @functools.cache
    def log_excess(log_x: float) -> float:
        """Returns about log(function(x) / target): below 0 if x meets the target, which is recorded, or else above."""
        x = low if log_x <= math.log(low) else min(math.exp(log_x), high)
        value = function(x)
        if value <= target:
            meeting_target.append(x)
            return math.log(max(value / target, 1e-9)) - 1e-15
        return math.log(value / target) + 1e-15

    log_x = math.log(min(max(start, low), high))
    start_meets_target = log_excess(log_x) < 0
    if start_meets_target:
        stride, log_limit = -0.5, math.log(low)
    else:
        stride, log_limit = 0.5, math.log(high)

    # Walk away from the start with doubling strides until the target is crossed, and then narrow down the crossing.
    while log_x != log_limit:
        next_log_x = log_limit if abs(log_limit - log_x) <= abs(stride) else log_x + stride
        next_meets_target = log_excess(next_log_x) < 0
        if next_meets_target != start_meets_target:
            # Its root may be on the wrong side of the target. Only the points that it evaluates on the way are used.
            optimize.brentq(log_excess, log_x, next_log_x, xtol=tolerance, disp=False)
            break
        log_x = next_log_x
        stride = 2 * stride
    return min(meeting_target, default=None)
