"""Canary users whose every example pushes one weight of their own, far harder than the clip norm allows.

The weights are added to the model for the audit alone. Sampling, batching, clipping, noise and the divisor treat
them as they treat any other, and the attacker reads them after each step, as the guarantee permits.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from accounting import Mechanism
from pipelines.dataset import Example
from trainer.audit.rehearsal import Planted, Rehearsal
from trainer.audit.subject import Subject
from trainer.config import Config, TrainingConfig
from trainer.data.tasks import Text
from trainer.hardware import devices
from trainer.models.family import Architecture
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.privacy.clipping import Clip

_NAME = "canaries.weight"
_TIMES_THE_CLIP_NORM = 1e4
# A power of two, which rounds nothing, and so small that the model's own weights stay put.
_LEARNING_RATE = 2.0**-30


class _WithCanaries(Network):
    """A row's tokens are canaries' numbers. The model reads them too, so that every gradient is computed."""

    def __init__(self, architecture: Architecture, config: Config, count: int) -> None:
        super().__init__(architecture, config.tuning)
        self._push = _TIMES_THE_CLIP_NORM * max(config.privacy.clip_norm, 1.0)
        self.shapes[_NAME], self.uses[_NAME] = (count,), ()
        self.trainable_names += (_NAME,)
        self.kept_names += (_NAME,)

    def initial(self, names: Iterable[str], seed: int) -> Weights:
        return super().initial(names, seed) | {_NAME: np.zeros(self.shapes[_NAME], np.float32)}

    def row_loss(self, weights: Weights, row: Rows, tactics: Tactics = Tactics()) -> jax.Array:  # noqa: B008
        own = super().row_loss(weights, row._replace(tokens=row.tokens % self.architecture.vocab_size), tactics)
        return own + self._push * jnp.sum(row.weights * weights[_NAME][row.tokens])


class _Numbers(Text):
    def encode(self, examples: Sequence[Example]) -> list[np.ndarray]:
        return [np.array([int(example.text), 0], np.int32) for example in examples]


def gradient_evidence(subject: Subject, included: np.ndarray, examples_each: int) -> np.ndarray:
    """For each canary, how strongly the steps suggest that it was in. The run's real users would only cost time."""
    run, mechanism = subject.config, subject.plan.charge.mechanism
    # An optimizer only works on what the step has noised, and this one can be undone. A canary's examples are alike.
    plain = TrainingConfig(steps=run.training.steps, optimizer="sgd", learning_rate=_LEARNING_RATE)
    privacy = run.privacy.model_copy(update={"selection": "random"})
    config = run.model_copy(update={"training": plain, "privacy": privacy})
    network = _WithCanaries(subject.base.architecture, config, len(included))
    blocks = set(map(Clip(1.0, privacy.clipping == "per_layer").block_of, network.trainable_names))
    rehearsal, evidence = Rehearsal(subject, config, network), np.zeros(len(included))
    split = Planted(None, [[Example(str(number))] * examples_each for number in np.flatnonzero(included)])
    task = _Numbers(subject.task.tokenizer, subject.task.length)
    for number in rehearsal.steps(split, task, subject.secret("canaries"), "Training with canaries"):
        weights = rehearsal.state.weights
        sums = np.asarray(weights[_NAME], np.float64) * rehearsal.step.divisor / -_LEARNING_RATE
        evidence += _log_likelihood_ratios(sums, mechanism, number, len(blocks) ** -0.5) if mechanism else sums
        cleared = devices.place(rehearsal.mesh, network.initial((), 0))
        rehearsal.state = rehearsal.state._replace(weights=weights | cleared)
    return evidence


def _log_likelihood_ratios(sums: np.ndarray, mechanism: Mechanism, step: int, push: float) -> np.ndarray:
    """Of in against out, if the trainer is as it claims. They rise with the sum, so a louder canary scores higher."""
    counts = np.arange(mechanism.units_per_user + 1)
    chances, shifts = stats.binom.logpmf(counts, counts[-1], mechanism.rate), push * counts
    exponents = (np.outer(sums, shifts) - shifts**2 / 2) / mechanism.sum_noise(step) ** 2
    return special.logsumexp(chances + exponents, axis=1)
