"""Takes a run from its config to its release, or onward from wherever it stopped."""

import contextlib
import dataclasses
import logging
from typing import Any

from trainer.config import Config
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.hardware import allocator, devices, hosts
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.runs.checkpoints import Progress
from trainer.runs.claim import Confirm, claim
from trainer.runs.run_folder import RunFolder
from trainer.training.job import Job, open_job
from trainer.training.loop import run_steps
from trainer.training.release import write_release
from trainer.training.reporting import announce

log = logging.getLogger("usertune")


def train(config: Config, out: PathLike, only_copy: bool = False) -> dict[str, Any]:
    allocator.keep_freed_memory()
    hosts.join(config.execution.hosts)
    if config.execution.compilation_cache:
        devices.use_compilation_cache()
    run = RunFolder(out)
    with contextlib.ExitStack() as ownership:
        job, confirm_claim = _take(run, config, ownership)
        with hosts.together():
            if finished := run.is_finished():
                run.check_release(job.plan)
        if finished:
            log.info("%s is already finished.", run.root)
        else:
            _finish(job, run, confirm_claim, only_copy)
    mechanism = job.plan.charge.mechanism
    return job.plan.cost.model_dump() | {
        "steps": config.training.steps,
        "method": config.privacy.method,
        "noise_multiplier": mechanism and mechanism.noise_multiplier,
        "release": str(run.release),
    }


def _take(run: RunFolder, config: Config, ownership: contextlib.ExitStack) -> tuple[Job, Confirm]:
    """Claims the run, and begins it if it is new. Nothing is written until every check has passed on every host."""

    def claim_if_leader() -> Confirm:
        return ownership.enter_context(claim(run.private)) if hosts.is_leader() else lambda: None

    with hosts.together():
        if plan := run.read_plan():
            confirm_claim = claim_if_leader()
        else:
            run.check_vacant()
    with hosts.together():
        job = open_job(config, plan, fit_memory=not run.is_finished())
    hosts.check_agreement(_common_ground(job) | {"whether the run has begun": plan is not None})
    if plan:
        return job, confirm_claim
    with hosts.together():
        if hosts.is_leader():
            run.create()
        confirm_claim = claim_if_leader()
        if hosts.is_leader():
            run.check_vacant()
            run.begin(job.plan)
    with hosts.together():
        if (plan := run.read_plan()) is None:
            raise TrainingError(f"This host cannot see the run in {run.root}. Give all hosts one shared --out.")
    return dataclasses.replace(job, plan=plan), confirm_claim


def _common_ground(job: Job) -> dict[str, Any]:
    own: Any = {"data": True, "model": {"name", "tokenizer"}, "execution": {"hosts", "compilation_cache"}}
    return {
        "the config": job.config.model_dump(exclude=own),
        "the dataset": job.plan.fingerprint,
        "the starting model": job.plan.base.digest,
        "the mechanism": repr(job.plan.charge.mechanism),
        "what fits in memory": [job.step.shapes, job.step.remat],
    }


def _finish(job: Job, run: RunFolder, confirm_claim: Confirm, only_copy: bool) -> None:
    with hosts.together():
        progress = checkpoints.latest(run.checkpoints, job.plan.charge.id)
    hosts.check_agreement({"the run and its last checkpoint": progress.model_dump()})
    if progress.step < job.config.training.steps:
        secret = _shared_secret(job, run, only_copy)
        devices.warn_of_unused_gpu()
        announce(job, progress.step)
        progress = run_steps(job, run, progress, secret, confirm_claim)
    with hosts.together():
        if hosts.is_leader():
            _release(job, run, progress, confirm_claim)


def _shared_secret(job: Job, run: RunFolder, only_copy: bool) -> Secret:
    """Each host reads the key from the run's folder, so it never travels between them."""
    with hosts.together():
        if hosts.is_leader():
            run.check_original(job.plan, only_copy)
    with hosts.together():
        secret = run.secret(job.plan)
    hosts.check_agreement({"the key": secret.subkey("agreement").hex()})
    return secret


def _release(job: Job, run: RunFolder, progress: Progress, confirm_claim: Confirm) -> None:
    confirm_claim()
    # The weights come from the last checkpoint, so the key can go before anything is released.
    trained = checkpoints.restore_weights(run.checkpoints, progress.step, job.network.kept_names)
    run.destroy_key()
    write_release(run, job, trained)
