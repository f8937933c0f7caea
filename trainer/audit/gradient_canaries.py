"""Canary users whose every example pushes one weight of their own, far harder than the clip norm allows.

Those weights are added to the model for the audit alone. Sampling, batching, clipping, noise and the divisor treat
them as they treat any other. The attacker reads them after each step, which the guarantee permits.

Another 1,024 weights get nothing but noise. A canary's score uses the noise that they show, since at a low rate the
claimed σ would misjudge which guesses are sure. That measurement has a standard error of 2.2% / √steps.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipelines.dataset import Example
from trainer.audit import likelihood
from trainer.audit.retraining import PlantedSplit, Retraining
from trainer.audit.target import Target
from trainer.config import MAX_CLIP_NORM, Config, TrainingConfig
from trainer.data.tasks import TextTask
from trainer.hardware import devices
from trainer.models.encoded import EncodedExample
from trainer.models.family import Architecture
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.privacy.clipping import ClipRule
from trainer.training.setup import Setup

_PUSH_IN_CLIP_NORMS = 1e4
# Further weights that no canary pushes. They get nothing but the noise, and so show how much of it there is.
_IDLE_WEIGHTS = 1024
# A power of two, which rounds nothing, and so small that the model's own weights stay put.
_LEARNING_RATE = 2.0**-30


class GradientEvidence(NamedTuple):
    """What the attacker makes of the steps."""

    # For each canary, how strongly they suggest that it was included.
    scores: np.ndarray
    # The noise that they had, as a share of the mechanism's. A run without privacy has no mechanism.
    noise_share: float | None


class _CanaryNetwork(Network):
    """The run's network with one more weight for each canary. A row's tokens are canaries' numbers.

    Per-layer clipping gives each layer only a part of a unit's norm, so there a canary has a weight in every layer.
    The model itself reads the tokens too, so that all of its gradients are computed and clipped as usual.
    """

    def __init__(self, architecture: Architecture, config: Config, count: int) -> None:
        super().__init__(architecture, config.tuning)
        privacy = config.privacy
        # Adaptive clipping raises the clip norm while units are clipped, and a canary always is.
        largest_clip_norm = MAX_CLIP_NORM if privacy.clipping == "adaptive" else max(privacy.clip_norm, 1.0)
        self._push = _PUSH_IN_CLIP_NORMS * largest_clip_norm
        clip = ClipRule(1.0, per_layer=privacy.clipping == "per_layer")
        blocks = dict.fromkeys(clip.block_of(name) for name in self.trainable_names)
        self.canary_names = tuple(f"{block or 'audit'}.canaries" for block in blocks)
        self.shapes |= dict.fromkeys(self.canary_names, (count + _IDLE_WEIGHTS,))
        self.uses |= dict.fromkeys(self.canary_names, ())
        self.trainable_names += self.canary_names
        self.optimized_names += self.canary_names

    def zero_canary_weights(self) -> Weights:
        return {name: np.zeros(self.shapes[name], np.float32) for name in self.canary_names}

    def read_canary_weights(self, weights: Weights) -> np.ndarray:
        """Returns one value for each canary. Its layers are added up so that the noise keeps its size."""
        layers = [np.asarray(weights[name], np.float64) for name in self.canary_names]
        return np.sum(layers, axis=0) / np.sqrt(len(layers))

    def initial_weights(self, names: Iterable[str], seed: int) -> Weights:
        return super().initial_weights(names, seed) | self.zero_canary_weights()

    def row_loss(self, weights: Weights, row: Rows, tactics: Tactics = Tactics()) -> jax.Array:  # noqa: B008
        valid_tokens = row.tokens % self.architecture.vocab_size
        model_loss = super().row_loss(weights, row._replace(tokens=valid_tokens), tactics)
        pushed = sum(weights[name][row.tokens] for name in self.canary_names)
        return model_loss + self._push * jnp.sum(row.loss_weights * pushed)


class _CanaryTask(TextTask):
    """Reads an example's text as a canary's number, which becomes its only input."""

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        return [EncodedExample.all_in_loss(np.array([int(example.text), 0], np.int32)) for example in examples]


def gradient_evidence(target: Target, included: np.ndarray, examples_each: int) -> GradientEvidence:
    """Takes the run's steps with the included canaries, and returns what their weights show.

    It trains on the canaries alone. The run's real users would not touch their weights, and would only cost time.
    """
    config, mechanism = _config_with_readable_steps(target.config), target.spec.charge.mechanism
    network = _CanaryNetwork(target.base.architecture, config, len(included))
    setup = Setup(config, target.base, network, _CanaryTask(target.task.tokenizer, target.task.length))
    retraining = Retraining(setup, config, mechanism)
    loop, step = retraining.loop, retraining.step
    split = PlantedSplit(None, [[Example(str(number))] * examples_each for number in np.flatnonzero(included)])
    sums_by_step = []
    for _ in retraining.run(split, target.secret("canaries"), "Training with canaries"):
        # The weights start each step at zero, so undoing SGD and the divisor gives the step's noised sum.
        weights = network.read_canary_weights(loop.state.weights)
        sums_by_step.append(weights * step.averaging.divisor / -_LEARNING_RATE)
        zeros = devices.copy_to_mesh(step.mesh, network.zero_canary_weights())
        loop.state = loop.state._replace(weights=loop.state.weights | zeros)
    sums_TxC, idle_TxC = np.hsplit(np.array(sums_by_step), [len(included)])
    if mechanism is None:
        return GradientEvidence(sums_TxC.sum(axis=0), None)
    # Odds for the claimed noise would misjudge which guesses are the surest against a trainer that adds less.
    noise_share = likelihood.measured_noise_share(idle_TxC, mechanism)
    return GradientEvidence(likelihood.log_likelihood_ratios(sums_TxC, mechanism, noise_share), noise_share)


def _config_with_readable_steps(config: Config) -> Config:
    """Returns the config with plain SGD, and without a ranking of examples.

    Neither hides a fault. An optimizer sees only what the step has noised, and a canary's examples are all alike.
    """
    training = TrainingConfig(steps=config.training.steps, optimizer="sgd", learning_rate=_LEARNING_RATE)
    privacy = config.privacy.model_copy(update={"selection": "random"})
    return config.model_copy(update={"training": training, "privacy": privacy})
