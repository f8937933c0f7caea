"""Fixes a run's mechanism and cost before the first step, and refuses what cannot work."""

import logging
import secrets
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict

from accounting import epsilon_of, sampling_method
from pipelines.dataset import Dataset
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.models.locate import Location
from trainer.models.storage import Model
from trainer.privacy.calibration import calibrated, left_out_of_planning, read_for_free
from trainer.runs.statement import Charge, Cost, Statement, total_cost

log = logging.getLogger("usertune")

FORMAT_VERSION = 1

_PEOPLE_NOT_COVERED = {
    "user": (
        "A person with several accounts counts as several users, and is protected less.",
        "People who share an account, or whose ids differ only in case or formatting, count as one user: "
        "the guarantee is for them together.",
        "People quoted or described in other users' text are not protected.",
    ),
    "example": (
        "The guarantee is for single examples, not for users: a person who wrote or appears in several is "
        "protected less, and with many not at all.",
    ),
}
_NEVER_COVERED = (
    "The accounting assumes real arithmetic; training uses floating point.",
    "Choosing this run, or its settings, by scores on private data is not charged.",
    "The pretrained model, its vocabulary and any data declared public are taken to hold no private text.",
)
_ADAPTIVE_KEYS = ("clip_quantile", "clip_rate", "count_noise")
_UNUSED_KEYS = {
    "uls": ("batch_size",),
    "els": ("cohort_size",),
    "none": (
        *("epsilon", "noise_multiplier", "delta", "population", "population_factor"),
        *("clip_norm", "clipping", "noise_schedule", "selection"),
    ),
}


class Base(BaseModel):
    """The starting model, so that a resume or an evaluation finds the very same one."""

    reference: str
    hub_name: str | None
    revision: str | None
    digest: str


class Plan(BaseModel):
    """private/run.json. It is written once, and a resume derives nothing in it again."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    config: Config
    data: str
    fingerprint: str
    users: int
    examples: int
    base: Base
    charges: list[Charge]
    not_covered: list[str]

    @property
    def charge(self) -> Charge:
        """This run's own. The ones before it are its ancestors' and its planning's."""
        return self.charges[-1]

    @property
    def cost(self) -> Cost:
        return total_cost(self.charges)


def make_plan(config: Config, dataset: Dataset, model: Model, base: Location, ancestor: Statement | None) -> Plan:
    privacy, split = config.privacy, dataset.split("train")
    if split.examples == 0:
        raise TrainingError(f"{config.data} has no training examples. Prepare it with smaller held-out shares.")
    _warn_of_unused_keys(config)
    fields: dict[str, Any] = {"kind": "public" if dataset.public else "non_private"}
    not_covered = [*(ancestor.not_covered if ancestor else ()), *model.tokenizer.not_covered, *dataset.not_covered]
    if privacy.method != "none":
        check_level(config, dataset, config.data)
        mechanism, delta = calibrated(sampling_method(privacy.method), privacy, split, config.training.steps)
        fields = {
            "kind": "training",
            "mechanism": mechanism,
            "epsilon": epsilon_of(mechanism, delta),
            "delta": delta,
        }
        not_covered += [*read_for_free(privacy), *_PEOPLE_NOT_COVERED[privacy.level], *_NEVER_COVERED]
    not_covered += left_out_of_planning(privacy.planning)
    own = Charge(id=secrets.token_hex(16), unit=dataset.unit, fixed_seed=privacy.seed is not None, **fields)
    planning = [
        Charge(kind="planning", delta=0, **charge.model_dump(exclude={"populations"}))
        for charge in privacy.planning.charges
    ]
    # One plan may serve a run and its ancestor, and was paid for once.
    charges = [*dict.fromkeys([*(ancestor.lineage if ancestor else ()), *planning]), own]
    if not set(privacy.planning.after) <= {charge.id for charge in charges}:
        raise TrainingError(
            "These settings were planned with a model that was trained on users' data, and this run does not start "
            "from it, so its cost would be lost. Start from that model, or plan afresh with another --out."
        )
    total_cost(charges)  # Refuses an ancestor with another unit.
    return Plan(
        config=config,
        data=dataset.path,
        fingerprint=dataset.fingerprint,
        users=split.users,
        examples=split.examples,
        base=Base(reference=base.reference, hub_name=base.hub_name, revision=base.revision, digest=model.digest()),
        charges=charges,
        not_covered=list(dict.fromkeys(not_covered)),
    )


def check_level(config: Config, dataset: Dataset, name: str) -> None:
    """Nobody gets the weaker guarantee without asking for it."""
    if dataset.public:
        raise TrainingError(
            f"{name} is a public corpus, with no users to protect. "
            "Set privacy.method=none, or prepare the data with --user-field or --example-level."
        )
    if dataset.example_level and config.privacy.level == "user":
        raise TrainingError(
            f"{name} has no users, so it can protect only single examples. "
            "Set privacy.level=example to accept that, or prepare the data with --user-field."
        )
    if not dataset.example_level and config.privacy.level == "example":
        raise TrainingError(f"{name} has users, whom training protects whole. Remove `privacy.level`.")


def _warn_of_unused_keys(config: Config) -> None:
    def warn(section: str, keys: Iterable[str], cause: str) -> None:
        given = getattr(config, section).model_dump(exclude_unset=True, exclude_none=True)
        for key in filter(given.__contains__, keys):
            log.warning("Warning: `%s.%s` has no effect with %s.", section, key, cause)

    privacy, tuning = config.privacy, config.tuning
    warn("privacy", _UNUSED_KEYS[privacy.method], f"the method {privacy.method}")
    warn("privacy", () if privacy.clipping == "adaptive" else _ADAPTIVE_KEYS, f"{privacy.clipping} clipping")
    foreign = [key for key, _ in tuning if key != "method" and key not in tuning.in_effect]
    warn("tuning", foreign, f"the method {tuning.method}")


def check_same_settings(plan: Plan, config: Config, fingerprint: str) -> None:
    """A resume replays. Paths may be spelt differently, as long as they lead to the same contents."""
    remedy = "A resume may change only `execution`: undo that, or train into a new --out."
    if fingerprint != plan.fingerprint:
        raise TrainingError(f"{config.data} is not the dataset that this run began with. {remedy}")
    free: Any = {"data": True, "execution": True, "model": {"name", "tokenizer"}}
    before, now = plan.config.model_dump(exclude=free), config.model_dump(exclude=free)
    for section, settings in before.items():
        for key, value in settings.items():
            if now[section][key] != value:
                raise TrainingError(f"`{section}.{key}` was {value} and is now {now[section][key]}. {remedy}")
