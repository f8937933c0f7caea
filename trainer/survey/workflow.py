"""Takes a survey of a dataset for the planner, or uses the last one again."""

import functools
import hashlib
import json
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from accounting import epsilon_of_queries
from pipelines.dataset import Dataset, open_dataset
from trainer.config import PlanningCharge, PlanningConfig, SurveyConfig
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.privacy.queries.survey import doubtful_answers, measure_exactly, measure_privately
from trainer.privacy.secret import Secret
from trainer.runs.spec import check_level
from trainer.runs.starting_point import open_starting_point
from trainer.survey.history import Reading, Survey, SurveyHistory
from trainer.survey.norms import user_norms
from trainer.survey.reserving import PlanOwner, reserve
from trainer.training.setup import Setup, configure_process, set_up

log = logging.getLogger("usertune")


class SurveyRequest(NamedTuple):
    """What to survey, and how."""

    data: str
    reading: Reading
    group_sizes: Sequence[int]
    # The expected number of users whose gradients are measured.
    sample_size: int
    # The ε for planning and training together, and the share of it that a private survey spends.
    total_epsilon: float
    share: float
    # Whether to take a new survey even if the last one still applies.
    again: bool
    owner: PlanOwner

    @property
    def epsilon(self) -> float:
        """What a private survey spends."""
        return self.share * self.total_epsilon


def ensure_survey(history: SurveyHistory, request: SurveyRequest, config: SurveyConfig) -> SurveyHistory:
    """Returns the history with a survey that fits the request: the one it has, or a new one whose cost is added."""
    dataset = open_dataset(request.data)
    split = dataset.split("train")
    if dataset.unit is None or split.users < 2:
        raise TrainingError(f"{request.data} has no training users to plan for. Prepare it with --user-field.")
    check_level(config.privacy.level, dataset, request.data)
    start = open_starting_point(config)
    setup = set_up(config, start.model)
    check_usable(setup.task, split, request.data)
    history = history.with_charges(PlanningConfig(after=start.private_charge_ids))
    subject = _subject(dataset, config, start.digest)
    if history.survey and not request.again:
        if (history.survey.reading, history.survey.subject) == (request.reading, subject):
            log.info("Using the earlier survey again, which costs nothing more.")
            return history
        if request.reading == "private" and history.spent.charges:
            raise TrainingError(
                "This plan's survey was of other data, or of another model or tuning. A new one spends more of ε: "
                "pass --again to do that."
            )
    if request.reading == "private" and math.fsum([history.spent.epsilon, request.epsilon]) >= request.total_epsilon:
        raise TrainingError(
            f"Planning has spent ε = {history.spent.epsilon:.4g}, and another survey would leave nothing of "
            f"{request.total_epsilon:g} for training. Leave out --again, or lower --share."
        )
    configure_process(config.execution)
    seed, charge_id = config.privacy.seed, None
    if request.reading == "private":
        charge_id = reserve(request.owner, dataset, request.epsilon, seed, start.charges)
    log.info("Surveying %s, with the gradients of about %d users.", request.data, request.sample_size)
    return history.with_survey(*_take_survey(request, dataset, setup, subject, seed, charge_id))


def _take_survey(
    request: SurveyRequest, dataset: Dataset, setup: Setup, subject: str, seed: int | None, charge_id: str | None
) -> tuple[Survey, PlanningConfig]:
    """Returns a new survey, and what it took from the data. A private one has the `charge_id` that it reserved."""
    split, group_sizes = dataset.split("train"), request.group_sizes
    secret = Secret.fresh() if seed is None else Secret.from_seed(seed)
    norms_of = functools.partial(user_norms, setup, split, group_sizes=group_sizes, secret=secret)
    if charge_id is None:
        facts = measure_exactly(split, norms_of, group_sizes, request.sample_size, secret)
        cost = PlanningConfig(uncharged=("data" if request.reading == "uncharged" else "proxy",))
        return Survey(reading=request.reading, subject=subject, facts=facts), cost
    facts, queries = measure_privately(split, norms_of, group_sizes, request.sample_size, request.epsilon, secret)
    assert dataset.unit, "a public corpus was refused"
    charge = PlanningCharge(
        id=charge_id,
        unit=dataset.unit,
        epsilon=epsilon_of_queries(queries),
        queries=queries,
        populations=(facts.users, facts.pooled),
        fixed_seed=seed is not None,
    )
    survey = Survey(reading=request.reading, subject=subject, facts=facts, doubts=doubtful_answers(facts, queries))
    return survey, PlanningConfig(charges=(charge,))


def _subject(dataset: Dataset, config: SurveyConfig, model_digest: str) -> str:
    """Returns a hash of all that a survey's answers depend on."""
    settings = config.model_dump(
        mode="json",
        include={"model": {"sequence_length", "window"}, "task": True, "tuning": True},
        exclude_defaults=True,
    )
    return hashlib.sha256(json.dumps([dataset.fingerprint, model_digest, settings]).encode()).hexdigest()
