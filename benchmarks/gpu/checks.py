"""What the guarantee needs of a device: that it bounds each user, adds the stated noise, and resumes a run."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file
from upath import UPath

from benchmarks.gpu import generated
from trainer.config_file import load_config
from trainer.models.network import Weights
from trainer.models.storage import Model, write_model
from trainer.privacy import batching
from trainer.privacy.batching import Unit
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.step.step import Step
from trainer.step.summation import Sums
from trainer.training.workflow import train

# The bound of the tests on a CPU. It allows for the rounding of a float32 sum.
_MAX_MOVE = 1 + 1e-4
# A unit that moved the sum by much less was not clipped, and so would show nothing.
_MIN_MOVE = 0.99
_STANDARD_ERRORS_ALLOWED = 6
# A GPU adds in no fixed order, so two runs differ by their rounding. Other noise would make them differ by about 1.
_MAX_DIFFERENCE_AFTER_RESUME = 0.01


class Check(NamedTuple):
    """A measured figure, and the range in which it must lie."""

    what: str
    measured: float
    lowest: float
    highest: float

    @property
    def passed(self) -> bool:
        return self.lowest <= self.measured <= self.highest


class StepChecks:
    """Checks one private step, whose clip norm must be so small that every unit is clipped."""

    def __init__(self, step: Step, weights: Weights) -> None:
        self._step = step
        self._trainable = {name: weights[name] for name in step.summation.abstract_trainable}
        self._frozen = {name: weights[name] for name in step.summation.abstract_frozen}
        self._clip_norm = np.float32(step.averaging.first_clip_norm)

    def sensitivity(self, units: Sequence[Unit]) -> Check:
        """Measures how far the first unit moves the sum. It comes first, so it moves every other unit's row too."""
        with_unit, without_unit = self._sums(units).gradients, self._sums(units[1:]).gradients
        difference = jax.tree.map(jnp.subtract, with_unit, without_unit)
        return Check("one unit moves the sum by", math.sqrt(_dot(difference, difference)), _MIN_MOVE, _MAX_MOVE)

    def noise(self, noise_multiplier: float) -> list[Check]:
        """Measures the noise of two steps that have no units."""
        averaging, noises = self._step.averaging, []
        noise_state = self._step.noise_state_before(0, Secret.fresh())
        for _ in range(2):
            mean = averaging(lambda _: self._sums([]), jnp.asarray(self._clip_norm), noise_state)
            noise_state = mean.next_noise_state
            noises.append(mean.gradient)
        first, second = noises
        count = sum(array.size for array in first.values())
        expected_squares = count * (noise_multiplier / averaging.divisor) ** 2
        allowed = _STANDARD_ERRORS_ALLOWED / math.sqrt(count)
        return [
            Check(
                "the noise's deviation over the stated one",
                math.sqrt(_dot(first, first) / expected_squares),
                1 - allowed / math.sqrt(2),
                1 + allowed / math.sqrt(2),
            ),
            Check("the correlation of two steps' noise", _dot(first, second) / expected_squares, -allowed, allowed),
        ]

    def _sums(self, units: Sequence[Unit]) -> Sums:
        step = self._step
        rows = batching.microbatches(units, step.shapes, step.mesh.size, shape_groups=step.shape_groups)
        return step.summation(self._trainable, self._frozen, jnp.asarray(self._clip_norm), rows)


class _Crash(Exception):
    """Stands for whatever kills a run."""


def resume(base: Model, length: int, folder: Path, overrides: Sequence[str]) -> Check:
    """Trains twice with one key and banded noise, once with a crash half-way, and compares the two releases."""
    (folder / "base").mkdir(parents=True)
    write_model(UPath(folder / "base"), base, {})
    generated.write_users(folder / "users", users=200, most_words=length)
    settings = {
        "data": str(folder / "users"),
        "model": {"name": str(folder / "base"), "sequence_length": length},
        "tuning": {"method": "lora"},
        "privacy": {"method": "uls", "noise_multiplier": 1, "cohort_size": 16, "group_size": 1, "bands": 2},
        "training": {"steps": 4},
        "execution": {"dtype": "bfloat16", "buckets": 1, "checkpoint_steps": 2},
    }
    config, save = load_config(settings, overrides), checkpoints.save

    def save_and_crash(*arguments: Any) -> None:
        save(*arguments)
        raise _Crash

    # Both runs begin with one key. The resume must read it from the run's folder.
    with mock.patch.object(Secret, "fresh", return_value=Secret.fresh()):
        train(config, folder / "whole")
        with mock.patch.object(checkpoints, "save", save_and_crash), contextlib.suppress(_Crash):
            train(config, folder / "resumed")
    with mock.patch.object(checkpoints, "save", wraps=save) as saves:
        train(config, folder / "resumed")
    if saves.call_count != 1:
        raise RuntimeError(f"The resume saved {saves.call_count} checkpoints, so it did not begin half-way.")

    start, whole, resumed = (
        load_file(folder / name / "model.safetensors") for name in ("base", "whole/release", "resumed/release")
    )
    change, difference = (jax.tree.map(np.subtract, whole, other) for other in (start, resumed))
    share = math.sqrt(_dot(difference, difference) / _dot(change, change))
    return Check("a resumed run differs by this share of what training changed", share, 0, _MAX_DIFFERENCE_AFTER_RESUME)


def _dot(first: Mapping[str, Any], second: Mapping[str, Any]) -> float:
    return math.fsum(float(jnp.sum(first[name] * second[name])) for name in first)
