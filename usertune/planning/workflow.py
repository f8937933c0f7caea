"""Runs `usertune plan`: gets the facts about the data, compares the sampling methods, and writes the config."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import accounting
from accounting import SamplingMethod
from accounting.planner import Budget, Choice, Facts
from pipelines.dataset import open_dataset
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import locate
from trainer.config import Config, PlanningConfig, SurveyConfig
from trainer.config_file import ConfigSource, check_settings, read_settings, set_value
from trainer.errors import TrainingError
from trainer.ledger.balance import Amount
from trainer.models.locate import local_folder
from trainer.privacy.charges import Charge
from trainer.runs.mistakes import data_warnings
from trainer.survey.history import SurveyHistory
from trainer.survey.reserving import PlanOwner
from trainer.survey.workflow import SurveyRequest, ensure_survey
from usertune.planning import planned_risk, target_risk
from usertune.planning.advice import few_users_warnings, plan_warnings
from usertune.planning.comparison import compare_methods
from usertune.planning.options import (
    DEFAULT_DELTA_OF_PRIVATE_PLAN,
    WHAT_IF_COMPUTE_FACTOR,
    WHAT_IF_USERS_FACTOR,
    PlanOptions,
)
from usertune.planning.plan_file import PlanFile
from usertune.planning.room import room_warnings

log = logging.getLogger("usertune")

_DEFAULT_CONFIG = {
    "data": "data/private",
    "model": {"name": "distilbert/distilgpt2", "sequence_length": 64},
    "tuning": {"method": "lora", "rank": 4},
    "training": {"optimizer": "adam", "learning_rate": 0.01},
}
# The keys under `privacy` that an override may set, and those that the plan takes over from the user's config.
_OVERRIDABLE_PRIVACY_KEYS = ("seed", "population_factor", "level")
_KEPT_PRIVACY_KEYS = (*_OVERRIDABLE_PRIVACY_KEYS, "delta", "planning")
# The keys under `privacy` that the planner does not take into account. It drops them, with a warning.
_IGNORED_PRIVACY_KEYS = ("selection", "clipping", "noise_schedule")


def make_plan(
    options: PlanOptions,
    source: ConfigSource | None,
    overrides: Sequence[str],
    out: str,
    overwrite: bool,
    experiment: bool = False,
) -> dict[str, Any]:
    """Writes a config to `out` with the better sampling method and its sizes, and returns the comparison behind it.

    Everything that the planner does not choose comes from `source` and `overrides`.
    """
    settings, config = _read_starting_settings(options, source, overrides)
    options = options.model_copy(update={"delta": _delta_fixed_in_advance(options, config)})
    _check_accountable(options)

    plan_file = PlanFile(out)
    history = plan_file.load_history(overwrite).with_charges(config.privacy.planning)
    mistakes = _warn_of_mistakes(options, config, history.spent)
    inherited = functools.cache(lambda: planned_risk.inherited_charges(config, options.reading != "counts"))
    estimate = _check_and_estimate_risk(history, options, config, inherited)
    history, facts = _gather_facts(history, options, config, PlanOwner(str(plan_file.path), experiment))
    # The survey's charge is stored before anything that depends on its answers is written or shown, even in an error.
    history = plan_file.save_history(history)

    training_epsilon = history.spent.epsilon_left(options.epsilon)
    room = target_risk.room_for_run(options, inherited(), history.spent.epsilon, options.delta or 0)
    options = options.model_copy(update={"room": room})
    population_factor = config.privacy.population_factor
    comparison = compare_methods(facts, options, training_epsilon, population_factor)
    chosen = comparison.choice_of(SamplingMethod(options.method)) if options.method else comparison.best
    settings["privacy"] |= _privacy_settings(chosen, options, history.spent)
    if room:
        at_ceiling = check_settings(settings, Config)
        settings["privacy"] = target_risk.with_target_met(settings["privacy"], at_ceiling, options, room)
        # That ε was rounded down, so training will add slightly more noise than the comparison found.
        chosen = comparison.recalibrated(chosen, history.spent.epsilon_left(settings["privacy"]["epsilon"]))
    plan_file.write_config(settings, history)

    return comparison.describe() | {
        chosen.method.value: comparison.describe_choice(chosen),
        "reason": comparison.explain(),
        "method": chosen.method.value,
        "config": str(plan_file.path),
        "reading": options.reading,
        "level": config.privacy.level,
        "epsilon": settings["privacy"]["epsilon"],
        "delta": comparison.delta,
        "risk": planned_risk.risk_of_survey_plan(settings, chosen, comparison.delta, inherited()),
        "estimated_risk": estimate,
        "target": settings["privacy"].get("target"),
        "planning_epsilon": history.spent.epsilon,
        "facts": _describe_facts(facts),
        "what_if": _describe_what_ifs(facts, options, training_epsilon, population_factor),
        "warnings": [
            *mistakes,
            *plan_warnings(history, options, facts, chosen, population_factor),
            *_ignored_key_warnings(source),
        ],
    }


def _read_starting_settings(
    options: PlanOptions, source: ConfigSource | None, overrides: Sequence[str]
) -> tuple[dict[str, Any], SurveyConfig]:
    """Returns the settings that go into the plan as the user wrote them, and a checked config of the same."""
    _check_overrides(overrides)
    settings = read_settings(source if source else _DEFAULT_CONFIG, overrides)
    set_value(settings, "training.steps", options.steps)
    if options.data:
        settings["data"] = options.data
    privacy = _privacy_section_of(settings)
    settings["privacy"] = {key: privacy[key] for key in _KEPT_PRIVACY_KEYS if key in privacy}
    if options.target:
        target_risk.check_suits_a_target(settings["privacy"])
    return settings, check_settings(settings, SurveyConfig)


def _check_overrides(overrides: Sequence[str]) -> None:
    """Refuses an override of a key that is the planner's to set."""
    for override in overrides:
        key = override.partition("=")[0]
        key_in_section = key.partition(".")[2]
        is_planned_privacy_key = key.startswith("privacy") and key_in_section not in _OVERRIDABLE_PRIVACY_KEYS
        if key == "training.steps" or is_planned_privacy_key:
            raise TrainingError(f"The plan sets `{key}`. Use the plan's own options, or override it when you train.")


def _privacy_section_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings under `privacy`, or none if that is missing or is not a mapping."""
    privacy = settings.get("privacy")
    return privacy if isinstance(privacy, dict) else {}


def _delta_fixed_in_advance(options: PlanOptions, config: SurveyConfig) -> float | None:
    """Returns the plan's δ, or None if it is left to follow from the number of users."""
    if options.delta is not None:
        return options.delta
    if config.privacy.delta is not None:
        return config.privacy.delta
    return DEFAULT_DELTA_OF_PRIVATE_PLAN if options.reading == "private" or options.target else None


def _check_accountable(options: PlanOptions) -> None:
    """Refuses steps or a δ that the accountant cannot handle, before a survey spends anything.

    It finds out by accounting a simple run with these steps and this δ, or a typical δ if none is fixed yet.
    """
    delta = 1e-5 if options.delta is None else options.delta
    accounting.epsilon(method=SamplingMethod.ULS, rate=1, steps=options.steps, noise_multiplier=1e3, delta=delta)


def _warn_of_mistakes(options: PlanOptions, config: SurveyConfig, spent: PlanningConfig) -> list[str]:
    """Logs and returns the warnings about the private dataset, if it exists, before a survey spends anything."""
    if not (locate(config.data) / MANIFEST_FILE).is_file():
        return []
    base_folder = local_folder(str(config.model.name or config.model.tokenizer))
    proxies = [options.proxy] if options.proxy else []
    dataset = open_dataset(config.data)
    warnings = data_warnings(dataset, str(base_folder) if base_folder else None, proxies)
    delta = options.delta or DEFAULT_DELTA_OF_PRIVATE_PLAN
    if users := dataset.split("train").users:
        warnings += few_users_warnings(
            users, target_risk.nominal_epsilon(options, options.epsilon), delta, config.privacy.level
        )
    for warning in warnings:
        log.warning("Warning: %s", warning)
    return warnings + room_warnings(dataset, Amount(options.epsilon, delta), spent, inherited=())


def _survey_share(options: PlanOptions) -> float:
    """Returns what a private survey costs, as a share of `options.epsilon`."""
    return options.share * (target_risk.nominal_epsilon(options, options.epsilon) / options.epsilon)


def _check_and_estimate_risk(
    history: SurveyHistory, options: PlanOptions, config: SurveyConfig, inherited: Callable[[], list[Charge]]
) -> dict[str, float] | None:
    """Refuses a target risk that leaves no room for the run. Before a survey that costs privacy, it estimates the risk.

    The refusal follows from public numbers alone, and the estimate from exact facts.
    """
    is_reused = history.survey and history.survey.reading == "private" and not options.again
    cost = _survey_share(options) * options.epsilon if options.reading == "private" and not is_reused else 0
    delta = options.delta or DEFAULT_DELTA_OF_PRIVATE_PLAN
    room = (
        target_risk.room_for_run(options, inherited(), history.spent.epsilon + cost, delta) if options.target else None
    )
    dataset = planned_risk.existing_dataset(config.data)
    if not (cost and dataset and dataset.unit and dataset.split("train").users):
        return None

    def likely_charges() -> list[Charge]:
        spent = planned_risk.after_spending(history.spent, cost, dataset)
        budget = Budget(spent.epsilon_left(options.epsilon), delta, options.steps, options.budget, room)
        choice = planned_risk.likely_choice(
            dataset, SamplingMethod(options.method or "uls"), budget, config.privacy.population_factor
        )
        return planned_risk.charges_of_choice(choice, config, delta, spent, inherited())

    return planned_risk.estimated_risk(likely_charges, config.privacy.level)


def _gather_facts(
    history: SurveyHistory, options: PlanOptions, config: SurveyConfig, owner: PlanOwner
) -> tuple[SurveyHistory, Facts]:
    """Returns the history with the cost of the facts added, and the facts. The caller must store that history."""
    if options.users:
        history = history.with_charges(PlanningConfig(uncharged=("counts",)))
    if options.reading == "counts":
        return history, options.facts_from_counts()
    if options.proxy:
        _check_proxy_differs(options.proxy, config.data)
        history = history.with_charges(PlanningConfig(proxies=(str(locate(options.proxy)),)))
    request = SurveyRequest(
        data=options.proxy if options.proxy else config.data,
        reading=options.reading,
        group_sizes=options.group_sizes_to_survey,
        sample_size=options.sample_users,
        total_epsilon=options.epsilon,
        share=_survey_share(options),
        again=options.again,
        owner=owner,
    )
    history = ensure_survey(history, request, config)
    assert history.survey
    facts = history.survey.facts
    if options.users:  # The survey was of a proxy, which has its own number of users.
        facts = facts.scaled_by(options.users / facts.users)
    return history, facts


def _check_proxy_differs(proxy: str, private_data: str) -> None:
    """Refuses a proxy that is the private dataset. With a proxy that dataset need not exist, and nothing is checked."""
    if locate(private_data).exists() and open_dataset(proxy).fingerprint == open_dataset(private_data).fingerprint:
        raise TrainingError("--proxy is the private dataset itself. Give public data, or pass --uncharged.")


def _privacy_settings(choice: Choice, options: PlanOptions, spent: PlanningConfig) -> dict[str, Any]:
    """Returns the keys that the planner writes under `privacy`."""
    privacy: dict[str, Any] = {"method": choice.method.value, "epsilon": options.epsilon}
    if options.delta is not None:
        privacy["delta"] = options.delta
    privacy[choice.method.size_key] = choice.size
    privacy["group_size"] = choice.group_size
    if options.reading != "counts":  # Counts alone say nothing about a gradient's norm.
        privacy["clip_norm"] = choice.clip_norm
    # Training then takes its sampling rate from the count that the plan was made for, not from the true one.
    if options.reading == "private" or options.target:
        privacy["population"] = choice.population
    privacy["planning"] = spent.model_dump(mode="json", exclude_defaults=True)
    return privacy


def _describe_facts(facts: Facts) -> dict[str, Any]:
    """Returns the facts as JSON, whose keys must be strings."""
    norms = {str(group_size): norm for group_size, norm in facts.norms.items()}
    return dataclasses.asdict(facts) | {"norms": norms}


def _describe_what_ifs(
    facts: Facts, options: PlanOptions, training_epsilon: float, population_factor: float
) -> dict[str, Any]:
    """Returns the comparison as it would be with more users, and as it would be with more compute."""
    more_users = facts.scaled_by(WHAT_IF_USERS_FACTOR)
    more_compute = options.model_copy(update={"budget": WHAT_IF_COMPUTE_FACTOR * options.budget})
    return {
        "ten_times_the_users": compare_methods(more_users, options, training_epsilon, population_factor).describe(),
        "four_times_the_compute": compare_methods(facts, more_compute, training_epsilon, population_factor).describe(),
    }


def _ignored_key_warnings(source: ConfigSource | None) -> list[str]:
    """Returns a warning for each key of the user's config that the planner ignored and dropped."""
    if not source:
        return []
    privacy = _privacy_section_of(read_settings(source))
    return [
        f"The plan is made without `privacy.{key}`, and leaves it out. You can set it when you train."
        for key in _IGNORED_PRIVACY_KEYS
        if key in privacy
    ]
