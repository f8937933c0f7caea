"""Poisson sampling of users (ULS) and of capped examples (ELS), after Charles et al. 2024, arXiv 2407.07737.

Guarantee: at each step every unit is drawn independently of all others, with a probability of at most the
mechanism's `rate_in_turn`, and one user owns at most `units_per_user` units. No draw is truncated or repeated, and an
empty one is a step like any other. Which of a user's examples are used depends on that user's id and data alone.

With banded noise the users take turns, as `accounting.bands` describes. A user's turn depends on their id alone.

A draw is a function of the secret and the step's number, so a resume replays it.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, assert_never

import numpy as np

from accounting import Mechanism, SamplingMethod
from pipelines.dataset import Split
from trainer.privacy.secret import Secret, Stream

_COINS_AT_ONCE = 1 << 16


class Draw(NamedTuple):
    """One sampled unit: a user's number in the split, and the numbers of some of that user's examples."""

    user: int
    examples: tuple[int, ...]


# A step's number -> the units drawn at that step.
Sampler = Callable[[int], list[Draw]]
# A user's number -> a value for each of that user's examples. The examples with the lowest values are used.
Ranking = Callable[[int], np.ndarray]


def threshold(rate: float) -> int:
    """Returns rate · 2⁶⁴ rounded down, so that the true rate never exceeds the accounted one."""
    return int(Fraction(rate) * 2**64)


def poisson(stream: Stream, population: int, rate: float) -> np.ndarray:
    """Returns the members of range(population) whose own 64-bit coin falls below the threshold."""
    limit = threshold(rate)
    if limit == 2**64:
        return np.arange(population)
    drawn = [np.empty(0, np.int64)]
    for start in range(0, population, _COINS_AT_ONCE):
        coins = stream.words(min(_COINS_AT_ONCE, population - start))
        drawn.append(start + np.flatnonzero(coins < np.uint64(limit)))
    return np.concatenate(drawn)


def pooled_counts(split: Split, group_size: int) -> np.ndarray:
    """Returns how many examples each user has in the pool that ELS samples from."""
    return np.minimum(split.examples_per_user, group_size)


def shuffled_examples(split: Split, user: int, secret: Secret, purpose: str, *labels: int) -> np.ndarray:
    """Returns a user's example numbers in a random order. It is keyed by the user's id, so no other user affects it."""
    stream = secret.stream(purpose, *labels, split.user_id(user))
    return np.argsort(stream.words(int(split.examples_per_user[user])))


def users_by_turn(split: Split, bands: int, secret: Secret) -> list[np.ndarray]:
    """Returns the numbers of the users in each turn.

    Each user's turn is a keyed hash of their id. Dealing the users out evenly would let one user move the others.
    """
    if bands == 1:
        return [np.arange(split.users)]
    hashes = (int.from_bytes(secret.subkey("turn", split.user_id(user))) for user in range(split.users))
    turns = np.fromiter((hashed % bands for hashed in hashes), np.int64, split.users)
    return [np.flatnonzero(turns == turn) for turn in range(bands)]


def private_sampler(
    split: Split, mechanism: Mechanism, secret: Secret, share: slice = slice(None), ranking: Ranking | None = None
) -> Sampler:
    """Returns step -> the units drawn, each independently at the mechanism's rate.

    All hosts draw the same units, and each keeps its `share` of them.
    """
    groups = _Groups(split, mechanism.group_size, secret, ranking)
    match mechanism.method:
        case SamplingMethod.ULS:
            return _user_sampler(split, mechanism, secret, share, groups)
        case SamplingMethod.ELS:
            return _example_sampler(split, mechanism, secret, share, groups)
        case _:
            assert_never(mechanism.method)


class _Groups:
    """Chooses up to `group_size` of a user's examples, at random or by a ranking."""

    def __init__(self, split: Split, group_size: int, secret: Secret, ranking: Ranking | None) -> None:
        self._split = split
        self._group_size = group_size
        self._secret = secret
        self._ranking = ranking
        self._best_ranked = functools.cache(self._find_best_ranked)

    def choose(self, user: int, purpose: str, *labels: int) -> list[int]:
        """Returns the numbers of distinct examples. The same purpose and labels give the same choice."""
        count = int(self._split.examples_per_user[user])
        if count <= self._group_size:
            return list(range(count))
        if self._ranking:
            return self._best_ranked(user)
        return shuffled_examples(self._split, user, self._secret, purpose, *labels)[: self._group_size].tolist()

    def _find_best_ranked(self, user: int) -> list[int]:
        assert self._ranking
        # Sorting a shuffled order breaks ties at random.
        shuffled = shuffled_examples(self._split, user, self._secret, "pool")
        best_first = np.argsort(self._ranking(user)[shuffled], kind="stable")
        return shuffled[best_first[: self._group_size]].tolist()


def _user_sampler(split: Split, mechanism: Mechanism, secret: Secret, share: slice, groups: _Groups) -> Sampler:
    """ULS: each drawn user is one unit, with a group of examples that is chosen afresh at every step."""
    turns = users_by_turn(split, mechanism.bands, secret)

    def sample(step: int) -> list[Draw]:
        users = turns[step % mechanism.bands]
        cohort = users[poisson(secret.stream("cohort", step), len(users), mechanism.rate_in_turn)[share]]
        return [Draw(user, tuple(groups.choose(user, "group", step))) for user in cohort.tolist()]

    return sample


def _example_sampler(split: Split, mechanism: Mechanism, secret: Secret, share: slice, groups: _Groups) -> Sampler:
    """ELS: each drawn example is one unit, from a pool that holds one group of each user's examples."""
    turns = users_by_turn(split, mechanism.bands, secret)
    counts = pooled_counts(split, mechanism.group_size)
    starts_by_turn = [np.concatenate([[0], np.cumsum(counts[users])]) for users in turns]

    def sample(step: int) -> list[Draw]:
        users_in_turn, pool_starts = turns[step % mechanism.bands], starts_by_turn[step % mechanism.bands]
        drawn = poisson(secret.stream("batch", step), int(pool_starts[-1]), mechanism.rate_in_turn)[share]
        places_in_turn = np.searchsorted(pool_starts, drawn, side="right") - 1
        users, places_in_group = users_in_turn[places_in_turn], drawn - pool_starts[places_in_turn]
        # The step is not among the labels, so a user's part of the pool stays the same for the whole run.
        pooled = {user: groups.choose(user, "pool") for user in np.unique(users).tolist()}
        return [Draw(user, (pooled[user][place],)) for user, place in zip(users.tolist(), places_in_group, strict=True)]

    return sample
