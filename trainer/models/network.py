"""A model's structure, apart from its weights, which travel as a flat dict by name."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from trainer.config import TuningConfig
from trainer.models.attention import within_examples
from trainer.models.family import CLASSIFIER, Architecture, Transformer
from trainer.models.layers import Attend, Stacking
from trainer.models.taps import Use
from trainer.models.tuning import method_for
from trainer.models.tuning.adapters import add_adapters

Weights = dict[str, Any]


class Rows(NamedTuple):
    """Packed examples: the last axis runs along a row. Padding, and tokens that are only given, have weight 0."""

    tokens: Any
    positions: Any
    targets: Any
    weights: Any


class Tactics(NamedTuple):
    """Ways to compute the same loss."""

    attention: Callable[..., Attend] = within_examples
    remat: bool = False
    scan: bool = False
    logit_chunks: int = 1


_PLAIN = Tactics()


class Network:
    """The loss takes the `trainable_names` and the `frozen_names`. The optimizer updates the `kept_names`, which
    are the trainable ones under every method but RGP."""

    def __init__(self, architecture: Architecture, tuning: TuningConfig | None = None) -> None:
        self.architecture, self.method = architecture, method_for(architecture, tuning or TuningConfig())
        model = architecture.build()
        if architecture.adapter_bottleneck:
            add_adapters(model, architecture, architecture.adapter_bottleneck)
        self.base_names = tuple(_by_name(model))
        self.method.attach(model)
        self._graph, self._slots = nnx.graphdef(model), _by_name(model)
        self._parameters = self.method.parameters({name: slot for name, (_, slot) in self._slots.items()})
        self.shapes: dict[str, tuple[int, ...]] = {
            name: one.get_value().shape for name, one in self._parameters.items()
        }
        self.uses: dict[str, tuple[Use, ...]] = {name: one.uses for name, one in self._parameters.items()}
        self.added_names = self._without(self.base_names)
        self.trainable_names = tuple(
            name for name in self.shapes if name.startswith(CLASSIFIER) or self.method.trains(name)
        )
        self.kept_names = self.method.kept(self.trainable_names)
        self.frozen_names = self._without([*self.trainable_names, *self.kept_names])

    def _without(self, names: Iterable[str]) -> tuple[str, ...]:
        left_out = set(names)
        return tuple(name for name in self.shapes if name not in left_out)

    def count(self, names: Iterable[str]) -> int:
        return sum(int(np.prod(self.shapes[name])) for name in names)

    def initial(self, names: Iterable[str], seed: int) -> Weights:
        """First values. They are public, and the same on every host and mesh."""
        weights = {}
        for name in names:
            parameter = self._parameters[name]
            generator = np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()])
            standard = generator.standard_normal(self.shapes[name], np.float32)
            weights[name] = parameter.mean + parameter.deviation * standard
        return weights

    def parted(self, weights: Weights) -> tuple[Weights, Weights]:
        """The trainable weights, and the frozen ones."""
        trainable = {name: weights[name] for name in self.trainable_names}
        return trainable, {name: weights[name] for name in self.frozen_names}

    def bind(self, weights: Mapping[str, Any]) -> Transformer:
        filled = self.method.fill(weights)
        flat = [(path, nnx.Param(filled[name])) for name, (path, _) in self._slots.items()]
        return nnx.merge(self._graph, nnx.from_flat_state(flat))

    def logits(
        self, weights: Weights, tokens_S: jax.Array, positions_S: jax.Array, tactics: Tactics = _PLAIN
    ) -> jax.Array:
        model = self.bind(weights)
        return model.logits(self._hidden(model, tokens_S, positions_S, tactics))

    def row_loss(self, weights: Weights, row: Rows, tactics: Tactics = _PLAIN) -> jax.Array:
        """The weighted sum of one row's cross-entropies."""
        model = self.bind(weights)
        x_SxD = self._hidden(model, row.tokens, row.positions, tactics)
        return model.loss(x_SxD, row.targets, row.weights, tactics.logit_chunks)

    def _hidden(self, model: Transformer, tokens_S: jax.Array, positions_S: jax.Array, tactics: Tactics) -> jax.Array:
        attend = tactics.attention(positions_S, causal=not self.architecture.labels)
        return model(tokens_S, positions_S, attend, Stacking(tactics.remat, tactics.scan))


def _by_name(model: Transformer) -> dict[str, tuple[Any, Any]]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): (path, parameter) for path, parameter in flat}
