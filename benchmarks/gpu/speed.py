"""Times whole steps, with their noise and Adam, and the matrix product that is the device's peak."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from accounting import Mechanism, SamplingMethod
from benchmarks.gpu.generated import Scale, random_examples
from trainer.config_file import load_config
from trainer.data.feed import Batch
from trainer.models.storage import Model
from trainer.privacy.batching import Unit, input_count, microbatches
from trainer.privacy.secret import Secret
from trainer.step import memory
from trainer.step.averaging import averaging_for
from trainer.training.loop import Loop
from trainer.training.setup import set_up

NOISE_MULTIPLIER = 1.0
# The examples whose mean gradient is clipped as one, for each method. "none" comes first, as the others' baseline.
EXAMPLES_PER_UNIT = {"none": 1, "els": 1, "uls": 4}
# The arithmetic that a step cannot avoid, for each weight and token. LoRA needs no gradient of the frozen weights.
OPERATIONS_PER_WEIGHT = {"lora": 4, "full": 6}
_REPEATS = 3
_PRODUCTS_TIMED = 10


class StepSpeed(NamedTuple):
    tokens_per_second: float
    # The compiler's figure for the most memory that the step holds.
    gigabytes: float
    # On each device.
    operations_per_second: float
    # The share of the rows' positions that hold no token.
    padding: float


class Case:
    """One method and one way of tuning. Making it compiles its step, and puts nothing on the device.

    Its examples fill their rows, or have `mixed` lengths. Every method gets the same examples.
    """

    def __init__(
        self, base: Model, tuning: str, method: str, scale: Scale, overrides: Sequence[str], mixed: bool = False
    ) -> None:
        self.tuning, self.method = tuning, method
        group_size = EXAMPLES_PER_UNIT[method]
        unit_count = scale.examples_per_step // group_size
        # With this clip norm every unit is clipped, as the checks need.
        private = {"noise_multiplier": NOISE_MULTIPLIER, "group_size": group_size, "clip_norm": 1e-3}
        privacy = {
            "none": {"batch_size": unit_count},
            "els": {"batch_size": unit_count, **private},
            "uls": {"cohort_size": unit_count, **private},
        }
        settings = {
            "data": "generated",
            "model": {"name": "generated", "sequence_length": scale.sequence_length},
            "tuning": {"method": tuning},
            "privacy": {"method": method, **privacy[method]},
            "training": {"steps": 1, "learning_rate": 1e-6},
            # Full rows need only the longest shape.
            "execution": {"dtype": "bfloat16", "buckets": None if mixed else 1},
        }
        config = load_config(settings, overrides)
        mechanism = None
        if method != "none":
            mechanism = Mechanism(SamplingMethod(method), 1, unit_count, group_size, NOISE_MULTIPLIER, steps=2)
        self.setup = set_up(config, base)
        # Each row of the baseline holds one example, so it gets the same attention as ELS does.
        self.step = self.setup.make_step(averaging_for(config.privacy, mechanism, packs_documents=False))
        length, vocabulary = config.model.sequence_length, base.architecture.vocab_size
        examples = random_examples(scale.examples_per_step, length, vocabulary, mixed)
        self.units: list[Unit] = [tuple(examples[start::unit_count]) for start in range(unit_count)]

    def time(self, loop: Loop) -> StepSpeed:
        """Takes some steps with `loop`, all on the same units."""
        secret = Secret.fresh()

        def take_step() -> object:
            list(loop.run([Batch(self.units)], secret, range(1)))
            return loop.state

        step, tokens = self.step, sum(map(input_count, self.units))
        tokens_per_second = tokens / _median_seconds(take_step)
        weight_count = self.setup.network.count(self.setup.network.base_names)
        operations = tokens_per_second * weight_count * OPERATIONS_PER_WEIGHT[self.tuning] / step.mesh.size
        all_rows = microbatches(self.units, step.shapes, step.mesh.size, shape_groups=step.shape_groups)
        padding = 1 - tokens / sum(rows.tokens.size for rows in all_rows)
        return StepSpeed(tokens_per_second, memory.bytes_needed(step) / 1e9, operations, padding)


def peak_operations_per_second(side: int) -> float:
    """Times the product of two square bfloat16 matrices of random numbers, on one device."""
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    seconds = _median_seconds(lambda: [matrix @ matrix for _ in range(_PRODUCTS_TIMED)])
    return _PRODUCTS_TIMED * 2 * side**3 / seconds


def _median_seconds(compute: Callable[[], object]) -> float:
    """The first call compiles, and is left out."""
    seconds = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        jax.block_until_ready(compute())
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])
