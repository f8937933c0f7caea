"""Draws real texts from a split, so that no one user dominates them."""

import bisect
import itertools

import numpy as np

from pipelines.dataset import Split
from trainer.synthesis.quality.texts import ComparedText, TextForm

# No user gives more than this share of the texts, or with few users, more than twice an even share.
_MAX_SHARE_OF_ONE_USER = 0.05


def draw_across_users(split: Split, form: TextForm, count: int, rng: np.random.Generator) -> list[ComparedText]:
    """Returns up to `count` texts that the task can use: one from each user, then a second from each, and so on.

    The start of the result is therefore such a draw too. In a public corpus each document counts as a user.
    """
    sizes = _examples_per_user(split)
    allowed = np.minimum(sizes, _most_from_one_user(sizes))
    wanted = count
    while True:
        users, numbers = _take_turns(sizes, allowed, wanted, rng)
        usable = filter(None, map(form.of_example, split.stream(numbers), users.tolist()))
        texts = list(itertools.islice(usable, count))
        if len(texts) == count or wanted >= allowed.sum():
            return texts
        wanted *= 4


def draw_any(split: Split, form: TextForm, count: int, rng: np.random.Generator) -> list[ComparedText]:
    """Returns those that the task can use of a split's texts, or of `count` random ones if it has more."""
    numbers = np.sort(rng.choice(split.examples, min(count, split.examples), replace=False))
    users = np.searchsorted(np.cumsum(_examples_per_user(split)), numbers, side="right")
    return list(filter(None, map(form.of_example, split.stream(numbers), users.tolist())))


def share_users(first: Split, second: Split) -> bool:
    """Returns whether any user has texts in both splits. Give the smaller one first."""
    ids = set(map(first.user_id, range(first.users)))
    return not ids.isdisjoint(map(second.user_id, range(second.users)))


def _examples_per_user(split: Split) -> np.ndarray:
    return split.examples_per_user if split.users else np.ones(split.examples, np.int64)


def _most_from_one_user(sizes: np.ndarray) -> int:
    """Returns the highest cap on each user's texts under which no user has too large a share of them."""
    share = max(_MAX_SHARE_OF_ONE_USER, 2 / max(1, len(sizes)))
    caps = range(1, int(sizes.max(initial=1)) + 1)
    return bisect.bisect_left(caps, True, key=lambda cap: cap > share * np.minimum(sizes, cap).sum())


def _take_turns(
    sizes: np.ndarray, allowed: np.ndarray, wanted: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the users and the numbers of `wanted` random examples, or of all that are allowed, round by round."""
    users = rng.permutation(len(sizes))[:wanted]
    possible_rounds = range(int(allowed.max(initial=0)))
    rounds = bisect.bisect_left(possible_rounds, wanted, key=lambda count: np.minimum(allowed[users], count).sum())
    firsts = np.cumsum(sizes) - sizes
    draws = sorted(
        (turn, place, user, firsts[user] + number)
        for place, user in enumerate(users)
        for turn, number in enumerate(rng.choice(sizes[user], min(allowed[user], rounds), replace=False))
    )
    table = np.array(draws[:wanted], np.int64).reshape(-1, 4)
    return table[:, 2], table[:, 3]
