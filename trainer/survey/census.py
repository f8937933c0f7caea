"""Takes a census for a plan that follows a recipe, or uses the last one again.

A *census* is the least that such a plan needs of the data: about how many users there are and, if the plan has to fill
a given time, how long their examples are. It asks nothing whose answer could not change the plan.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Sequence

import numpy as np

from accounting import Query, epsilon_of_queries
from pipelines.dataset import Dataset, Split
from trainer.config import PlanningCharge, PlanningConfig
from trainer.data.tasks import Task, pick_first
from trainer.errors import TrainingError
from trainer.privacy.queries.survey import count_users_privately, mean_privately
from trainer.privacy.sampling import shuffled_examples
from trainer.privacy.secret import Secret
from trainer.survey.history import Census, SurveyHistory
from trainer.survey.reserving import PlanOwner, reserve

log = logging.getLogger("usertune")

# What each question costs, as a share of the plan's ε.
SHARE_PER_QUESTION = 0.01

# The number of an example's inputs -> the tokens of its padded row.
Padding = Callable[[int], int]


def ensure_census(
    history: SurveyHistory,
    dataset: Dataset,
    task: Task,
    padding: Padding | None,
    epsilon: float,
    seed: int | None,
    again: bool,
    owner: PlanOwner,
) -> SurveyHistory:
    """Returns the history with a census of the dataset: the one it has, or a new one whose cost is added.

    With `padding` the census also has the mean length of a user's row. `epsilon` is the plan's whole budget.
    """
    census = None if again else history.census
    if census and census.fingerprint != dataset.fingerprint:
        raise TrainingError(
            "This plan's count was of other data, and a new one spends more of ε. "
            "Give `plan` --again, or `fit` a new --out."
        )
    asks_lengths = padding is not None and (census is None or census.lengths_subject != _lengths_subject(task))
    questions = (census is None) + asks_lengths
    if not questions:
        log.info("Using the earlier count again, which costs nothing more.")
        return history
    charge_id = reserve(owner, dataset, questions * SHARE_PER_QUESTION * epsilon, seed, earlier=())
    split, queries = dataset.split("train"), []
    secret = Secret.fresh() if seed is None else Secret.from_seed(seed)
    if census is None:
        users, query = count_users_privately(split, SHARE_PER_QUESTION * epsilon, secret)
        census = Census(fingerprint=dataset.fingerprint, users=users)
        queries.append(query)
    if padding and asks_lengths:

        def lengths_of(users: Sequence[int]) -> np.ndarray:
            return row_lengths(split, users, task, padding, secret)

        cost = SHARE_PER_QUESTION * epsilon
        mean, query = mean_privately("row lengths", split, lengths_of, task.length, census.users, cost, secret)
        census = census.model_copy(update={"mean_row_length": mean, "lengths_subject": _lengths_subject(task)})
        queries.append(query)
    charged = PlanningConfig(charges=(_charge_for(charge_id, queries, dataset, census, fixed_seed=seed is not None),))
    return history.with_charges(charged).model_copy(update={"census": census})


def row_lengths(split: Split, users: Sequence[int], task: Task, padding: Padding, secret: Secret) -> np.ndarray:
    """Returns, for each user, the padded length of a random example of theirs. One that the task cannot use has 0."""
    pairs = [(user, shuffled_examples(split, user, secret, "census example")[0]) for user in users]
    windows = task.windows(split.stream(split.flat_numbers(pairs)), itertools.repeat(pick_first))
    return np.array([0 if window is None else padding(window.input_count) for window in windows], np.int64)


def _charge_for(
    charge_id: str, queries: Sequence[Query], dataset: Dataset, census: Census, fixed_seed: bool
) -> PlanningCharge:
    assert dataset.unit, "a public corpus was refused"
    return PlanningCharge(
        id=charge_id,
        unit=dataset.unit,
        epsilon=epsilon_of_queries(queries),
        queries=tuple(queries),
        populations=(census.users,),
        fixed_seed=fixed_seed,
    )


def _lengths_subject(task: Task) -> str:
    """Returns a hash of what the lengths depend on, beside the data."""
    return hashlib.sha256(json.dumps([task.kind, task.length, task.tokenizer.fingerprint()]).encode()).hexdigest()
