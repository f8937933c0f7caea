"""Writes release/: the last step's weights, public settings and the guarantee. Nothing else."""

import importlib.resources
import os
from typing import Any

import jinja2
import numpy as np
from upath import UPath

from accounting import round_up
from trainer.data.tasks import Chat
from trainer.errors import TrainingError
from trainer.files import files_under, is_local, remove, sha256_of, write_json
from trainer.models.family import Architecture
from trainer.models.storage import Model, write_model, write_tensors
from trainer.models.tuning.lora import LowRank
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import Plan
from trainer.runs.statement import FILE_NAME, Statement
from trainer.runs.verification import LINEAGE_MARK
from trainer.training.job import Job

# In config.json, so that `generate` knows whether a prompt is a turn of a conversation.
TASK_MARK = "usertune_task"


def write_release(run: RunFolder, job: Job, trained: dict[str, np.ndarray]) -> None:
    if not all(np.isfinite(weight).all() for weight in trained.values()):
        raise TrainingError("Training diverged. Lower `training.learning_rate`, and train into a new --out.")
    # A bucket cannot rename, but there privacy.json, written last, marks a complete release.
    folder = run.private / "release.partial" if is_local(run.root) else run.release
    remove(folder)
    folder.mkdir(parents=True, exist_ok=True)
    plan, method = job.plan, job.network.method
    architecture, weights = method.released(job.base.weights | trained)
    write_model(folder, Model(architecture, job.task.tokenizer, weights), _notes(job))
    if isinstance(method, LowRank) and not architecture.adapter_bottleneck:
        config, tensors = method.for_peft(trained, _public_name(plan))
        (folder / "adapter").mkdir(exist_ok=True)
        write_json(folder / "adapter" / "adapter_config.json", config)
        write_tensors(folder / "adapter" / "adapter_model.safetensors", tensors)
    (folder / "README.md").write_text(_model_card(plan, architecture), encoding="utf-8")
    write_json(folder / FILE_NAME, _statement(plan, folder).model_dump(mode="json"))
    if folder != run.release:
        os.rename(folder.path, run.release.path)


def _notes(job: Job) -> dict[str, Any]:
    notes: dict[str, Any] = {TASK_MARK: job.config.task.kind}
    if any(charge.kind != "public" for charge in job.plan.charges):
        notes[LINEAGE_MARK] = True
    if isinstance(task := job.task, Chat):
        notes["eos_token_id"] = sorted(task.stops)
    return notes


def _public_name(plan: Plan) -> str | None:
    """A local path could name a person or a project."""
    return plan.base.hub_name if plan.config.model.name else None


def _public_settings(plan: Plan) -> dict[str, Any]:
    config = plan.config
    privacy: dict[str, Any] = {"method": config.privacy.method}
    if plan.charge.mechanism:
        adaptive = {"clip_quantile", "clip_rate"} if config.privacy.clipping == "adaptive" else set()
        privacy |= config.privacy.model_dump(include={"clip_norm", "clipping", "selection", *adaptive})
    return {
        "model": {
            "name": _public_name(plan),
            **config.model.model_dump(include={"sequence_length", "window"}),
        },
        "task": config.task.model_dump(exclude_none=True),
        "tuning": {"method": config.tuning.method, **config.tuning.in_effect},
        "privacy": privacy,
        "training": config.training.model_dump(),
    }


def _statement(plan: Plan, folder: UPath) -> Statement:
    return Statement(
        **plan.cost.model_dump(),
        adjacency=plan.cost.neighbours,
        charges=plan.charges,
        not_covered=plan.not_covered,
        settings=_public_settings(plan),
        files={name: sha256_of(file) for name, file in files_under(folder).items()},
    )


def _model_card(plan: Plan, architecture: Architecture) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["up"] = lambda value: f"{round_up(value):g}"
    template = importlib.resources.files("trainer.training").joinpath("model_card.md.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        cost=plan.cost,
        charges=plan.charges,
        not_covered=plan.not_covered,
        settings=_public_settings(plan),
        architecture=architecture,
    )
