"""User inference (Kandpal et al. 2023, arXiv 2310.09266): guesses whether a person's text was in the training data.

A user's score is how much more likely training made a few of their examples.
"""

from typing import Any, NamedTuple

import numpy as np

from pipelines.dataset import Dataset, Split
from trainer.audit import statistics
from trainer.audit.target import NotApplicable, Target
from trainer.models.encoded import EncodedExample

_FALSE_POSITIVE_RATE = 0.01
_MIN_USERS = 5


class _Person(NamedTuple):
    split: Split
    user: int


def infer_users(target: Target, others: Dataset | None, users: int, examples_per_user: int) -> dict[str, Any]:
    """Returns how well the scores tell up to `users` members of the training data from as many outsiders."""
    rng = target.generator("inference")

    def sample_users(count: int) -> list[int]:
        return rng.choice(count, min(count, users), replace=False).tolist()

    def examples_of(people: list[_Person]) -> list[list[EncodedExample]]:
        """Returns some examples of each person who has any that the task can use."""
        found = []
        for split, user in people:
            numbers = rng.permutation(split.examples_per_user[user])[:examples_per_user]
            found.append(target.task.first_windows(split.stream_user(user, numbers)))
        return [examples for examples in found if examples]

    training_split, all_outsiders = target.training_split, _find_outsiders(target, others)
    members = examples_of([_Person(training_split, user) for user in sample_users(training_split.users)])
    outsiders = examples_of([all_outsiders[index] for index in sample_users(len(all_outsiders))])
    if min(len(members), len(outsiders)) < _MIN_USERS:
        raise NotApplicable(
            f"User inference needs {_MIN_USERS} users inside the training data and as many outside it, and found "
            f"{len(members)} and {len(outsiders)}. Give a dataset of other users as --outsiders."
        )
    scores = _mean_gains(target, members + outsiders)
    curve = statistics.roc(scores[: len(members)], scores[len(members) :])
    return {
        "auroc": curve.area,
        "auroc_interval": list(statistics.area_interval(curve.area, len(members), len(outsiders))),
        "tpr_at_1_percent_fpr": curve.true_positive_rate(_FALSE_POSITIVE_RATE),
        "members": len(members),
        "outsiders": len(outsiders),
        "examples_per_user": examples_per_user,
        "roc": {name: rates.tolist() for name, rates in curve._asdict().items()},
    }


def _find_outsiders(target: Target, others: Dataset | None) -> list[_Person]:
    """Returns the users of `others`, or else the run's held-out users, who are not among its training users."""
    if others:
        splits = [others.split(name) for name in ("train", "validation", "test")]
    else:
        splits = [target.dataset.split(name) for name in ("validation", "test")]
    training_split = target.training_split
    training_ids = {training_split.user_id(user) for user in range(training_split.users)}
    by_id: dict[bytes, _Person] = {}
    for split in splits:
        by_id |= {split.user_id(user): _Person(split, user) for user in range(split.users)}
    return [person for user_id, person in by_id.items() if user_id not in training_ids]


def _mean_gains(target: Target, examples_by_user: list[list[EncodedExample]]) -> np.ndarray:
    gains = target.gains(target.release, [example for examples in examples_by_user for example in examples])
    boundaries = np.cumsum([len(examples) for examples in examples_by_user])[:-1]
    return np.array([user_gains.mean() for user_gains in np.split(gains, boundaries)])
