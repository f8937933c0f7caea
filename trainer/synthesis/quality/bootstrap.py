"""Finds how much a score owes to chance, by drawing the users again with replacement (the bootstrap).

One user's texts are alike, so they are drawn together. Shapes in names: R replicates, N texts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# With fewer users the bootstrap's intervals are too narrow, so none is given.
MIN_USERS = 30
_REDRAWS = 1000
_NORMAL_QUANTILE = 1.96


class Replicated(NamedTuple):
    """A score on the texts as they are, and then on each redraw of their users."""

    values_R: np.ndarray
    # The standard deviation that the score has from a cause which the redraws do not show.
    further_noise: float = 0.0

    @property
    def value(self) -> float | None:
        """The score itself, or None if there were too few texts for it."""
        return float(self.values_R[0]) if np.isfinite(self.values_R[0]) else None

    @property
    def interval(self) -> list[float] | None:
        """The middle 95% of the redraws, or None if there are none."""
        redraws = self.values_R[1:]
        return np.percentile(redraws, [2.5, 97.5]).tolist() if len(redraws) and np.isfinite(redraws).all() else None


def redraws_of(writers: Sequence[int] | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns how often each text counts in each replicate, as [R, N]. In the first, each counts once.

    With too few writers, that is the only one.
    """
    distinct, writer_of_text_N = np.unique(writers, return_inverse=True)
    count = len(distinct)
    redraws = rng.multinomial(count, np.full(count, 1 / count), _REDRAWS if count >= MIN_USERS else 0)
    return np.vstack([np.ones(count), redraws])[:, writer_of_text_N]


def difference(first: Replicated, second: Replicated) -> dict[str, Any]:
    """Returns the first score less the second, with its 95% interval. Both must come from the same redraws."""
    shared = min(len(first.values_R), len(second.values_R))
    paired = Replicated(first.values_R[:shared] - second.values_R[:shared])
    if paired.value is None or paired.interval is None:
        return {"difference": paired.value, "interval": None}
    below, above = paired.value - paired.interval[0], paired.interval[1] - paired.value
    further = _NORMAL_QUANTILE * np.hypot(first.further_noise, second.further_noise)
    interval = [paired.value - float(np.hypot(below, further)), paired.value + float(np.hypot(above, further))]
    return {"difference": paired.value, "interval": interval}
