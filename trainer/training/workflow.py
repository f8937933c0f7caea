"""Takes a run from its config to its release, or onward from wherever it stopped.

With several hosts, all run this code. Only the leader writes, and a failure on one host stops them all.
"""

import contextlib
import dataclasses
import datetime
import logging
import shutil
from typing import Any

import jax

from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import LedgerError
from trainer.config import MODEL_PATH_KEYS, Config
from trainer.errors import TrainingError
from trainer.files import PathLike, is_local, read_versioned, write_json
from trainer.hardware import allocator, devices, hosts
from trainer.ledger.account import Account
from trainer.models.storage import Model
from trainer.privacy.risk import risk_of
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.runs.booking import Booking
from trainer.runs.checkpoints import Progress
from trainer.runs.claim import ConfirmClaim, claim
from trainer.runs.mistakes import run_warnings
from trainer.runs.run_folder import RunFolder
from trainer.runs.statement import SCORE_FORMAT_VERSION, PrivateScore
from trainer.training.checkpointing import run_steps
from trainer.training.divergence import diverged_error, is_ruined
from trainer.training.job import Job, open_job
from trainer.training.release import release_bytes, write_release
from trainer.training.reporting import announce
from trainer.training.scoring import private_score
from trainer.training.setup import configure_process

log = logging.getLogger("usertune")


def train(
    config: Config, out: PathLike, only_copy: bool = False, experiment: bool = False, booking: Booking | None = None
) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns its cost and the place of its release.

    `experiment` lets a run without a guarantee past a ledger's cap. A sweep passes the `booking` that it has paid for.
    """
    configure_process(config.execution)
    hosts.join(config.execution.hosts)
    run = RunFolder(out)
    with contextlib.ExitStack() as ownership:
        job, confirm_claim = _claim_and_open(run, config, ownership, experiment, booking)
        with hosts.fail_together():
            warnings = run_warnings(job.spec, job.dataset)
            for warning in warnings:
                log.warning("Warning: %s", warning)
            is_finished = run.is_finished()
            if is_finished:
                run.check_own_release(job.spec)
        if is_finished:
            log.info("%s is already finished.", run.root)
            if config.description != job.spec.config.description:
                log.warning("Warning: its description is left as it is. `usertune describe` changes it.")
        else:
            if booking:
                booking.note_run()
            _train_and_release(job, run, confirm_claim, only_copy)
    mechanism = job.spec.charge.mechanism
    return job.spec.cost.model_dump() | {
        "risk": risk_of(job.spec.charges),
        "steps": config.training.steps,
        "method": config.privacy.method,
        "noise_multiplier": mechanism.noise_multiplier if mechanism else None,
        "release": str(run.release),
        "ledger": Account(job.dataset).summary(),
        "warnings": warnings,
    }


def _claim_and_open(
    run: RunFolder, config: Config, ownership: contextlib.ExitStack, experiment: bool, booking: Booking | None
) -> tuple[Job, ConfirmClaim]:
    """Claims the run, begins it if it is new, and records it in the ledger.

    Nothing is written until every check has passed on every host. The spec is written before the ledger's entry, so
    that a job which is killed between the two resumes with the same charge. No noise is drawn until both exist.
    """

    def claim_if_leader() -> ConfirmClaim:
        if hosts.is_leader():
            return ownership.enter_context(claim(run.private))
        return lambda: None

    with hosts.fail_together():
        spec = run.read_spec()
        if spec:
            confirm_claim = claim_if_leader()
        else:
            run.check_vacant()
    # The leader's date, since the hosts' clocks may be on either side of midnight.
    today = datetime.date.fromordinal(int(hosts.gather([datetime.date.today().toordinal()])[0, 0]))
    with hosts.fail_together():
        job = open_job(config, spec, fit_memory=not run.is_finished(), today=today)
    hosts.check_agreement(_facts_that_hosts_share(job) | {"whether the run has begun": spec is not None})
    account = Account(job.dataset, experiment)
    if booking and not spec:
        job = dataclasses.replace(job, spec=booking.applied_to(job.spec))
    charges = booking.charges_of(job.spec) if booking else job.spec.charges
    if spec:
        with hosts.fail_together():
            if hosts.is_leader() and not run.is_finished():
                account.record("train", run.root, charges, run.release)
        return job, confirm_claim
    with hosts.fail_together():
        if hosts.is_leader():
            account.check(charges)
            run.create()
        confirm_claim = claim_if_leader()
        if hosts.is_leader():
            # Another job may have begun here since the first check.
            run.check_vacant()
            run.begin(job.spec)
            try:
                account.record("train", run.root, charges, run.release)
            except LedgerError:  # Another job has spent what was left.
                run.cancel()
                raise
    # Each host made a spec with an id of its own. From here on, all use the leader's.
    with hosts.fail_together():
        spec = run.read_spec()
        if spec is None:
            raise TrainingError(f"This host cannot see the run in {run.root}. Give all hosts one shared --out.")
    return dataclasses.replace(job, spec=spec), confirm_claim


def _facts_that_hosts_share(job: Job) -> dict[str, Any]:
    may_differ: Any = {"data": True, "model": MODEL_PATH_KEYS, "execution": {"hosts", "compilation_cache"}}
    return {
        "the config": job.config.model_dump(mode="json", exclude=may_differ),
        "the dataset": job.spec.fingerprint,
        "the starting model": job.spec.base.digest,
        "the mechanism": repr(job.spec.charge.mechanism),
        "what fits in memory": [job.step.shapes, job.step.remat],
    }


def _train_and_release(job: Job, run: RunFolder, confirm_claim: ConfirmClaim, only_copy: bool) -> None:
    with hosts.fail_together():
        if run.has_diverged():
            raise diverged_error(job.spec)
        progress = checkpoints.latest(run.checkpoints, job.spec.charge.id)
    hosts.check_agreement({"the run and its last checkpoint": progress.model_dump()})
    if progress.step < job.config.training.steps:
        secret = _shared_secret(job, run, only_copy)
        with hosts.fail_together():
            if hosts.is_leader():
                _check_work_can_be_saved(job, run, progress)
        devices.warn_of_unused_gpu()
        announce(job, progress.step)
        progress = run_steps(job, run, progress, secret, confirm_claim)
        allocator.return_freed_memory()
    with hosts.fail_together():
        if hosts.is_leader():
            _release(job, run, progress, confirm_claim, only_copy)


def _check_work_can_be_saved(job: Job, run: RunFolder, progress: Progress) -> None:
    """Raises unless a checkpoint can be written and read back, and the disk has room for one and for the release."""
    checkpoints.check_round_trip(run.checkpoints)
    if not is_local(run.root):
        return
    checkpoint_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(job.step.abstract_state))
    released_bytes = release_bytes(job)
    # After a resume, the new checkpoint takes the room of the old one by the time that the release is written.
    needed = max(checkpoint_bytes, released_bytes) if progress.step else checkpoint_bytes + released_bytes
    free = shutil.disk_usage(run.private.path).free
    if free < needed:
        raise TrainingError(
            f"There is no room for this run: {run.root} has {free / 1e6:,.1f} MB of free space, and its checkpoint "
            f"and release need at least {needed / 1e6:,.1f}. Free some space, and repeat the command."
        )


def _shared_secret(job: Job, run: RunFolder, only_copy: bool) -> Secret:
    """Returns the run's key. Each host reads it from the run's folder, so it never travels between them."""
    with hosts.fail_together():
        if hosts.is_leader():
            run.check_original(job.spec, only_copy)
    with hosts.fail_together():
        secret = run.secret(job.spec)
    hosts.check_agreement({"the key": secret.subkey("agreement").hex()})
    return secret


def _release(job: Job, run: RunFolder, progress: Progress, confirm_claim: ConfirmClaim, only_copy: bool) -> None:
    confirm_claim()
    # The weights come from the last checkpoint, so the key can be destroyed before anything is released.
    trained = checkpoints.restore_weights(run.checkpoints, progress.step, job.network.optimized_names)
    model = job.tuned_model(trained)
    # A model that was spread over several devices may not fit one.
    if is_ruined(model, job.base, job.task.length, on_cpu=job.config.execution.mesh.fsdp > 1):
        run.abandon()
        raise diverged_error(job.spec)
    score = _private_score(job, run, model, only_copy)
    confirm_claim()
    run.destroy_key()
    write_release(run, job, model, trained, score)


def _private_score(job: Job, run: RunFolder, model: Model, only_copy: bool) -> PrivateScore | None:
    """Returns the run's private score, if it has one. It is stored, so that a second attempt draws no new noise."""
    mechanism = job.spec.score_mechanism
    if mechanism is None:
        return None
    if not is_file(run.private_score_file):
        run.check_original(job.spec, only_copy)
        log.info("Scoring held-out users, with noise, for the model card.")
        score = private_score(job, model, mechanism, run.secret(job.spec))
        write_json(run.private_score_file, score.model_dump())
    return read_versioned(run.private_score_file, PrivateScore, SCORE_FORMAT_VERSION).rounded()
