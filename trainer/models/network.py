"""A model as pure functions of its weights, which travel apart from it as a flat dict by name."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config import TuningConfig
from trainer.models.attention import within_examples
from trainer.models.family import Architecture, Transformer, Weights
from trainer.models.layers import Attend
from trainer.models.loss import Chunking
from trainer.models.stacking import Stacking
from trainer.models.taps import MatrixUse, Tapped
from trainer.models.tuning import method_for
from trainer.models.tuning.adapters import add_adapters


class Rows(NamedTuple):
    """Examples packed end to end into rows. The arrays have one shape, whose last axis runs along a row.

    Positions restart at 0 with each example. Padding, and a target that is part of a prompt, have a loss weight of 0.
    """

    tokens: Any
    positions: Any
    targets: Any
    loss_weights: Any


class Tactics(NamedTuple):
    """Choices of how to compute the model. They change time and memory, and the result only by rounding."""

    # (positions, causal=...) -> the attention function for that row.
    attention: Callable[..., Attend] = within_examples
    # See `Stacking` for these two.
    remat: bool = False
    scan: bool = False
    # See `Chunking` for these two.
    logit_chunks: int = 1
    skip_prompts: bool = False


_DEFAULT_TACTICS = Tactics()


class Network:
    """An architecture with a tuning method attached. It holds no weights, but knows their names and roles:

    - `shapes` has every parameter's shape, and `uses` the ways in which ghost clipping may tap it (see `taps`).
    - `base_names` are in the model's files, and `added_names` come from the tuning method.
    - `trainable_names` are those whose gradients are taken. The loss takes these and the `frozen_names`.
    - `optimized_names` are those that the optimizer updates: the trainable ones, under every method but RGP.
    """

    def __init__(self, architecture: Architecture, tuning: TuningConfig | None = None) -> None:
        self.architecture = architecture
        self.tuning = method_for(architecture, tuning or TuningConfig())

        model = architecture.build()
        if architecture.adapter_bottleneck:
            add_adapters(model, architecture, architecture.adapter_bottleneck)
        self.base_names = tuple(_name_of(path) for path in _placeholders_by_path(model))

        self.tuning.attach(model)
        self._graph = nnx.graphdef(model)
        placeholders = _placeholders_by_path(model)
        self._paths = {_name_of(path): path for path in placeholders}
        self._parameters = self.tuning.reparametrise({name: placeholders[path] for name, path in self._paths.items()})

        self.shapes: dict[str, tuple[int, ...]] = {
            name: parameter.get_value().shape for name, parameter in self._parameters.items()
        }
        self.uses: dict[str, tuple[MatrixUse, ...]] = {
            name: parameter.uses for name, parameter in self._parameters.items()
        }
        self.added_names = self._names_except(self.base_names)
        self.trainable_names = tuple(
            name
            for name in self.shapes
            if (self.tuning.trains_in_head(name) if architecture.is_in_head(name) else self.tuning.trains(name))
        )
        self.optimized_names = self.tuning.optimized_names(self.trainable_names)
        self.frozen_names = self._names_except([*self.trainable_names, *self.optimized_names])

    def _names_except(self, names: Iterable[str]) -> tuple[str, ...]:
        excluded = set(names)
        return tuple(name for name in self.shapes if name not in excluded)

    def count(self, names: Iterable[str]) -> int:
        """Counts the scalars in the named parameters."""
        return sum(int(np.prod(self.shapes[name])) for name in names)

    def initial_weights(self, names: Iterable[str], seed: int) -> Weights:
        """Draws the named parameters' first values.

        Each follows from the seed and the parameter's name, so it is public, and the same on every host and mesh.
        """
        weights = {}
        for name in names:
            parameter = self._parameters[name]
            generator = np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()])
            standard_normal = generator.standard_normal(self.shapes[name], np.float32)
            weights[name] = parameter.mean + parameter.std * standard_normal
        return weights

    def split_trainable(self, weights: Weights) -> tuple[Weights, Weights]:
        """Returns the trainable weights, and the frozen ones."""
        trainable = {name: weights[name] for name in self.trainable_names}
        frozen = {name: weights[name] for name in self.frozen_names}
        return trainable, frozen

    def bind(self, weights: Mapping[str, Any]) -> Transformer:
        """Returns the model with these weights in place of its placeholders, ready to be called.

        It computes in the dtype of its vectors, and its matrices may be narrower. One that is only multiplied by is
        widened by that product, so a scan stacks the narrow ones. The others are widened here.
        """
        module_weights = self.tuning.module_weights(weights)
        dtype = jnp.result_type(*(weights[name] for name in self._paths if len(self.shapes.get(name, ())) == 1))

        def widened(name: str) -> Any:
            weight, uses = module_weights[name], self.uses.get(name)
            if isinstance(weight, Tapped) or (uses and "look_up" not in uses):
                return weight
            return weight.astype(jnp.promote_types(weight.dtype, dtype))

        flat_state = [(path, nnx.Param(widened(name))) for name, path in self._paths.items()]
        return nnx.merge(self._graph, nnx.from_flat_state(flat_state))

    def logits(
        self, weights: Weights, tokens_S: jax.Array, positions_S: jax.Array, tactics: Tactics = _DEFAULT_TACTICS
    ) -> jax.Array:
        """Returns the logits at each token of one row."""
        model = self.bind(weights)
        return model.logits(self._hidden_states(model, tokens_S, positions_S, tactics))

    def row_loss(self, weights: Weights, row: Rows, tactics: Tactics = _DEFAULT_TACTICS) -> jax.Array:
        """Returns the weighted sum of one row's cross-entropies."""
        model = self.bind(weights)
        x_SxD = self._hidden_states(model, row.tokens, row.positions, tactics)
        return model.loss(x_SxD, row.targets, row.loss_weights, Chunking(tactics.logit_chunks, tactics.skip_prompts))

    def _hidden_states(
        self, model: Transformer, tokens_S: jax.Array, positions_S: jax.Array, tactics: Tactics
    ) -> jax.Array:
        attend = tactics.attention(positions_S, causal=not self.architecture.is_classifier)
        return model(tokens_S, positions_S, attend, Stacking(tactics.remat, tactics.scan))


def _placeholders_by_path(model: Transformer) -> dict[tuple[Any, ...], Any]:
    return dict(iter(nnx.to_flat_state(nnx.state(model))))


def _name_of(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
