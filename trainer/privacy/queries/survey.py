"""Measures the facts that the planner needs about a dataset.

Guarantee: `measure_privately` is ε-differentially private for each user, with δ = 0. Its four questions, and the
share of ε that each gets, are fixed here before any data is read, and nothing but their noisy answers leaves it.
`count_users_privately` and `mean_privately` each ask one question, and are as private as the query that they return.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize

from accounting import Query
from accounting.planner import Facts
from pipelines.dataset import Split
from trainer.privacy.queries.noisy_statistics import noisy_count, noisy_median
from trainer.privacy.sampling import poisson, pooled_counts
from trainer.privacy.secret import Secret

# Users' numbers -> their gradient norms, as [group sizes, users]. Each norm must depend on its own user alone.
MeasureNorms = Callable[[Sequence[int]], np.ndarray]
# Users' numbers -> a whole number for each, which must depend on that user alone.
MeasureUsers = Callable[[Sequence[int]], np.ndarray]

_USERS_SAMPLED_FOR_A_MEAN = 10_000
# The median number of examples is rounded to one of the powers of two from 2⁰ to 2¹⁴.
_POWERS_OF_TWO = 15
# A norm is rounded to one of 32 bins in each doubling from 2⁻¹⁹ to 2¹⁹, all of which are valid clip norms.
_BINS_PER_DOUBLING = 32
_DOUBLINGS = 19
_NORM_BINS = 2 * _DOUBLINGS * _BINS_PER_DOUBLING + 1


def measure_privately(
    split: Split, norms_of: MeasureNorms, group_sizes: Sequence[int], sample_size: int, epsilon: float, secret: Secret
) -> tuple[Facts, tuple[Query, ...]]:
    """Returns the noisy facts, and the queries to charge for them, which together cost at most `epsilon`."""
    users, users_query = count_users_privately(split, 0.15 * epsilon, secret)

    median_query = Query.with_cost("median examples", 0.15 * epsilon)
    powers = np.minimum(np.rint(np.log2(split.examples_per_user)), _POWERS_OF_TWO - 1).astype(int)
    median = 2 ** noisy_median(powers, _POWERS_OF_TWO, median_query.epsilon, secret.stream(median_query.name))

    pooled_query = Query.with_cost("pooled examples", 0.2 * epsilon)
    true_pooled = int(pooled_counts(split, median).sum())
    pooled = noisy_count(true_pooled, median, pooled_query.epsilon, secret.stream(pooled_query.name))
    pooled = min(max(pooled, users), median * users)

    # One secret sample of users serves the medians of all group sizes, so together they are one query on it.
    norms_query = Query.with_cost("gradient norms", 0.5 * epsilon, min(1.0, sample_size / users))
    epsilon_per_median = math.nextafter(norms_query.epsilon / len(group_sizes), 0)
    sample = poisson(secret.stream("survey sample"), split.users, norms_query.rate)
    median_bins = [
        noisy_median(_bins_of(norms), _NORM_BINS, epsilon_per_median, secret.stream(norms_query.name, group_size))
        for group_size, norms in zip(group_sizes, norms_of(sample.tolist()), strict=True)
    ]

    facts = Facts(users, median, pooled, _norms_by_group_size(group_sizes, median_bins))
    return facts, (users_query, median_query, pooled_query, norms_query)


def count_users_privately(split: Split, epsilon: float, secret: Secret) -> tuple[int, Query]:
    """Returns a noisy count of the users, and the query to charge for it, which costs at most `epsilon`."""
    query = Query.with_cost("users", epsilon)
    return max(2, noisy_count(split.users, 1, query.epsilon, secret.stream(query.name))), query


def mean_privately(
    name: str, split: Split, values_of: MeasureUsers, limit: int, users: int, epsilon: float, secret: Secret
) -> tuple[float, Query]:
    """Returns the noisy mean of a whole number from 0 to `limit` that each user has, and the query to charge for it.

    `users` is a noisy count. Of many users it measures only a secret sample.
    """
    query = Query.with_cost(name, epsilon, min(1.0, _USERS_SAMPLED_FOR_A_MEAN / users))
    sample = poisson(secret.stream(name, "sample"), split.users, query.rate)
    total = int(np.clip(values_of(sample.tolist()), 0, limit).sum())
    noisy_total = noisy_count(total, limit, query.epsilon, secret.stream(name))
    return min(max(noisy_total / (query.rate * users), 0.0), float(limit)), query


def measure_exactly(
    split: Split, norms_of: MeasureNorms, group_sizes: Sequence[int], sample_size: int, secret: Secret
) -> Facts:
    """Returns the facts with no noise, and so with no privacy at all."""
    median = min(math.ceil(np.median(split.examples_per_user)), 2 ** (_POWERS_OF_TWO - 1))
    pooled = int(pooled_counts(split, median).sum())
    sample = np.argsort(secret.stream("survey sample").words(split.users))[:sample_size]
    median_bins = [float(np.median(_bins_of(norms))) for norms in norms_of(sample.tolist())]
    return Facts(split.users, median, pooled, _norms_by_group_size(group_sizes, median_bins))


def doubtful_answers(facts: Facts, queries: Sequence[Query]) -> list[str]:
    """Returns the names of the queries with more than about 1 chance in 20, or exp(−3), of being far off.

    It uses the noisy answers alone, and so costs no privacy.
    """
    users_query, median_query, pooled_query, norms_query = queries
    sampled_users = facts.users * norms_query.rate
    # A count is far off by a tenth. A median is when the bins beyond all the users outweigh the one in the middle.
    is_reliable = {
        users_query.name: facts.users / 10 * users_query.epsilon > 3,
        median_query.name: facts.users / 2 * median_query.epsilon > 3 + math.log(_POWERS_OF_TWO),
        pooled_query.name: facts.pooled / 10 * pooled_query.epsilon / facts.median_examples > 3,
        norms_query.name: sampled_users / 2 * norms_query.epsilon / len(facts.norms) > 3 + math.log(_NORM_BINS),
    }
    return [name for name, reliable in is_reliable.items() if not reliable]


def _bins_of(norms: np.ndarray) -> np.ndarray:
    """Returns each norm's bin. A NaN goes to the top one, like any norm that is too large."""
    bounded = np.clip(np.nan_to_num(norms, nan=np.inf), 2.0**-_DOUBLINGS, 2.0**_DOUBLINGS)
    return np.rint((np.log2(bounded) + _DOUBLINGS) * _BINS_PER_DOUBLING).astype(int)


def _norms_by_group_size(group_sizes: Sequence[int], median_bins: Sequence[float]) -> dict[int, float]:
    # Averaging more examples does not lengthen a typical gradient, so any rise is noise, and is smoothed away.
    falling_bins = optimize.isotonic_regression(np.array(median_bins, float), increasing=False).x
    norms = 2 ** (falling_bins / _BINS_PER_DOUBLING - _DOUBLINGS)
    return {group_size: float(f"{norm:.4g}") for group_size, norm in zip(group_sizes, norms, strict=True)}
