"""`usertune scaling run`: trains each model at each noise-batch ratio and learning rate, and stores the loss curves.

All the runs have the same batch size. The noise multiplier is what varies, to give each ratio.
"""

import logging
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError
from upath import UPath

from accounting import SamplingMethod
from trainer.config import Config, Count, Positive, Section
from trainer.config_file import ConfigSource, load_config, read_settings
from trainer.errors import TrainingError
from trainer.files import as_path, write_json
from trainer.models.network import Network
from trainer.models.starting import architecture_of
from trainer.runs.metrics import read_metrics
from trainer.runs.run_folder import RunFolder, names_in
from trainer.training.divergence import Diverged
from trainer.training.workflow import train
from usertune.scaling.surface import CURVES_FILE, LossCurves, left_out_errors

log = logging.getLogger("usertune")

_MIN_STEPS = 40
_RUNS_FOLDER = "runs"


class ScalingConfig(Section):
    """The `scaling` section of a config. docs/how-to/scaling.md describes each key."""

    # Each entry holds the keys under `model` that differ from the rest of the config.
    models: Annotated[list[dict[str, Any]], Field(min_length=2)]
    noise_batch_ratios: Annotated[set[Positive], Field(min_length=2)]
    batch_size: Count
    learning_rates: Annotated[set[Positive], Field(min_length=1)] | None = None
    clip_norm: Positive = 1.0


def run_grid(source: ConfigSource, overrides: Sequence[str], out: str, experiment: bool = False) -> dict[str, Any]:
    """Trains the grid into `out`, and returns its axes and the error of a fit to it. The same call resumes.

    Every run has the same fixed seed, so that all see the same batches. None of them has a privacy guarantee.
    """
    settings = read_settings(source, overrides)
    folder = as_path(out)
    scaling = _pop_scaling_section(settings)
    ratios = sorted(scaling.noise_batch_ratios)

    # One config for each model is enough to check them, since the runs differ only in noise and learning rate.
    model_configs = [_config_for(settings, scaling, model, ratios[0]) for model in scaling.models]
    model_by_size = dict(zip(map(_count_parameters, model_configs), scaling.models, strict=True))
    sizes = sorted(model_by_size)
    _check_can_be_fitted(model_configs, distinct_sizes=len(sizes))
    _check_vacant_or_grid(folder)
    first_config = model_configs[0]
    learning_rates = sorted(scaling.learning_rates) if scaling.learning_rates else [first_config.training.learning_rate]

    def train_run(size: int, ratio: float, learning_rate: float) -> list[float]:
        run = RunFolder(folder / _RUNS_FOLDER / f"{size}-{ratio}-{learning_rate}")
        log.info("%s parameters, noise-batch ratio %g, learning rate %g", f"{size:,}", ratio, learning_rate)
        config = _config_for(settings, scaling, model_by_size[size], ratio)
        training = config.training.model_copy(update={"learning_rate": learning_rate})
        try:
            train(config.model_copy(update={"training": training}), run.root, experiment=experiment)
        except Diverged:  # A grid of learning rates is meant to include some that are too high.
            log.warning("Warning: %s diverged. From there on, it counts with its highest loss.", run.root.name)
        return _read_loss_curve(run, training.steps)

    losses = []
    for size in sizes:
        losses_by_ratio = []
        for ratio in ratios:
            losses_by_ratio.append([train_run(size, ratio, learning_rate) for learning_rate in learning_rates])
        losses.append(losses_by_ratio)

    curves = LossCurves(
        sequence_length=first_config.model.sequence_length,
        batch_size=scaling.batch_size,
        sizes=sizes,
        ratios=ratios,
        learning_rates=learning_rates,
        losses=losses,
    )
    write_json(folder / CURVES_FILE, curves.model_dump(), mode=0o600)
    summary = curves.model_dump(exclude={"losses", "format_version"})
    return summary | {"grid": out, "steps": first_config.training.steps, "left_out_error": left_out_errors(curves)}


def _pop_scaling_section(settings: dict[str, Any]) -> ScalingConfig:
    """Removes `scaling` from the settings, and returns it checked. It refuses settings that have `privacy`."""
    if "privacy" in settings:
        raise TrainingError("A grid sets `privacy` itself. Remove it, and see `scaling` in docs/how-to/scaling.md.")
    try:
        return ScalingConfig.model_validate(settings.pop("scaling", {}))
    except ValidationError as error:
        problem = error.errors()[0]
        key = f"scaling.{problem['loc'][0]}" if problem["loc"] else "scaling"
        raise TrainingError(f"`{key}`: {problem['msg'].lower()}. configs/scaling.yaml is an example.") from None


def _config_for(settings: dict[str, Any], scaling: ScalingConfig, model: dict[str, Any], ratio: float) -> Config:
    """Returns the config that trains one model at one noise-batch ratio, by ULS with one example per user."""
    privacy = {
        "method": SamplingMethod.ULS.value,
        "cohort_size": scaling.batch_size,
        "noise_multiplier": ratio * scaling.batch_size,
        "clip_norm": scaling.clip_norm,
        "seed": 0,
    }
    return load_config(settings | {"model": settings.get("model", {}) | model, "privacy": privacy})


def _count_parameters(config: Config) -> int:
    """Returns the model's size, without any parameters that a tuning method adds."""
    network = Network(architecture_of(config))
    return network.count(network.base_names)


def _check_can_be_fitted(model_configs: Sequence[Config], distinct_sizes: int) -> None:
    """Refuses a grid whose loss curves could not be compared or smoothed."""
    sequence_lengths = {config.model.sequence_length for config in model_configs}
    if distinct_sizes < len(model_configs) or len(sequence_lengths) > 1:
        raise TrainingError("`scaling.models` must differ in size, and share one sequence length.")
    training = model_configs[0].training
    if training.decay != "none":
        raise TrainingError("A grid reads every shorter run off one curve, so `training.decay` must be none.")
    if training.steps < _MIN_STEPS:
        raise TrainingError(f"A curve needs at least {_MIN_STEPS} steps to be smoothed. Raise `training.steps`.")


def _check_vacant_or_grid(folder: UPath) -> None:
    if folder.is_file() or names_in(folder) - {_RUNS_FOLDER, CURVES_FILE}:
        raise TrainingError(f"{folder} holds something that is not a grid. Choose a new or empty --out.")


def _read_loss_curve(run: RunFolder, steps: int) -> list[float]:
    """Returns the training loss at every step. A step that drew no users has none, so its loss is interpolated."""
    loss_by_step = {row["step"]: row["loss"] for row in read_metrics(run) if row["loss"] is not None}
    steps_with_loss, losses = zip(*sorted(loss_by_step.items()), strict=True)
    after_the_last = max(losses) if run.has_diverged() else None
    return np.interp(range(1, steps + 1), steps_with_loss, losses, right=after_the_last).tolist()
