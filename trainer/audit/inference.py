"""User inference (Kandpal et al. 2023, arXiv 2310.09266): was this person's text in the training data?"""

from typing import Any

import numpy as np

from pipelines.dataset import Dataset, Split
from trainer.audit import statistics
from trainer.audit.subject import NotApplicable, Subject

_FALSE_POSITIVES = 0.01
_LEAST_USERS = 5

Person = tuple[Split, int]


def infer_users(subject: Subject, others: Dataset | None, users: int, examples_per_user: int) -> dict[str, Any]:
    """Outsiders are the held-out users, or those of `others`, who are not among the training users."""
    training, rng = subject.training, subject.generator("inference")
    pools = [others.split(name) for name in ("train", "validation", "test")] if others else []
    pools = pools or [subject.dataset.split(name) for name in ("validation", "test")]
    seen = set(map(training.user_id, range(training.users)))
    unseen = {pool.user_id(user): (pool, user) for pool in pools for user in range(pool.users)}
    outsiders = [person for name, person in unseen.items() if name not in seen]

    def texts_of(person: Person) -> list[np.ndarray]:
        split, user = person
        numbers = rng.permutation(split.examples_per_user[user])[:examples_per_user]
        encoded = subject.task.encode(split.read([(user, number) for number in numbers]))
        return [subject.task.window(tokens) for tokens in encoded if len(tokens)]

    def some(count: int) -> list[int]:
        return rng.choice(count, min(count, users), replace=False).tolist()

    inside = list(filter(None, (texts_of((training, user)) for user in some(training.users))))
    outside = list(filter(None, (texts_of(outsiders[number]) for number in some(len(outsiders)))))
    if min(len(inside), len(outside)) < _LEAST_USERS:
        raise NotApplicable(
            f"User inference needs {_LEAST_USERS} users inside the training data and as many outside it, and found "
            f"{len(inside)} and {len(outside)}. Give a dataset of other users as --outsiders."
        )
    people = inside + outside
    gains = subject.gains(subject.release, [example for person in people for example in person])
    scores = np.array([own.mean() for own in np.split(gains, np.cumsum([len(person) for person in people])[:-1])])
    curve = statistics.roc(scores[: len(inside)], scores[len(inside) :])
    return {
        "auroc": curve.area,
        "auroc_interval": list(statistics.area_interval(curve.area, len(inside), len(outside))),
        "tpr_at_1_percent_fpr": curve.true_positive_rate(_FALSE_POSITIVES),
        "members": len(inside),
        "outsiders": len(outside),
        "examples_per_user": examples_per_user,
        "roc": {name: rates.tolist() for name, rates in curve._asdict().items()},
    }
