"""Turns a dataset into the planner's facts.

Guarantee: `privately` is ε-differentially private for each user, with δ = 0. Its four questions and the share of
each are fixed here, before any data is read, and nothing but their noisy answers leaves it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize

from accounting import Query
from accounting.planner import Facts
from pipelines.dataset import Split
from trainer.privacy.noisy_statistics import noisy_count, noisy_median
from trainer.privacy.sampling import poisson, pooled_counts
from trainer.privacy.secret import Secret

# Users' numbers -> [group sizes, users].
Norms = Callable[[Sequence[int]], np.ndarray]

_SHARES = {"users": 0.15, "median examples": 0.15, "pooled examples": 0.2, "gradient norms": 0.5}
_POWERS_OF_TWO = 15
# Norms are rounded to 32 cells in each doubling, from 2⁻¹⁹ to 2¹⁹, all of which are valid clip norms.
_CELLS_PER_DOUBLING, _DOUBLINGS = 32, 19
_NORM_CELLS = 2 * _DOUBLINGS * _CELLS_PER_DOUBLING + 1


def privately(
    split: Split, norms_of: Norms, group_sizes: Sequence[int], sample: int, epsilon: float, secret: Secret
) -> tuple[Facts, tuple[Query, ...]]:
    counting, halving, pooling = (Query.costing(name, _SHARES[name] * epsilon) for name in list(_SHARES)[:3])
    users = max(2, noisy_count(split.users, 1, counting.epsilon, secret.stream(counting.name)))

    powers_U = np.minimum(np.rint(np.log2(split.examples_per_user)), _POWERS_OF_TWO - 1).astype(int)
    median = 2 ** noisy_median(powers_U, _POWERS_OF_TWO, halving.epsilon, secret.stream(halving.name))

    pooled = noisy_count(int(pooled_counts(split, median).sum()), median, pooling.epsilon, secret.stream(pooling.name))

    # One secret sample serves all the medians, so together they are one query on it.
    weighing = Query.costing("gradient norms", _SHARES["gradient norms"] * epsilon, min(1.0, sample / users))
    each = math.nextafter(weighing.epsilon / len(group_sizes), 0)
    norms_GxU = norms_of(poisson(secret.stream("survey sample"), split.users, weighing.rate).tolist())
    cells = [
        noisy_median(_cells(norms_U), _NORM_CELLS, each, secret.stream(weighing.name, size))
        for size, norms_U in zip(group_sizes, norms_GxU, strict=True)
    ]
    facts = Facts(users, median, min(max(pooled, users), median * users), _norms(group_sizes, cells))
    return facts, (counting, halving, pooling, weighing)


def exactly(split: Split, norms_of: Norms, group_sizes: Sequence[int], sample: int, secret: Secret) -> Facts:
    """With no privacy at all."""
    median = min(math.ceil(np.median(split.examples_per_user)), 2 ** (_POWERS_OF_TWO - 1))
    users = np.argsort(secret.stream("survey sample").words(split.users))[:sample]
    cells = [float(np.median(_cells(norms_U))) for norms_U in norms_of(users.tolist())]
    return Facts(split.users, median, int(pooled_counts(split, median).sum()), _norms(group_sizes, cells))


def doubts(facts: Facts, queries: Sequence[Query]) -> list[str]:
    """The answers that have more than about 1 chance in 20 of being far off. It uses the noisy answers alone."""
    counting, halving, pooling, weighing = queries
    # A median goes wrong when the cells beyond all the users outweigh the one in the middle.
    sound = {
        counting.name: facts.users / 10 * counting.epsilon > 3,
        halving.name: facts.users / 2 * halving.epsilon > 3 + math.log(_POWERS_OF_TWO),
        pooling.name: facts.pooled / 10 * pooling.epsilon / facts.median_examples > 3,
        weighing.name: facts.users * weighing.rate / 2 * weighing.epsilon / len(facts.norms)
        > 3 + math.log(_NORM_CELLS),
    }
    return [name for name, is_sound in sound.items() if not is_sound]


def _cells(norms_U: np.ndarray) -> np.ndarray:
    """A norm that is not a number goes to the top, like any other that is too large."""
    bounded_U = np.clip(np.nan_to_num(norms_U, nan=np.inf), 2.0**-_DOUBLINGS, 2.0**_DOUBLINGS)
    return np.rint((np.log2(bounded_U) + _DOUBLINGS) * _CELLS_PER_DOUBLING).astype(int)


def _norms(group_sizes: Sequence[int], cells: Sequence[float]) -> dict[int, float]:
    # Averaging more examples does not lengthen a typical gradient, so a rise is noise.
    falling = optimize.isotonic_regression(np.array(cells, float), increasing=False).x
    norms = 2 ** (falling / _CELLS_PER_DOUBLING - _DOUBLINGS)
    return {size: float(f"{norm:.4g}") for size, norm in zip(group_sizes, norms, strict=True)}
