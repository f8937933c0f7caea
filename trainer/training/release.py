"""Writes release/: the last step's weights, public settings, the guarantee and the owner's words, and nothing else."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from upath import UPath

from pipelines.dataset.file_operations import make_folder
from trainer.files import sha256_of
from trainer.models.chat_template import NO_DATE
from trainer.models.locate import WEIGHTS
from trainer.models.storage import Model, write_model
from trainer.models.storage.adapting import adapter_for
from trainer.models.storage.model import LABELS_MARK, TASK_MARK
from trainer.models.storage.peft_adapter import write_adapter
from trainer.models.storage.writing import write_generation_config, write_tokenizer
from trainer.models.tuning.lora import LoraTuning
from trainer.run_paths import ADAPTER_FOLDER
from trainer.runs.run_folder import RunFolder
from trainer.runs.sealing import new_release, seal, statement_of
from trainer.runs.spec import FilesReference, RunSpec
from trainer.runs.starting_point import LINEAGE_MARK
from trainer.runs.statement import PrivateScore, Statement
from trainer.training.job import Job
from trainer.training.model_card import model_card


def write_release(
    run: RunFolder, job: Job, model: Model, trained: dict[str, np.ndarray], score: PrivateScore | None
) -> None:
    """Writes the release of `model`, which holds the `trained` weights. A crash leaves a complete release or none."""
    with new_release(run) as folder:
        if job.config.release.weights == "adapter":
            _write_adapter_folder(folder, job, model, trained, score, merged_hash=None)
        else:
            _write_merged_folder(folder, job, model, trained, score)


def release_bytes(job: Job) -> int:
    """Returns the least room that the job's release takes."""
    network = job.network
    names = network.trainable_names if job.config.release.weights == "adapter" else network.base_names
    return network.count(names) * jnp.dtype(job.release_dtype).itemsize


def _write_merged_folder(
    folder: UPath, job: Job, model: Model, trained: dict[str, np.ndarray], score: PrivateScore | None
) -> None:
    stops = {"eos_token_id": _stops(job)} if _stops(job) else {}
    write_model(folder, model, _marks(job) | stops, model.dtype)
    hashes = {WEIGHTS: sha256_of(folder / WEIGHTS)}
    if isinstance(job.network.tuning, LoraTuning) and not model.architecture.adapter_bottleneck:
        # Rounded weights are not quite the adapter's, so their score is not stated for it.
        adapter_score = score if model.dtype == "float32" else None
        make_folder(folder / ADAPTER_FOLDER)
        _write_adapter_folder(folder / ADAPTER_FOLDER, job, model, trained, adapter_score, hashes[WEIGHTS])
    _write_card_and_statement(folder, job, model, _statement(job, score=score, files=hashes), is_adapter=False)


def _write_adapter_folder(
    folder: UPath,
    job: Job,
    model: Model,
    trained: dict[str, np.ndarray],
    score: PrivateScore | None,
    merged_hash: str | None,
) -> None:
    """Writes LoRA as PEFT has it, with all else that it takes to publish the folder alone."""
    tuning, base = job.network.tuning, _adapter_base(job.spec)
    assert isinstance(tuning, LoraTuning), "the config allows no other method"
    _, unrounded = tuning.released(job.base.weights | trained)
    adapter = adapter_for(job.base, unrounded, tuning.updates(trained), _marks(job))
    targets = None if job.base.adaptation else tuning.targets
    write_adapter(folder, adapter, model.architecture, targets, *_public_name_and_revision(job.spec, base))
    write_generation_config(folder, model, _stops(job))
    # The tokenizer is marked too, since a model that PEFT merges takes its config from the base.
    write_tokenizer(folder, model, {key: value for key, value in _marks(job).items() if key == LINEAGE_MARK})
    statement = _statement(job, score=score, files={}, merged_weights=merged_hash)
    _write_card_and_statement(folder, job, model, statement, is_adapter=True)


def _marks(job: Job) -> dict[str, Any]:
    """Returns our own keys for the release's config."""
    has_used_private_data = any(charge.kind != "public" for charge in job.spec.charges)
    # A starting model's labels would otherwise show through an adapter's notes.
    has_labels = job.task.kind == "text" and (job.task.labels or job.base.notes.get(LABELS_MARK))
    labels = {LABELS_MARK: job.config.task.labels} if has_labels else {}
    return {TASK_MARK: job.task.kind} | labels | ({LINEAGE_MARK: True} if has_used_private_data else {})


def _stops(job: Job) -> list[int] | None:
    """Returns the tokens at which a chat's response ends, or None for another task."""
    return sorted(job.task.stops) if job.task.kind == "chat" else None


def _adapter_base(spec: RunSpec) -> FilesReference:
    """Returns the model that the released adapter goes on. An adapter that the run started from is part of it."""
    return spec.base.under_adapter or spec.base


def _public_name_and_revision(spec: RunSpec, files: FilesReference) -> tuple[str | None, str | None]:
    """Returns a model's name and commit on the hub. A local path is left out, since it could name a person."""
    return (files.hub_name, files.revision) if spec.config.model.name else (None, None)


def _public_settings(job: Job) -> dict[str, Any]:
    """Returns the settings that may be published. Those of the mechanism are in the run's charge."""
    spec, config = job.spec, job.spec.config
    privacy_keys = set()
    if spec.charge.mechanism:
        privacy_keys = {"clip_norm", "clipping", "selection"}
        if config.privacy.clipping == "adaptive":
            privacy_keys |= {"clip_quantile", "clip_rate"}
    name, revision = _public_name_and_revision(spec, spec.base)
    model = {"name": name, "revision": revision, **config.model.model_dump(include={"sequence_length", "window"})}
    if spec.base.under_adapter:
        model["base"], model["base_revision"] = _public_name_and_revision(spec, spec.base.under_adapter)
    templates = job.task.tokenizer.chat_template, job.task.tokenizer.tool_template
    # A date that usertune chose for the template is a setting of the task only if the model has read it.
    reads_date = any("strftime_now" in template for template in templates if template)
    hides_date = spec.chose_date and (not reads_date or config.task.date == NO_DATE)
    return {
        "model": model,
        "task": config.task.model_dump(mode="json", exclude_none=True, exclude={"date"} if hides_date else None),
        "tuning": {"method": config.tuning.method, **config.tuning.in_effect},
        "privacy": config.privacy.model_dump(include={"method", *privacy_keys}),
        "training": config.training.model_dump(),
        "release": config.release.model_dump(),
    }


def _statement(job: Job, **fields: Any) -> Statement:
    """Returns the job's statement. Its `files` are only the hashes that are known already."""
    spec = job.spec
    return statement_of(
        spec.charges, spec.began, not_covered=spec.not_covered, settings=_public_settings(job), **fields
    )


def _write_card_and_statement(folder: UPath, job: Job, model: Model, statement: Statement, is_adapter: bool) -> None:
    spec = job.spec
    base_name, base_revision = _public_name_and_revision(spec, _adapter_base(spec) if is_adapter else spec.base)
    card = model_card(
        statement,
        architecture=model.architecture,
        dtype=model.dtype,
        is_adapter=is_adapter,
        base_name=base_name,
        base_revision=base_revision,
    )
    seal(folder, statement, card, job.config.description)
