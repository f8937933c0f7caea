"""Trains each model at each noise-batch ratio, with one physical batch size, and collects the loss curves."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError
from upath import UPath

from trainer.config import Config, Count, Positive, Section
from trainer.config_file import ConfigSource, load_config, read_settings
from trainer.errors import TrainingError
from trainer.files import write_json
from trainer.models.network import Network
from trainer.models.starting import architecture_of
from trainer.runs.metrics import read_records
from trainer.runs.run_folder import RunFolder
from trainer.training import workflow as training
from usertune.scaling.surface import FILE_NAME, Curves, left_out_errors

log = logging.getLogger("usertune")

_LEAST_STEPS = 40


class Grid(Section):
    models: Annotated[list[dict[str, Any]], Field(min_length=2)]
    noise_batch_ratios: Annotated[set[Positive], Field(min_length=2)]
    batch_size: Count
    learning_rates: Annotated[set[Positive], Field(min_length=1)] | None = None
    clip_norm: Positive = 1.0


def run_grid(source: ConfigSource, overrides: Sequence[str], out: str) -> dict[str, Any]:
    """The same call resumes. Every run has a fixed seed, so that all see the same batches and none has a guarantee."""
    settings, folder = read_settings(source, overrides), UPath(out)
    grid = _grid_in(settings)
    ratios = sorted(grid.noise_batch_ratios)

    def config_for(model: dict[str, Any], ratio: float, *more: str) -> Config:
        privacy = {"method": "uls", "cohort_size": grid.batch_size, "noise_multiplier": ratio * grid.batch_size}
        privacy |= {"clip_norm": grid.clip_norm, "seed": 0}
        return load_config(settings | {"model": settings.get("model", {}) | model, "privacy": privacy}, more)

    samples = [config_for(model, ratios[0]) for model in grid.models]
    models = dict(sorted(zip(map(_size, samples), grid.models, strict=True), key=lambda pair: pair[0]))
    _check(samples, len(models), folder)
    rates = sorted(grid.learning_rates or [samples[0].training.learning_rate])

    def curve(size: int, ratio: float, rate: float) -> list[float]:
        run = RunFolder(folder / "runs" / f"{size}-{ratio}-{rate}")
        log.info("%s parameters, noise-batch ratio %g, learning rate %g", f"{size:,}", ratio, rate)
        training.train(config_for(models[size], ratio, f"training.learning_rate={rate}"), run.root)
        return _losses(run)

    curves = Curves(
        sequence_length=samples[0].model.sequence_length,
        batch_size=grid.batch_size,
        sizes=list(models),
        ratios=ratios,
        learning_rates=rates,
        losses=[[[curve(size, ratio, rate) for rate in rates] for ratio in ratios] for size in models],
    )
    write_json(folder / FILE_NAME, curves.model_dump(), mode=0o600)
    summary = curves.model_dump(exclude={"losses", "format_version"})
    return summary | {"grid": out, "steps": samples[0].training.steps, "left_out_error": left_out_errors(curves)}


def _grid_in(settings: dict[str, Any]) -> Grid:
    if "privacy" in settings:
        raise TrainingError("A grid sets `privacy` itself. Remove it, and see `scaling` in docs/scaling.md.")
    try:
        return Grid.model_validate(settings.pop("scaling", {}))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["scaling", *map(str, problem["loc"][:1])])
        raise TrainingError(f"`{key}`: {problem['msg'].lower()}. configs/scaling.yaml is an example.") from None


def _size(config: Config) -> int:
    network = Network(architecture_of(config))
    return network.count(network.base_names)


def _check(samples: Sequence[Config], sizes: int, folder: UPath) -> None:
    if sizes < len(samples) or len({config.model.sequence_length for config in samples}) > 1:
        raise TrainingError("`scaling.models` must differ in size, and share one sequence length.")
    if samples[0].training.decay != "none":
        raise TrainingError("A grid reads every shorter run off one curve, so `training.decay` must be none.")
    if samples[0].training.steps < _LEAST_STEPS:
        raise TrainingError(f"A curve needs at least {_LEAST_STEPS} steps to be smoothed. Raise `training.steps`.")
    if folder.is_file() or (folder.is_dir() and {entry.name for entry in folder.iterdir()} - {"runs", FILE_NAME}):
        raise TrainingError(f"{folder} holds something that is not a grid. Choose a new or empty --out.")


def _losses(run: RunFolder) -> list[float]:
    records = read_records(run)
    # An empty draw has no loss.
    known = {record["step"]: record["loss"] for record in records if record["loss"] is not None}
    steps = range(1, max(record["step"] for record in records) + 1)
    return np.interp(steps, sorted(known), [known[step] for step in sorted(known)]).tolist()
