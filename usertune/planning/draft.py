"""Settles all of a whole-run plan that costs no privacy: the task, the model, its tuning, and the device's speed."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

import accounting
from pipelines.dataset import Dataset, open_dataset
from pipelines.dataset.example import FEATURES_FILE, feature_names_in_schema
from pipelines.dataset.paths import locate
from trainer.config import Config, PrivacyConfig, SurveyConfig, TaskKind
from trainer.config_file import check_settings
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.models.starting import pretrained_architecture
from trainer.runs.spec import check_level
from trainer.runs.starting_point import StartingPoint, open_starting_point
from trainer.survey.balancing import balanced_scales
from trainer.training.setup import Setup, configure_process, set_up
from trainer.training.timing import Speed, time_device
from usertune.planning import recipes, target_risk
from usertune.planning.options import DEFAULT_DELTA_OF_PRIVATE_PLAN, RunBudget
from usertune.planning.recipes import Recipe, Settings

log = logging.getLogger("usertune")

_SECTIONS = ("model", "task", "tuning", "privacy", "training", "release", "description", "execution")
_COHORT_SIZE_TO_TIME = 256
# Each length of row is compiled once. A run below both of these cannot repay many, and gets this few.
_SHORT_MINUTES = 10
_SHORT_GRADIENTS = 10_000
_BUCKETS_OF_A_SHORT_RUN = 4


class Draft(NamedTuple):
    """A plan before anything is spent."""

    budget: RunBudget
    # What the user has set, which no recipe overrules, with the task, the model and the tuning filled in.
    settings: Settings
    # The same, checked. Its steps are a stand-in.
    config: SurveyConfig
    recipe: Recipe
    dataset: Dataset
    setup: Setup
    start: StartingPoint
    # Times the device on its first call, so that a refusal need not wait for that.
    measure_speed: Callable[[], Speed]

    @property
    def speed(self) -> Speed:
        """What each part of a run takes on this machine."""
        return self.measure_speed()

    def given(self, section: str, key: str, default: Any = None) -> Any:
        """Returns the value that the user has set for a key of `privacy` or `training`, or else the default."""
        value = self.settings.get(section, {}).get(key)
        return default if value is None else value

    @property
    def epsilon(self) -> float:
        """The ε of planning, training and the score together. With a target risk, they may come to less."""
        return float(self.given("privacy", "epsilon", self.budget.epsilon))

    @property
    def nominal_epsilon(self) -> float:
        """The ε of which the census takes its share."""
        return target_risk.nominal_epsilon(self.budget, self.epsilon)

    @property
    def delta(self) -> float:
        """Their δ."""
        return _delta_of(self.config.privacy.delta, self.budget)

    @property
    def is_private(self) -> bool:
        """Whether the run has a guarantee to plan for. One without privacy is a baseline."""
        return self.given("privacy", "method") != "none"

    @property
    def untuned_setting(self) -> str | None:
        """The user's setting, if any, with which the recipe's learning rate no longer holds."""
        method = self.config.tuning.method
        if method != self.recipe.tuning["method"]:
            return f"`tuning.method: {method}`"
        if not self.is_private:  # With no noise to damp Adam's steps, the recipe's rate can diverge.
            return "`privacy.method: none`"
        return "your `tuning.scales`" if "scales" in self.settings.get("tuning", {}) else None


def make_draft(budget: RunBudget, given: Settings) -> Draft:
    """Chooses the model and its tuning, and checks that they suit the data."""
    if not given.get("data"):
        raise TrainingError("Cannot plan: give a dataset.")
    for section in _SECTIONS:
        if not isinstance(given.get(section, {}), dict):
            raise TrainingError(f"`{section}` maps keys to settings.")
    dataset = open_dataset(str(given["data"]))
    kind = _task_kind(given.get("task", {}), dataset)
    task: Settings = {"kind": kind}
    if given.get("task", {}).get("conversations", kind == "text" and _has_conversations(dataset)):
        task["conversations"] = True
    recipe = recipes.CONVERSATIONS_RECIPE if task.get("conversations") else recipes.RECIPES[kind]
    settings = merged({"task": task} | _model_settings(recipe, given, budget), given)
    if budget.target:
        target_risk.check_suits_a_target(settings.get("privacy", {}))
    config = _check_before_spending(settings, budget)
    if dataset.unit is None or dataset.split("train").users < 2:
        raise TrainingError(f"{config.data} has no training users to plan for. Prepare it with --user-field.")
    check_level(config.privacy.level, dataset, config.data)
    configure_process(config.execution)
    start = open_starting_point(config)
    setup = set_up(config, start.model)
    check_usable(setup.task, dataset.split("train"), config.data)
    recipe = recipes.adapted_to(recipe, config.tuning.method)
    return Draft(budget, settings, config, recipe, dataset, setup, start, functools.cache(lambda: _speed_of(setup)))


def _speed_of(setup: Setup) -> Speed:
    log.info("Timing %s on generated text.", setup.config.model.name or "the model")
    return time_device(setup, PrivacyConfig(method="uls", noise_multiplier=1, cohort_size=_COHORT_SIZE_TO_TIME))


def with_balanced_scales(draft: Draft) -> Draft:
    """Returns the draft with a scale for each projection, if it tunes a language model with LoRA and has none yet."""
    tuning = draft.config.tuning
    if tuning.method != "lora" or draft.setup.task.kind == "classification" or "scales" in draft.settings["tuning"]:
        return draft
    log.info("Balancing the layers on a few fixed sentences.")
    scales = balanced_scales(draft.start.model, tuning.targets, tuning.in_effect["rank"])
    return draft._replace(settings=merged(draft.settings, {"tuning": {"scales": scales}}))


def merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """Returns the nested settings, with the `given` ones in place of the `defaults`."""
    result = copy.deepcopy(dict(defaults))
    for key, value in given.items():
        are_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if are_sections else copy.deepcopy(value)
    return result


def _task_kind(given_task: Settings, dataset: Dataset) -> TaskKind:
    """Returns the kind that is given, or classification if labels are, or chat for a dataset of conversations."""
    for kind in recipes.RECIPES:  # A misspelt kind is reported later, with the other keys.
        if given_task.get("kind") == kind:
            return kind
    if given_task.get("labels"):
        return "classification"
    return "chat" if _has_conversations(dataset) and not given_task.get("conversations") else "text"


def _has_conversations(dataset: Dataset) -> bool:
    return "messages" in feature_names_in_schema((locate(dataset.path) / FEATURES_FILE).read_bytes())


def _model_settings(recipe: Recipe, given: Settings, budget: RunBudget) -> Settings:
    """Returns the recipe's model, length and tuning for this device, or for the model that is given."""
    is_accelerator = jax.default_backend() != "cpu"
    length, given_model = recipe.sequence_lengths[is_accelerator], given.get("model", {})
    is_short = (budget.minutes or 0) < _SHORT_MINUTES and (budget.gradients or 0) < _SHORT_GRADIENTS
    execution = {"buckets": _BUCKETS_OF_A_SHORT_RUN} if is_short else {}
    if given_model.get("tokenizer"):  # A model from scratch trains all its weights.
        return {"model": {"sequence_length": length, "window": recipe.window}, "execution": execution}
    name = str(given_model.get("name") or recipe.models[is_accelerator])
    architecture = pretrained_architecture(name, given_model.get("base"))
    keeps_method = given.get("tuning", {}).get("method") in (None, recipe.tuning["method"])
    return {
        "model": {"name": name, "sequence_length": min(length, architecture.sizes.positions), "window": recipe.window},
        "tuning": recipes.tuning_for(recipe, architecture) if keeps_method else {},
        "execution": execution,
    }


def _check_before_spending(settings: Settings, budget: RunBudget) -> SurveyConfig:
    """Refuses a mistake in any key, by checking the settings with stand-ins for those that are not chosen yet."""
    privacy = {"method": "uls", "cohort_size": 1, "batch_size": 1, "score": {"epsilon": 1}}
    if not settings.get("privacy", {}).get("noise_multiplier"):
        privacy["epsilon"] = budget.epsilon
    config = check_settings(merged({"privacy": privacy, "training": {"steps": 2**31 - 1}}, settings), Config)
    if config.execution.hosts:
        raise TrainingError("A plan times one host. Leave out `execution.hosts`, and set it when you `train` the plan.")
    # This refuses a δ that the accountant cannot handle.
    accounting.epsilon(
        method="uls", rate=1, steps=1, noise_multiplier=1e3, delta=_delta_of(config.privacy.delta, budget)
    )
    basics = config.privacy.model_dump(include={"delta", "level", "seed"})
    return SurveyConfig.model_validate(config.model_dump() | {"privacy": basics})


def _delta_of(in_config: float | None, budget: RunBudget) -> float:
    return in_config or budget.delta or DEFAULT_DELTA_OF_PRIVATE_PLAN
