"""Runs a plan's remaining steps, with checkpoints."""

import contextlib
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from trainer.data import feed, shuffling
from trainer.data.selection import private_units
from trainer.errors import TrainingError
from trainer.hardware import devices, hosts
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.runs.checkpoints import Progress
from trainer.runs.claim import Confirm
from trainer.runs.metrics import write_records
from trainer.runs.run_folder import RunFolder
from trainer.step.step import State
from trainer.training.job import Job
from trainer.training.reporting import StepLog

log = logging.getLogger("usertune")


def run_steps(job: Job, run: RunFolder, progress: Progress, secret: Secret, confirm_claim: Confirm) -> Progress:
    """SIGTERM, to any host, makes all of them finish the step, save and exit."""
    execution, mechanism = job.config.execution, job.plan.charge.mechanism
    steps = mechanism.steps if mechanism else job.config.training.steps
    weights = job.base.weights | job.network.initial(job.network.added_names, job.config.training.init_seed)
    frozen = job.step.frozen(weights)
    with hosts.together():
        saved = progress.step and checkpoints.restore(run.checkpoints, progress.step, job.step.abstract_state)
    state = devices.place(job.mesh, saved) if saved else job.step.first_state(weights)
    del saved
    with (
        _catching_sigterm() as told_to_stop,
        contextlib.closing(feed.ahead(_batches(job, secret, progress), steps - progress.step)) as batches,
        contextlib.closing(StepLog(progress.step, steps)) as step_log,
        ThreadPoolExecutor(1, thread_name_prefix="usertune-save") as writer,
    ):
        saver = _Saver(run, confirm_claim, writer)
        for done in range(progress.step + 1, steps + 1):
            asked_at = time.monotonic()
            with hosts.together():
                batch = next(batches)
            waited = time.monotonic() - asked_at
            clip_norm = float(state.clip_norm) if mechanism else None
            state, tally = job.step(state, frozen, batch.units, secret, done - 1)
            tally = jax.device_get(tally)
            if not mechanism and not math.isfinite(tally.loss):
                raise TrainingError(f"Training diverged at step {done}. Lower `training.learning_rate`.")
            step_log.add(done, tally, waited, clip_norm)
            overdue = time.monotonic() - saver.last_began >= execution.checkpoint_seconds
            overdue, stop = hosts.gather(np.array([overdue, told_to_stop.is_set()], np.int32)).max(axis=0)
            if overdue or stop or done % (execution.checkpoint_steps or steps) == 0 or done == steps:
                cursors = [] if batch.cursors is None else hosts.gather(batch.cursors).sum(axis=0).tolist()
                progress = Progress(run=progress.run, step=done, cursors=cursors)
                saver.begin(progress, state, step_log.take())
            if stop:
                break
        saver.wait()
    if stop:
        log.warning("Stopped and saved after step %d. The same command resumes.", progress.step)
        raise SystemExit(128 + signal.SIGTERM)
    return progress


class _Saver:
    """Writes one checkpoint at a time, while the next steps run."""

    def __init__(self, run: RunFolder, confirm_claim: Confirm, writer: ThreadPoolExecutor) -> None:
        self._run, self._confirm_claim, self._writer = run, confirm_claim, writer
        self._writing: Future[None] | None = None
        self.last_began = time.monotonic()

    def begin(self, progress: Progress, state: State, records: list[dict[str, Any]]) -> None:
        self.wait()
        copy = jax.tree.map(hosts.fetch, state)
        if hosts.is_leader():
            self._writing = self._writer.submit(self._write, progress, copy, records)
        self.last_began = time.monotonic()

    def wait(self) -> None:
        with hosts.together():
            if self._writing:
                self._writing.result()

    def _write(self, progress: Progress, state: State, records: list[dict[str, Any]]) -> None:
        self._confirm_claim()
        write_records(self._run, records)
        checkpoints.save(self._run.checkpoints, progress, state)


@contextlib.contextmanager
def _catching_sigterm() -> Iterator[threading.Event]:
    received = threading.Event()
    with contextlib.ExitStack() as undo:
        # Python lets no other thread handle a signal.
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
            undo.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        yield received


def _batches(job: Job, secret: Secret, progress: Progress) -> Iterator[feed.Batch]:
    config, split = job.config, job.dataset.split("train")
    size, seed, share = job.step.divisor, config.training.init_seed, hosts.own_share()
    if job.dataset.public and config.task.kind == "text":
        cursors = np.array(progress.cursors or [(0, 0)] * size, np.int32)
        return shuffling.packed_batches(split, job.base.tokenizer, config.model.sequence_length, seed, cursors, share)
    if mechanism := job.plan.charge.mechanism:
        units_at = private_units(split, mechanism, secret, config, job.base, share)
    else:
        units_at = shuffling.shuffled_units(split, job.task, config, secret, size, share)
    return (feed.Batch(units_at(step)) for step in itertools.count(progress.step))
