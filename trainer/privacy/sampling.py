"""Poisson sampling of users (ULS) and of capped examples (ELS), after Charles et al. 2024.

A step's draw is a function of the secret and the step number, so a resume replays it. Choices within a user
are keyed by that user's id and use that user's data alone.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from accounting import Mechanism
from pipelines.dataset import Split
from trainer.privacy.secret import Secret, Stream

_COINS_AT_ONCE = 1 << 16


class Draw(NamedTuple):
    """One unit of clipping: some examples of one user."""

    user: int
    examples: tuple[int, ...]


Sampler = Callable[[int], list[Draw]]
# A user's number -> a value for each of their examples. The lowest are used.
Ranking = Callable[[int], np.ndarray]


def threshold(rate: float) -> int:
    """Rounded down, so that the true rate never exceeds the accounted one."""
    return int(Fraction(rate) * 2**64)


def poisson(stream: Stream, population: int, rate: float) -> np.ndarray:
    """The members of range(population) whose own 64-bit coin falls below the threshold."""
    limit = threshold(rate)
    if limit == 2**64:
        return np.arange(population)
    taken = [np.empty(0, np.int64)]
    for start in range(0, population, _COINS_AT_ONCE):
        coins = stream.words(min(_COINS_AT_ONCE, population - start))
        taken.append(start + np.flatnonzero(coins < np.uint64(limit)))
    return np.concatenate(taken)


def pooled_counts(split: Split, group_size: int) -> np.ndarray:
    """How many examples each user has in the ELS pool."""
    return np.minimum(split.examples_per_user, group_size)


def shuffled_examples(split: Split, user: int, secret: Secret, purpose: str, *labels: int) -> np.ndarray:
    return np.argsort(secret.stream(purpose, *labels, split.user_id(user)).words(int(split.examples_per_user[user])))


def private_sampler(
    split: Split, mechanism: Mechanism, secret: Secret, share: slice = slice(None), ranking: Ranking | None = None
) -> Sampler:
    """Every host flips the same coins, and keeps its own `share` of the units."""
    group_size, rate = mechanism.group_size, mechanism.rate

    @functools.cache
    def best(user: int) -> list[int]:
        assert ranking
        breaking_ties = shuffled_examples(split, user, secret, "pool")
        return breaking_ties[np.argsort(ranking(user)[breaking_ties], kind="stable")[:group_size]].tolist()

    def choose(user: int, purpose: str, *labels: int) -> list[int]:
        """Up to G of a user's examples, without replacement."""
        count = int(split.examples_per_user[user])
        if count <= group_size:
            return list(range(count))
        if ranking:
            return best(user)
        return shuffled_examples(split, user, secret, purpose, *labels)[:group_size].tolist()

    def sample_users(step: int) -> list[Draw]:
        cohort = poisson(secret.stream("cohort", step), split.users, rate)[share]
        return [Draw(user, tuple(choose(user, "group", step))) for user in cohort.tolist()]

    if mechanism.method == "uls":
        return sample_users

    pool_starts = np.concatenate([[0], np.cumsum(pooled_counts(split, group_size))])

    def sample_examples(step: int) -> list[Draw]:
        taken = poisson(secret.stream("batch", step), int(pool_starts[-1]), rate)[share]
        users = np.searchsorted(pool_starts, taken, side="right") - 1
        slots = taken - pool_starts[users]
        # No step among the labels: a user's part of the pool is the same for the whole run.
        kept = {user: choose(user, "pool") for user in np.unique(users).tolist()}
        return [Draw(user, (kept[user][slot],)) for user, slot in zip(users.tolist(), slots, strict=True)]

    return sample_examples
