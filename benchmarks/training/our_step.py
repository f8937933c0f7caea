"""usertune's own step and loop, with their default settings."""

from collections.abc import Sequence

import jax

from trainer.config import Config
from trainer.data.feed import Batch
from trainer.privacy.batching import Unit
from trainer.privacy.secret import Secret
from trainer.training.job import open_job
from trainer.training.loop import Loop
from trainer.training.setup import configure_process


class OurStep:
    def __init__(self, config: Config) -> None:
        configure_process(config.execution)
        job = open_job(config, None)
        self._step = job.step
        self._loop = Loop(job, job.step)
        self._secret = Secret.fresh()

    def prepare(self, units: Sequence[Unit]) -> None:
        for shape in self._step.shapes:
            self._step.summation.program(shape)
        self(units[:1])

    def __call__(self, units: Sequence[Unit]) -> float:
        (result,) = self._loop.run([Batch(list(units))], self._secret, range(1))
        jax.block_until_ready(self._loop.state)
        return float(result.statistics.loss / result.statistics.units)
