"""Checks on a sample that a task can use a dataset, before any privacy is spent on it."""

import logging

import numpy as np

from pipelines.dataset import Split
from trainer.data.tasks import Task
from trainer.errors import TrainingError

log = logging.getLogger("usertune")

_SAMPLE_SIZE = 256


def check_usable(task: Task, split: Split, name: str) -> None:
    """Refuses data that would teach the task nothing, and warns if only some of it is usable."""
    # One example from each of many users, so that no single user decides.
    pairs = [(user, user % split.examples_per_user[user]) for user in evenly_spaced(split.users, _SAMPLE_SIZE)]
    sample = split.flat_numbers(pairs) if pairs else np.array(evenly_spaced(split.examples, _SAMPLE_SIZE))
    unusable = len(sample) - len(task.first_windows(split.stream(sample)))
    if unusable == len(sample):
        raise TrainingError(f"None of {len(sample)} examples from all over {name} has {task.NEEDS}. Check `task`.")
    if unusable:
        log.warning(
            "Warning: %d of %d sampled examples lack %s, and count for nothing.", unusable, len(sample), task.NEEDS
        )
    if task.kind == "text" and not task.conversations and split.read_flat(sample[:1])[0].messages:
        log.info(
            "These are conversations. Set task.kind=chat to learn only the responses, in the model's template, or "
            "task.conversations=true to learn to write whole ones."
        )


def evenly_spaced(total: int, max_count: int) -> list[int]:
    """Returns up to `max_count` of the numbers in range(total), evenly spaced."""
    count = min(total, max_count)
    return [number * total // count for number in range(count)]
