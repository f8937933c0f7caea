"""A run's *spec*: its config, data, starting model, mechanism and cost, all fixed before the first step."""

import datetime
import logging
import secrets
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from accounting import Mechanism, epsilon_of
from pipelines.dataset import Dataset
from pipelines.dataset.disclosures import disclosures_of
from trainer.config import MODEL_PATH_KEYS, Config, Level, PlanningConfig, PrivacyConfig
from trainer.errors import TrainingError
from trainer.models.chat_template import NO_DATE
from trainer.models.locate import Location
from trainer.privacy.calibration import SCORE_SHARE_OF_DELTA, calibrate_mechanism, run_delta
from trainer.privacy.charges import Charge, Cost, total_cost
from trainer.privacy.disclosures import not_covered_by, up_to_date
from trainer.privacy.queries.private_score import score_mechanism
from trainer.runs.starting_point import StartingPoint

log = logging.getLogger("usertune")

# Version 2 added fields, all with defaults that mean what version 1 did.
FORMAT_VERSION = 2

_SIZE_KEYS = ("cohort_size", "batch_size")
_ADAPTIVE_CLIPPING_KEYS = ("clip_quantile", "clip_rate", "count_noise")
_KEYS_OF_PRIVATE_RUNS = (
    "epsilon",
    "noise_multiplier",
    "delta",
    "population",
    "population_factor",
    "clip_norm",
    "clipping",
    "noise_schedule",
    "bands",
    "score",
    "selection",
)


class FilesReference(BaseModel):
    """Says where a model's files were: in a folder, or at one commit on the hub."""

    reference: str
    hub_name: str | None
    revision: str | None


class BaseReference(FilesReference):
    """Identifies the starting model, so that a resume or an evaluation finds the very same one."""

    digest: str
    # If the starting model is a PEFT adapter, the model that it goes on.
    under_adapter: FilesReference | None = Field(default=None, exclude_if=lambda files: files is None)


class RunSpec(BaseModel):
    """The contents of private/run.json. It is written once, and a resume derives nothing in it again."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    config: Config
    # The dataset's path and fingerprint, and the size of its training split.
    data: str
    fingerprint: str
    users: int
    examples: int
    base: BaseReference
    charges: list[Charge]
    not_covered: list[str]
    # Whether `config.task.date` is the day on which the run began, because the user gave none.
    chose_date: bool = False

    @model_validator(mode="before")
    @classmethod
    def _keep_an_older_chat_undated(cls, stored: Any) -> Any:
        """Gives `NO_DATE` to a stored chat run that has no date, so that it reads the tokens that it began with."""
        match stored:
            case {"config": {"task": {"kind": "chat"} as task} as config} if "date" not in task:
                return {**stored, "config": {**config, "task": {**task, "date": NO_DATE}}, "chose_date": True}
        return stored

    @property
    def charge(self) -> Charge:
        """The charge for its training. The ones before it are its ancestors', its planning's and its score's."""
        return self.charges[-1]

    @property
    def score_mechanism(self) -> Mechanism | None:
        """The mechanism of the run's private score, if it has one."""
        return self.charges[-2].mechanism if self.charge.mechanism and self.config.privacy.score else None

    @property
    def cost(self) -> Cost:
        """The total of all its charges."""
        return total_cost(self.charges)


def make_spec(config: Config, dataset: Dataset, start: StartingPoint, chose_date: bool = False) -> RunSpec:
    """Returns the spec of a new run, and refuses one that cannot work or whose cost would be unknown."""
    split = dataset.split("train")
    if split.examples == 0:
        raise TrainingError(f"{config.data} has no training examples. Prepare it with smaller held-out shares.")
    _warn_of_unused_keys(config)
    own = own_charges(config, dataset)
    charges = [*_earlier_charges(config.privacy, start), *own]
    total_cost(charges)  # Refuses an ancestor with another privacy unit.
    not_covered = [
        *up_to_date(start.not_covered),
        *start.model.tokenizer.not_covered,
        *disclosures_of(dataset.manifest),
        *not_covered_by(config.privacy),
    ]
    location = start.location
    under_adapter = FilesReference(**_describe(location.base)) if location.base else None
    return RunSpec(
        config=config,
        data=dataset.path,
        fingerprint=dataset.fingerprint,
        users=split.users,
        examples=split.examples,
        base=BaseReference(**_describe(location), digest=start.digest, under_adapter=under_adapter),
        charges=charges,
        not_covered=list(dict.fromkeys(not_covered)),
        chose_date=chose_date,
    )


def with_date(config: Config, spec: RunSpec | None, today: datetime.date) -> Config:
    """Returns the config with a date for its chat template, if it has none: today, or the day that its run chose."""
    if config.task.kind != "chat" or config.task.date or (spec and not spec.chose_date):
        return config
    task = config.task.model_copy(update={"date": spec.config.task.date if spec else today})
    return config.model_copy(update={"task": task})


def with_current_disclosures(spec: RunSpec, dataset: Dataset) -> RunSpec:
    """Returns a stored spec with the sentences that its release must have, whichever version began the run."""
    sentences = [*up_to_date(spec.not_covered), *disclosures_of(dataset.manifest)]
    return spec.model_copy(update={"not_covered": list(dict.fromkeys(sentences))})


def check_level(level: Level, dataset: Dataset, name: str) -> None:
    """Refuses data that cannot give the guarantee asked for, so that nobody gets the weaker one by accident."""
    if dataset.public:
        raise TrainingError(
            f"{name} is a public corpus, with no users to protect. "
            "Set privacy.method=none, or prepare the data with --user-field or --example-level."
        )
    if dataset.example_level and level == "user":
        raise TrainingError(
            f"{name} has no users, so it can protect only single examples. "
            "Set privacy.level=example to accept that, or prepare the data with --user-field."
        )
    if not dataset.example_level and level == "example":
        raise TrainingError(f"{name} has users, whom training protects whole. Remove `privacy.level`.")


def check_same_settings(spec: RunSpec, config: Config, fingerprint: str) -> None:
    """Refuses a resume that would not replay the run. A path may be spelt differently if its contents are the same."""
    remedy = "A resume may change only `execution`: undo that, or train into a new --out."
    if fingerprint != spec.fingerprint:
        raise TrainingError(f"{config.data} is not the dataset that this run began with. {remedy}")
    may_change: Any = {"data": True, "execution": True, "model": MODEL_PATH_KEYS}
    before, now = spec.config.model_dump(exclude=may_change), config.model_dump(exclude=may_change)
    for section, settings in before.items():
        for key in settings | now[section]:  # Some keys are left out while they are unset.
            if (value := settings.get(key)) != now[section].get(key):
                raise TrainingError(f"`{section}.{key}` was {value} and is now {now[section].get(key)}. {remedy}")


def _describe(location: Location) -> dict[str, Any]:
    return {"reference": location.reference, "hub_name": location.hub_name, "revision": location.revision}


def own_charges(config: Config, dataset: Dataset) -> list[Charge]:
    """Returns what this run will cost: its score if it has one, and last its training."""
    privacy, split = config.privacy, dataset.split("train")

    def charge(kind: Any, **fields: Any) -> Charge:
        fixed_seed = privacy.seed is not None
        return Charge(id=secrets.token_hex(16), kind=kind, unit=dataset.unit, fixed_seed=fixed_seed, **fields)

    if privacy.sampling is None:
        return [charge("public" if dataset.public else "non_private")]
    check_level(privacy.level, dataset, config.data)
    adds_score = privacy.score is not None and not dataset.manifest.is_split_by_user
    mechanism, delta = calibrate_mechanism(privacy.sampling, privacy, split, config.training.steps, adds_score)
    training = charge("training", mechanism=mechanism, epsilon=epsilon_of(mechanism, delta), delta=delta)
    if privacy.score is None:
        return [training]
    if adds_score:
        delta = run_delta(privacy, split) * SCORE_SHARE_OF_DELTA
    mechanism = score_mechanism(privacy.score, delta)
    apart_from = None if adds_score else training.id
    epsilon = epsilon_of(mechanism, delta)
    return [charge("score", mechanism=mechanism, epsilon=epsilon, delta=delta, apart_from=apart_from), training]


def _earlier_charges(privacy: PrivacyConfig, start: StartingPoint) -> list[Charge]:
    """Returns what was spent before this run: by every run that it descends from, and by its planning."""
    planning = planning_charges(privacy.planning)
    # One plan may serve both a run and its ancestor, and was paid for only once.
    charges = list(dict.fromkeys([*start.charges, *planning]))
    if not set(privacy.planning.after) <= {charge.id for charge in charges}:
        raise TrainingError(
            "These settings were planned with a model that was trained on users' data, and this run does not start "
            "from it, so its cost would be lost. Start from that model, or plan afresh with another --out."
        )
    return charges


def planning_charges(planning: PlanningConfig) -> list[Charge]:
    """Returns a plan's surveys as a release lists them."""
    return [Charge(kind="planning", delta=0, **one.model_dump(exclude={"populations"})) for one in planning.charges]


def _warn_of_unused_keys(config: Config) -> None:
    def warn(section: str, keys: Iterable[str], cause: str) -> None:
        set_by_user = getattr(config, section).model_dump(exclude_unset=True, exclude_none=True)
        for key in keys:
            if key in set_by_user:
                log.warning("Warning: `%s.%s` has no effect with %s.", section, key, cause)

    privacy, tuning = config.privacy, config.tuning
    if privacy.sampling:
        unused_by_method = tuple(key for key in _SIZE_KEYS if key != privacy.sampling.size_key)
    else:
        unused_by_method = _KEYS_OF_PRIVATE_RUNS
    warn("privacy", unused_by_method, f"the method {privacy.method}")
    if privacy.clipping != "adaptive":
        warn("privacy", _ADAPTIVE_CLIPPING_KEYS, f"{privacy.clipping} clipping")
    if config.training.optimizer not in ("adam", "tensor_adam"):
        warn("training", ("beta1", "beta2"), f"the optimizer {config.training.optimizer}")
    if config.training.decay == "none":
        warn("training", ("decay_share",), "`training.decay: none`")
    unused_by_tuning = [key for key, _ in tuning if key != "method" and key not in tuning.in_effect]
    warn("tuning", unused_by_tuning, f"the method {tuning.method}")
