"""Canary users whose every example pushes one weight of their own, far harder than the clip norm allows.

Those weights are added to the model for the audit alone. Sampling, batching, clipping, noise and the divisor treat
them as they treat any other. The attacker reads them after each step, which the guarantee permits.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal, special, stats

from accounting import Mechanism
from pipelines.dataset import Example
from trainer.audit.retraining import PlantedSplit, Retraining
from trainer.audit.target import Target
from trainer.config import Config, TrainingConfig
from trainer.data.tasks import TextTask
from trainer.hardware import devices
from trainer.models.encoded import EncodedExample
from trainer.models.family import Architecture
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.privacy.clipping import ClipRule
from trainer.training.setup import Setup

_CANARY_WEIGHTS = "canaries.weight"
_PUSH_IN_CLIP_NORMS = 1e4
# A power of two, which rounds nothing, and so small that the model's own weights stay put.
_LEARNING_RATE = 2.0**-30


class _CanaryNetwork(Network):
    """The run's network with one more weight for each canary. A row's tokens are canaries' numbers.

    The model itself reads them too, so that all of its gradients are computed and clipped as usual.
    """

    def __init__(self, architecture: Architecture, config: Config, count: int) -> None:
        super().__init__(architecture, config.tuning)
        self._push = _PUSH_IN_CLIP_NORMS * max(config.privacy.clip_norm, 1.0)
        self.shapes[_CANARY_WEIGHTS] = (count,)
        self.uses[_CANARY_WEIGHTS] = ()
        self.trainable_names += (_CANARY_WEIGHTS,)
        self.optimized_names += (_CANARY_WEIGHTS,)

    def zero_canary_weights(self) -> Weights:
        return {_CANARY_WEIGHTS: np.zeros(self.shapes[_CANARY_WEIGHTS], np.float32)}

    def initial_weights(self, names: Iterable[str], seed: int) -> Weights:
        return super().initial_weights(names, seed) | self.zero_canary_weights()

    def row_loss(self, weights: Weights, row: Rows, tactics: Tactics = Tactics()) -> jax.Array:  # noqa: B008
        valid_tokens = row.tokens % self.architecture.vocab_size
        model_loss = super().row_loss(weights, row._replace(tokens=valid_tokens), tactics)
        return model_loss + self._push * jnp.sum(row.loss_weights * weights[_CANARY_WEIGHTS][row.tokens])


class _CanaryTask(TextTask):
    """Reads an example's text as a canary's number, which becomes its only input."""

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        return [EncodedExample.all_in_loss(np.array([int(example.text), 0], np.int32)) for example in examples]


def gradient_evidence(target: Target, included: np.ndarray, examples_each: int) -> np.ndarray:
    """Returns, for each canary, how strongly the steps suggest that it was included.

    It trains on the canaries alone. The run's real users would not touch their weights, and would only cost time.
    """
    config, mechanism = _config_with_readable_steps(target.config), target.spec.charge.mechanism
    network = _CanaryNetwork(target.base.architecture, config, len(included))
    setup = Setup(config, target.base, network, _CanaryTask(target.task.tokenizer, target.task.length))
    retraining = Retraining(setup, config, mechanism)
    loop, step = retraining.loop, retraining.step
    split = PlantedSplit(None, [[Example(str(number))] * examples_each for number in np.flatnonzero(included)])
    clip = ClipRule(1.0, per_layer=config.privacy.clipping == "per_layer")
    clipped_push = len({clip.block_of(name) for name in network.trainable_names}) ** -0.5
    sums_by_step = []
    for _ in retraining.run(split, target.secret("canaries"), "Training with canaries"):
        # The weights start each step at zero, so undoing SGD and the divisor gives the step's noised sum.
        weights = np.asarray(loop.state.weights[_CANARY_WEIGHTS], np.float64)
        sums_by_step.append(weights * step.averaging.divisor / -_LEARNING_RATE)
        zeros = devices.copy_to_mesh(step.mesh, network.zero_canary_weights())
        loop.state = loop.state._replace(weights=loop.state.weights | zeros)
    sums_TxC = np.array(sums_by_step)
    return _log_likelihood_ratios(sums_TxC, mechanism, clipped_push) if mechanism else sums_TxC.sum(axis=0)


def _config_with_readable_steps(config: Config) -> Config:
    """Returns the config with plain SGD, and without a ranking of examples.

    Neither hides a fault. An optimizer sees only what the step has noised, and a canary's examples are all alike.
    """
    training = TrainingConfig(steps=config.training.steps, optimizer="sgd", learning_rate=_LEARNING_RATE)
    privacy = config.privacy.model_copy(update={"selection": "random"})
    return config.model_copy(update={"training": training, "privacy": privacy})


def _log_likelihood_ratios(sums_TxC: np.ndarray, mechanism: Mechanism, clipped_push: float) -> np.ndarray:
    """Returns each canary's log-odds of included against left out, if the trainer is as it claims.

    They rise with the sums, so a canary that a broken trainer lets through more strongly scores higher.
    """
    units_drawn = np.arange(mechanism.units_per_user + 1)
    log_chances = stats.binom.logpmf(units_drawn, mechanism.units_per_user, mechanism.rate_in_turn)
    shifts = clipped_push * units_drawn
    # Filtering makes the noise independent, and spreads a step's push over the next steps. Plain noise stays as it is.
    coefficients = np.array(mechanism.band_coefficients or (1.0,))
    filtered_TxC = signal.lfilter(coefficients, [1.0], sums_TxC, axis=0)
    # The attacker does not know a canary's turn, so the odds are averaged over them.
    by_turn = np.zeros((mechanism.bands, sums_TxC.shape[1]))
    for step in range(len(sums_TxC)):
        spread = coefficients[: len(sums_TxC) - step]
        matched_C = spread @ filtered_TxC[step : step + len(spread)]
        exponents = (np.outer(matched_C, shifts) - spread @ spread * shifts**2 / 2) / mechanism.sum_noise(step) ** 2
        by_turn[step % mechanism.bands] += special.logsumexp(log_chances + exponents, axis=1)
    return special.logsumexp(by_turn, axis=0) - np.log(mechanism.bands)
