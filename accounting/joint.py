"""The cost of many runs that were all fixed before any of them began."""

import collections
import dataclasses
from collections.abc import Sequence

from accounting.composition import composed_epsilon
from accounting.errors import AccountingError
from accounting.mechanism import Mechanism

MAX_JOINT_RUNS = 1000

# Each run's noise reaches as far as its own δ needs (`reach`). Ten times what may lie beyond is set aside.
_SHARE_OF_DELTA_FOR_EACH = 1e-4


def joint_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on ε for all of them together, where each was itself accounted at `delta` or below."""
    if len(mechanisms) > MAX_JOINT_RUNS:
        raise AccountingError(f"mechanisms holds {len(mechanisms):,} runs: give at most {MAX_JOINT_RUNS:,}.")
    steps: collections.Counter[Mechanism] = collections.Counter()
    for segment in (segment for mechanism in mechanisms for segment in mechanism.segments()):
        steps[dataclasses.replace(segment, steps=1)] += segment.steps
    merged = [dataclasses.replace(one_step, steps=count) for one_step, count in steps.items()]
    return composed_epsilon(merged, delta * (1 - _SHARE_OF_DELTA_FOR_EACH * (len(mechanisms) - 1)))
