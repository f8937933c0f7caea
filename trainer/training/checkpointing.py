"""Runs a job's remaining steps, logs them, and saves checkpoints on the way."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from trainer.hardware import hosts
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.runs.checkpoints import Progress
from trainer.runs.claim import ConfirmClaim
from trainer.runs.metrics import StepMetrics, write_metrics
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import RunSpec
from trainer.step.step import TrainState
from trainer.training.divergence import diverged_error, has_blown_up
from trainer.training.job import Job
from trainer.training.loop import Loop, StepResult
from trainer.training.reporting import StepLog
from trainer.training.scoring import ValidationLoss

log = logging.getLogger("usertune")


def run_steps(job: Job, run: RunFolder, progress: Progress, secret: Secret, confirm_claim: ConfirmClaim) -> Progress:
    """Takes the steps after `progress`, and returns the progress at the last checkpoint.

    SIGTERM, to any host, makes all of them finish the current step, save and exit.
    """
    execution, mechanism = job.config.execution, job.spec.charge.mechanism
    # A private run takes exactly the steps that were accounted.
    steps = mechanism.steps if mechanism else job.config.training.steps
    loop = Loop(job, job.step, _saved_state(job, run, progress))
    with hosts.fail_together():
        batches = job.batches(secret, progress)
        validation_loss = ValidationLoss(job) if execution.validation_steps else None
    results = loop.run(batches, secret, range(progress.step, steps))
    with (
        _catching_sigterm() as sigterm,
        contextlib.closing(results),
        contextlib.closing(StepLog(progress.step, steps, is_private=mechanism is not None)) as step_log,
        ThreadPoolExecutor(1, thread_name_prefix="usertune-save") as writer,
    ):
        saver = _Saver(run, job.spec, confirm_claim, writer)
        for result in results:
            steps_done = result.number + 1
            # A private run's loss is exact, so it must not decide anything.
            if not mechanism and not math.isfinite(result.statistics.loss):
                if hosts.is_leader():
                    run.abandon()
                raise diverged_error(job.spec)
            step_log.add(result)
            if validation_loss and _is_due(steps_done, execution.validation_steps, steps):
                trained = jax.tree.map(hosts.copy_to_leader, loop.state.weights)
                with hosts.fail_together():
                    if hosts.is_leader():
                        step_log.add_validation_loss(validation_loss(trained))
            is_overdue = time.monotonic() - saver.last_began >= execution.checkpoint_seconds
            is_overdue, must_stop, save_failed = _on_any_host(is_overdue, sigterm.is_set(), saver.has_failed())
            if save_failed:
                break
            if is_overdue or _is_due(steps_done, execution.checkpoint_steps, steps) or must_stop:
                progress = _progress_after(result, progress.run)
                saver.begin(progress, loop.state, step_log.take_metrics())
            if must_stop:
                break
        saver.wait()
    # The signal may also have come while the last checkpoint was being written.
    (must_stop,) = _on_any_host(sigterm.is_set())
    if must_stop:
        log.warning("Stopped and saved after step %d. The same command resumes.", progress.step)
        raise SystemExit(128 + signal.SIGTERM)
    return progress


def _is_due(steps_done: int, interval: int | None, steps: int) -> bool:
    """Returns whether it is time for something that is done every `interval` steps, and after the last."""
    return steps_done == steps or steps_done % (interval or steps) == 0


def _saved_state(job: Job, run: RunFolder, progress: Progress) -> TrainState | None:
    with hosts.fail_together():
        return checkpoints.restore(run.checkpoints, progress.step, job.step.abstract_state) if progress.step else None


def _on_any_host(*conditions: bool) -> list[bool]:
    """Returns, for each condition, whether it holds on any host, so that all hosts act alike."""
    return [bool(value) for value in hosts.gather(np.array(conditions, np.int32)).max(axis=0)]


def _progress_after(result: StepResult, run_id: str) -> Progress:
    cursors = result.batch.cursors
    # Each host knows only the cursors of its own rows, and has zeros for the others.
    all_cursors = [] if cursors is None else hosts.gather(cursors).sum(axis=0).tolist()
    return Progress(run=run_id, step=result.number + 1, cursors=all_cursors)


class _Saver:
    """Writes one checkpoint at a time, while the next steps run."""

    def __init__(self, run: RunFolder, spec: RunSpec, confirm_claim: ConfirmClaim, writer: ThreadPoolExecutor) -> None:
        self._run = run
        self._spec = spec
        self._confirm_claim = confirm_claim
        self._writer = writer
        self._writing: Future[None] | None = None
        self.last_began = time.monotonic()

    def begin(self, progress: Progress, state: TrainState, metrics: list[StepMetrics]) -> None:
        """Waits for the previous checkpoint, copies the state off the devices, and starts to write it."""
        self.wait()
        host_copy = jax.tree.map(hosts.copy_to_leader, state)
        if hosts.is_leader():
            self._writing = self._writer.submit(self._write, progress, host_copy, metrics)
        self.last_began = time.monotonic()

    def has_failed(self) -> bool:
        """Returns whether writing the last checkpoint has raised an error, which `wait` will raise again."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Returns once the last checkpoint is written. If writing failed, it raises on every host."""
        with hosts.fail_together():
            if self._writing:
                self._writing.result()

    def _write(self, progress: Progress, state: TrainState, metrics: list[StepMetrics]) -> None:
        self._confirm_claim()
        write_metrics(self._run, metrics)
        if has_blown_up(state.weights):
            self._run.abandon()
            raise diverged_error(self._spec)
        checkpoints.save(self._run.checkpoints, progress, state)


@contextlib.contextmanager
def _catching_sigterm() -> Iterator[threading.Event]:
    """Gives an event that SIGTERM sets, in place of ending the process."""
    received = threading.Event()
    with contextlib.ExitStack() as undo:
        # Python lets no other thread handle a signal.
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
            undo.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        yield received
