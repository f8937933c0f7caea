"""usertune's own step and loop, with their default settings."""

from collections.abc import Sequence

import jax

from trainer.config import Config
from trainer.data.feed import Batch
from trainer.models.starting import load_base_model
from trainer.privacy.batching import Unit
from trainer.privacy.secret import Secret
from trainer.step.averaging import averaging_for
from trainer.step.tpu_compiler import stand_in_mechanism
from trainer.training.loop import Loop
from trainer.training.setup import configure_process, set_up


class OurStep:
    def __init__(self, config: Config) -> None:
        configure_process(config.execution)
        setup = set_up(config, load_base_model(config)[0])
        step = setup.make_step(averaging_for(config.privacy, stand_in_mechanism(config)))
        self._loop = Loop(setup, step)
        self._secret = Secret.fresh()

    def __call__(self, units: Sequence[Unit]) -> float:
        (result,) = self._loop.run([Batch(list(units))], self._secret, range(1))
        jax.block_until_ready(self._loop.state)
        return float(result.statistics.loss / result.statistics.units)
