"""Gets the facts, compares the methods, and writes the config."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from upath import UPath

from accounting import Mechanism, epsilon_of
from accounting.planner import Choice, Facts
from pipelines.dataset import open_dataset
from trainer.config import Config, PlanningConfig
from trainer.config_file import ConfigSource, load_config, read_settings
from trainer.errors import TrainingError
from trainer.survey.record import Record, surveyed
from usertune.planning import advice
from usertune.planning.comparison import compare, size_key
from usertune.planning.options import WHAT_IF_COMPUTE, WHAT_IF_USERS, Options
from usertune.planning.plan_file import PlanFile

_DEFAULT_CONFIG = {
    "data": "data/private",
    "model": {"name": "distilbert/distilgpt2", "sequence_length": 64},
    "tuning": {"method": "lora", "rank": 4},
    "training": {"optimizer": "adam", "learning_rate": 0.01},
}
_KEPT_PRIVACY_KEYS = ("seed", "population_factor", "level")
_UNPLANNED_KEYS = ("selection", "clipping", "noise_schedule")
# A δ from the noisy count would itself be random, and the one stated would not be a bound.
_DELTA_OF_A_PRIVATE_PLAN = 1e-6


def make_plan(
    options: Options, source: ConfigSource | None, overrides: Sequence[str], out: str, overwrite: bool
) -> dict[str, Any]:
    settings, config = _base(options, source or _DEFAULT_CONFIG, overrides)
    fallback = _DELTA_OF_A_PRIVATE_PLAN if options.reading == "private" else None
    options = options.model_copy(update={"delta": options.delta or config.privacy.delta or fallback})
    # What cannot be accounted is refused before anything is spent.
    epsilon_of(Mechanism("uls", 1, 1, 1, 1e3, options.steps), options.delta or 1e-5)
    file = PlanFile(out)
    record, facts = _facts(file.open(overwrite).owing(config.privacy.planning), options, config)
    # Before any answer is shown, so that none goes unpaid.
    record = file.remember(record)

    left, factor = record.spent.left_of(options.epsilon), config.privacy.population_factor
    comparison = compare(facts, options, left, factor)
    chosen = getattr(comparison, options.method) if options.method else comparison.best
    settings["privacy"] |= _privacy(chosen, options, record.spent)
    file.write(settings, record)

    more_compute = options.model_copy(update={"budget": WHAT_IF_COMPUTE * options.budget})
    return comparison.described() | {
        "reason": comparison.reason(),
        "method": chosen.method,
        "config": str(file.path),
        "reading": options.reading,
        "level": config.privacy.level,
        "epsilon": options.epsilon,
        "delta": comparison.delta,
        "planning_epsilon": record.spent.epsilon,
        "facts": dataclasses.asdict(facts) | {"norms": {str(size): norm for size, norm in facts.norms.items()}},
        "what_if": {
            "ten_times_the_users": compare(facts.times(WHAT_IF_USERS), options, left, factor).described(),
            "four_times_the_compute": compare(facts, more_compute, left, factor).described(),
        },
        "warnings": [*advice.warnings(record, options, facts, chosen, factor), *_left_out(source)],
    }


def _base(options: Options, source: ConfigSource, overrides: Sequence[str]) -> tuple[dict[str, Any], Config]:
    """The settings that the plan keeps as they were given, and a config of them that a survey can use."""
    for key in (override.partition("=")[0] for override in overrides):
        if key == "training.steps" or (key.startswith("privacy") and key.partition(".")[2] not in _KEPT_PRIVACY_KEYS):
            raise TrainingError(f"The plan sets `{key}`. Use the plan's own options, or override it when you train.")
    given = [f"training.steps={options.steps}", *([f"data={options.data}"] if options.data else [])]
    settings = read_settings(source, [*overrides, *given])
    privacy = settings["privacy"] if isinstance(settings.get("privacy"), dict) else {}
    settings["privacy"] = {key: privacy[key] for key in (*_KEPT_PRIVACY_KEYS, "delta", "planning") if key in privacy}
    return settings, load_config(settings, ["privacy.method=none", "privacy.batch_size=1"])


def _left_out(source: ConfigSource | None) -> list[str]:
    given = read_settings(source or {}).get("privacy")
    return [
        f"The plan is made without `privacy.{key}`, and leaves it out. You can set it when you train."
        for key in _UNPLANNED_KEYS
        if isinstance(given, dict) and key in given
    ]


def _facts(record: Record, options: Options, config: Config) -> tuple[Record, Facts]:
    if options.users:
        record = record.owing(PlanningConfig(uncharged=("counts",)))
    if options.reading == "counts":
        return record, options.stated_facts()
    comparable = options.proxy and UPath(config.data).exists()
    if comparable and open_dataset(str(options.proxy)).fingerprint == open_dataset(config.data).fingerprint:
        raise TrainingError("--proxy is the private dataset itself. Give public data, or pass --uncharged.")
    record = surveyed(
        record,
        options.reading,
        options.proxy or config.data,
        config,
        group_sizes=options.group_sizes,
        sample=options.sample_users,
        epsilon=options.epsilon,
        share=options.share,
        again=options.again,
    )
    assert record.survey
    facts = record.survey.facts
    return record, facts.times(options.users / facts.users) if options.users else facts


def _privacy(choice: Choice, options: Options, spent: PlanningConfig) -> dict[str, Any]:
    privacy: dict[str, Any] = {
        "method": choice.method,
        "epsilon": options.epsilon,
        "delta": options.delta,
        size_key(choice): choice.size,
        "group_size": choice.group_size,
        # Counts alone say nothing of a gradient's size.
        "clip_norm": None if options.reading == "counts" else choice.clip_norm,
    }
    if options.reading == "private":
        privacy["population"] = choice.population
    privacy["planning"] = spent.model_dump(mode="json", exclude_defaults=True)
    return {key: value for key, value in privacy.items() if value is not None}
