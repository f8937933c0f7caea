"""The one step loop. Training, the audit and personalization all run it, so the audit attacks the code that trains."""

import contextlib
import time
from collections.abc import Generator, Iterable
from typing import NamedTuple

import jax

from trainer.data import feed
from trainer.data.feed import Batch
from trainer.hardware import devices, hosts
from trainer.models.network import Weights
from trainer.privacy.gradients import StepStatistics
from trainer.privacy.secret import Secret
from trainer.step.step import Step, TrainState
from trainer.training.setup import Setup


class StepResult(NamedTuple):
    """What one step saw. It is as sensitive as the data."""

    # Counted from 0.
    number: int
    batch: Batch
    statistics: StepStatistics
    clip_norm: float
    seconds_waiting: float


class Loop:
    """Holds a model's state on the devices, and moves it on a step at a time."""

    def __init__(self, setup: Setup, step: Step, saved: TrainState | None = None) -> None:
        """Starts from the set-up's weights, or from a `saved` state in host memory."""
        self._step = step
        self._starting_weights = setup.starting_weights()
        self._frozen = step.place_frozen(self._starting_weights)
        self.state: TrainState = (
            devices.copy_to_mesh(step.mesh, saved) if saved else step.first_state(self._starting_weights)
        )

    @property
    def weights(self) -> Weights:
        """The frozen and the trained weights, as they are now."""
        return self._frozen | self.state.weights

    def restart(self) -> None:
        """Goes back to the starting weights and a new optimizer."""
        self.state = self._step.first_state(self._starting_weights)

    def run(self, batches: Iterable[Batch], secret: Secret, steps: range) -> Generator[StepResult, None, None]:
        """Takes `steps`, each with the next of the `batches`, and yields each once `state` holds its outcome.

        A thread reads the batches ahead. A caller that stops early must close the generator, which ends that thread.
        """
        noise_state = self._step.noise_state_before(steps.start, secret)
        with contextlib.closing(feed.prefetch(batches, len(steps))) as prefetched:
            for number in steps:
                began_waiting = time.monotonic()
                with hosts.fail_together():
                    batch = next(prefetched)
                seconds_waiting = time.monotonic() - began_waiting
                clip_norm = float(self.state.clip_norm)
                self.state, noise_state, statistics = self._step(
                    self.state, noise_state, self._frozen, batch.units, number
                )
                yield StepResult(number, batch, jax.device_get(statistics), clip_norm, seconds_waiting)
