"""Writes release/: the last step's weights, public settings and the guarantee, and nothing else."""

import importlib.resources
import os
from typing import Any

import jinja2
import numpy as np
from upath import UPath

from accounting import round_up
from pipelines.dataset.file_operations import make_folder, remove_tree
from trainer.files import files_under, is_local, sha256_of, write_json
from trainer.models.family import Architecture
from trainer.models.storage import Model, write_model, write_tensors
from trainer.models.tuning.lora import LoraTuning
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import RunSpec
from trainer.runs.starting_point import LINEAGE_MARK
from trainer.runs.statement import PrivateScore, Statement
from trainer.training.job import Job
from trainer.training.scoring import MAX_LOSS_GAIN

# A key in config.json that holds the task's kind, so that `generate` knows whether a prompt is a turn of a chat.
TASK_MARK = "usertune_task"


def write_release(
    run: RunFolder, job: Job, model: Model, trained: dict[str, np.ndarray], score: PrivateScore | None
) -> None:
    """Writes the release of `model`, which holds the `trained` weights. A crash leaves a complete release or none."""
    # A bucket cannot rename a folder. There privacy.json, which is written last, marks the release as complete.
    folder = run.unfinished_release if is_local(run.root) else run.release
    remove_tree(folder)
    make_folder(folder)
    spec, tuning = job.spec, job.network.tuning
    write_model(folder, model, _extra_model_config(job))
    if isinstance(tuning, LoraTuning) and not model.architecture.adapter_bottleneck:
        _write_peft_adapter(folder / "adapter", *tuning.for_peft(trained, _public_base_name(spec)))
    (folder / "README.md").write_text(_model_card(spec, model.architecture, score), encoding="utf-8")
    write_json(folder / STATEMENT_FILE, _statement(spec, folder, score).model_dump(mode="json"))
    if folder != run.release:
        os.rename(folder.path, run.release.path)


def _write_peft_adapter(folder: UPath, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    make_folder(folder)
    write_json(folder / "adapter_config.json", config)
    write_tensors(folder / "adapter_model.safetensors", tensors)


def _extra_model_config(job: Job) -> dict[str, Any]:
    """Returns the keys that the release's config.json gets beside the architecture's."""
    extra: dict[str, Any] = {TASK_MARK: job.task.kind}
    if any(charge.kind != "public" for charge in job.spec.charges):
        extra[LINEAGE_MARK] = True
    if job.task.kind == "chat":
        extra["eos_token_id"] = sorted(job.task.stops)
    return extra


def _public_base_name(spec: RunSpec) -> str | None:
    """Returns the starting model's name on the hub. A local path is left out, since it could name a person."""
    return spec.base.hub_name if spec.config.model.name else None


def _public_settings(spec: RunSpec) -> dict[str, Any]:
    """Returns the settings that may be published. Those of the mechanism are in the run's charge."""
    config = spec.config
    privacy_keys = set()
    if spec.charge.mechanism:
        privacy_keys = {"clip_norm", "clipping", "selection"}
        if config.privacy.clipping == "adaptive":
            privacy_keys |= {"clip_quantile", "clip_rate"}
    return {
        "model": {"name": _public_base_name(spec), **config.model.model_dump(include={"sequence_length", "window"})},
        "task": config.task.model_dump(exclude_none=True),
        "tuning": {"method": config.tuning.method, **config.tuning.in_effect},
        "privacy": config.privacy.model_dump(include={"method", *privacy_keys}),
        "training": config.training.model_dump(),
    }


def _statement(spec: RunSpec, folder: UPath, score: PrivateScore | None) -> Statement:
    return Statement(
        **spec.cost.model_dump(),
        adjacency=spec.cost.neighbours,
        charges=spec.charges,
        not_covered=spec.not_covered,
        score=score,
        settings=_public_settings(spec),
        files={name: sha256_of(file) for name, file in files_under(folder).items()},
    )


def _model_card(spec: RunSpec, architecture: Architecture, score: PrivateScore | None) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["up"] = lambda value: f"{round_up(value):g}"
    template = importlib.resources.files("trainer.training").joinpath("model_card.md.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        cost=spec.cost,
        charges=spec.charges,
        not_covered=spec.not_covered,
        score=score,
        settings=_public_settings(spec),
        architecture=architecture,
        max_loss_gain=MAX_LOSS_GAIN,
        sequence_length=spec.config.model.sequence_length,
    )
