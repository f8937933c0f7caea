"""usertune's own step, with its default settings."""

from collections.abc import Sequence

import jax

from trainer.config import Config
from trainer.hardware import allocator, devices
from trainer.privacy.batching import Unit
from trainer.privacy.secret import Secret
from trainer.training.job import open_job


class OurStep:
    def __init__(self, config: Config) -> None:
        allocator.keep_freed_memory()
        devices.use_compilation_cache()
        job = open_job(config, None)
        weights = job.base.weights | job.network.initial(job.network.added_names, 0)
        self._step, self._secret = job.step, Secret.fresh()
        self._state, self._frozen = job.step.first_state(weights), job.step.frozen(weights)

    def prepare(self, units: Sequence[Unit]) -> None:
        for shape in self._step.shapes:
            self._step.sum.program(shape)
        self(units[:1])

    def __call__(self, units: Sequence[Unit]) -> float:
        self._state, tally = jax.block_until_ready(self._step(self._state, self._frozen, units, self._secret, 0))
        return float(tally.loss / tally.units)
