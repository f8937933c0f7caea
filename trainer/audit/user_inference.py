"""User inference (Kandpal et al. 2023, arXiv 2310.09266): guesses whether a person's text was in the training data.

A user's plain score is how much more likely training made a few of their examples. `gains` also has a calibrated one.
"""

from typing import Any, NamedTuple

import numpy as np

from pipelines.dataset import Dataset, Split
from trainer.audit import gains, statistics
from trainer.audit.target import NotApplicable, Target
from trainer.models.encoded import EncodedExample

_MIN_USERS = 5
# About the best that the attack has reached after one pass without privacy (docs/results/methods.md).
_AUROC_IF_READ_ONCE = 0.75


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
    people = members + outsiders
    found = target.gains(target.release, people)
    plain_scores = gains.total_gains(found, len(people)) / [len(examples) for examples in people]
    passes = _passes_over_the_data(target)
    return _outcome(plain_scores, len(members)) | {
        "calibrated": _outcome(gains.calibrated_scores(found, len(people)), len(members)),
        "members": len(members),
        "outsiders": len(outsiders),
        "examples_per_user": examples_per_user,
        "passes": passes,
        "too_short": is_too_short(passes, [len(examples) for examples in members], len(outsiders)),
    }


def is_too_short(passes: float, examples_by_member: list[int], outsiders: int) -> bool:
    """Returns whether a run of this size reads so little that the attack could not be told from chance without privacy.

    The attack can only guess at a member of whom no scored example was read.
    """
    share_read = np.mean(1 - (1 - min(passes, 1.0)) ** np.array(examples_by_member))
    expected_area = share_read * _AUROC_IF_READ_ONCE + (1 - share_read) * 0.5
    lowest_area, _ = statistics.area_interval(expected_area, len(examples_by_member), outsiders)
    return bool(passes < 1 and lowest_area <= 0.5)


def _passes_over_the_data(target: Target) -> float:
    """Returns the examples that the run's steps have room for, over those in the training split."""
    config, mechanism = target.config, target.spec.charge.mechanism
    examples_in_a_step = config.privacy.expected_units * (mechanism.examples_per_unit if mechanism else 1)
    return config.training.steps * examples_in_a_step / target.training_split.examples


def _outcome(scores: np.ndarray, members: int) -> dict[str, Any]:
    """Returns how well the scores tell the first `members` people from the rest."""
    curve = statistics.roc(scores[:members], scores[members:])
    return {
        "auroc": curve.area,
        "auroc_interval": list(statistics.area_interval(curve.area, members, len(scores) - members)),
        "tpr_at_1_percent_fpr": curve.true_positive_rate(0.01),
        "tpr_at_10_percent_fpr": curve.true_positive_rate(0.1),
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
