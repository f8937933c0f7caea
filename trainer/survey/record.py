"""The file beside a plan that remembers its survey, and all that surveys for it have cost. It is private."""

import hashlib
import json
import logging
import math
import secrets
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from accounting import epsilon_of_queries
from accounting.planner import Facts
from pipelines.dataset import Dataset, open_dataset
from trainer.config import Config, PlanningCharge, PlanningConfig
from trainer.data.tasks import task_for
from trainer.errors import TrainingError
from trainer.hardware import allocator, devices
from trainer.models.starting import starting_point
from trainer.models.storage import Model
from trainer.privacy import survey as measure
from trainer.privacy.secret import Secret
from trainer.runs.spec import check_level
from trainer.runs.verification import ancestry
from trainer.survey.norms import user_norms

log = logging.getLogger("usertune")

FORMAT_VERSION = 1

Reading = Literal["private", "uncharged", "proxy"]


class Survey(BaseModel):
    reading: Reading
    # Of the data, the model and the tuning. While it stays the same, the answers serve again.
    subject: str
    facts: Facts
    doubts: list[str] = []


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    survey: Survey | None = None
    spent: PlanningConfig = PlanningConfig()
    # The SHA-256 of the config as it was last written, which shows whether someone has edited it since.
    written: str | None = None

    def owing(self, more: PlanningConfig) -> "Record":
        return self.model_copy(update={"spent": self.spent.joined(more)})


def surveyed(
    record: Record,
    reading: Reading,
    data: str,
    config: Config,
    *,
    group_sizes: Sequence[int],
    sample: int,
    epsilon: float,
    share: float,
    again: bool,
) -> Record:
    """The record with a survey of `data`: the one that it has, or else a new one, whose cost is added."""
    dataset = open_dataset(data)
    split = dataset.split("train")
    if dataset.unit is None or split.users < 2:
        raise TrainingError(f"{data} has no training users to plan for. Prepare it with --user-field.")
    check_level(config, dataset, data)
    model, location = starting_point(config)
    task_for(config, model.tokenizer).check(split, data)
    ancestor = ancestry(location) if config.model.name else None
    earlier = tuple(charge.id for charge in (ancestor.charges if ancestor else ()) if charge.kind != "public")
    record = record.owing(PlanningConfig(after=earlier))
    subject = _subject(dataset, model, config)
    if record.survey and not again:
        if (record.survey.reading, record.survey.subject) == (reading, subject):
            log.info("Using the earlier survey again, which costs nothing more.")
            return record
        if reading == "private" and record.spent.charges:
            raise TrainingError(
                "This plan's survey was of other data, or of another model or tuning. A new one spends more of ε: "
                "pass --again to do that."
            )
    if reading == "private" and math.fsum([record.spent.epsilon, share * epsilon]) >= epsilon:
        raise TrainingError(
            f"Planning has spent ε = {record.spent.epsilon:.4g}, and another survey would leave nothing of "
            f"{epsilon:g} for training. Leave out --again, or lower --share."
        )
    allocator.keep_freed_memory()
    if config.execution.compilation_cache:
        devices.use_compilation_cache()
    seed = config.privacy.seed
    secret = Secret.fresh() if seed is None else Secret.from_seed(seed)

    def norms_of(users: Sequence[int]) -> np.ndarray:
        return user_norms(split, users, group_sizes, model, config, secret)

    log.info("Surveying %s, with the gradients of about %d users.", data, sample)
    if reading != "private":
        survey = Survey(
            reading=reading, subject=subject, facts=measure.exactly(split, norms_of, group_sizes, sample, secret)
        )
        read = PlanningConfig(uncharged=("data" if reading == "uncharged" else "proxy",))
        return record.owing(read).model_copy(update={"survey": survey})
    facts, queries = measure.privately(split, norms_of, group_sizes, sample, share * epsilon, secret)
    charge = PlanningCharge(
        id=secrets.token_hex(16),
        unit=dataset.unit,
        epsilon=epsilon_of_queries(queries),
        queries=queries,
        populations=(facts.users, facts.pooled),
        fixed_seed=seed is not None,
    )
    survey = Survey(reading=reading, subject=subject, facts=facts, doubts=measure.doubts(facts, queries))
    return record.owing(PlanningConfig(charges=(charge,))).model_copy(update={"survey": survey})


def _subject(dataset: Dataset, model: Model, config: Config) -> str:
    settings = config.model_dump(
        include={"model": {"sequence_length", "window"}, "task": True, "tuning": True}, exclude_defaults=True
    )
    return hashlib.sha256(json.dumps([dataset.fingerprint, model.digest(), settings]).encode()).hexdigest()
