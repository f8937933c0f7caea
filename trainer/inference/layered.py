"""Runs a language model a block at a time, so that compiling takes no longer for a deep model than for a shallow one.

One block is compiled, and called with each layer's weights and cache in turn. A scan would compile as little, but it
needs the layers stacked in a second copy, and on a CPU it copies each layer out again for every token.

Shapes in names: S tokens of one pass through the model, D the model's width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.family import LanguageModel, Weights
from trainer.models.lazy_tensor import place
from trainer.models.network import Network
from trainer.models.storage import Model

# One layer's cached keys and values.
LayerCache = tuple[Any, Any]
# `Attend` with a cache: (a layer's cache, the pass's layout, queries, keys, values, window) -> (output, new cache).
# The *layout* is whatever arrays say where the pass's tokens belong in the cache.
CachedAttend = Callable[..., tuple[jax.Array, LayerCache]]
# (tokens_S, positions_S, each layer's cache, layout) -> the last block's output. It updates the caches in place.
Pass = Callable[[Any, Any, list[LayerCache], Any], Any]


class _Kind(NamedTuple):
    """Which program runs a block."""

    # The first layer whose attention and dtypes are the same.
    layer: int
    has_output: bool


class LayeredModel:
    """A language model's weights on the device, from which passes through it are compiled.

    `keys` has the dtype and the [heads, head width] of one token's keys in one layer, and so of its values.
    """

    def __init__(self, model: Model) -> None:
        architecture = model.architecture
        self._network = Network(architecture)
        self._prefixes = [f"{architecture.BLOCKS}.{layer}." for layer in range(architecture.sizes.layers)]
        weights = place(model.weights)
        self._blocks = [
            {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
            for prefix in self._prefixes
        ]
        self._outer = {name: weight for name, weight in weights.items() if not name.startswith(tuple(self._prefixes))}
        jax.eval_shape(self._inspect, self._outer, self._blocks[0])

    def _inspect(self, outer: Weights, block: Weights) -> None:
        """Traces one token through one block, to find the shapes between the parts, and which layers are alike."""

        def note_keys(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
            self.keys = jax.ShapeDtypeStruct(keys.shape[1:], keys.dtype)
            return queries

        model, zero_1 = self._bind(outer, block), jnp.zeros(1, jnp.int32)
        attends = model.attends(note_keys, zero_1)
        x_1xD = model.blocks[0](model.embed(zero_1, zero_1), attends[0])
        self._hidden = jax.ShapeDtypeStruct(x_1xD.shape[1:], x_1xD.dtype)
        # An adapter that was merged into only some layers has widened only their matrices.
        traits = [
            (attend, {name: weight.dtype for name, weight in weights.items()})
            for attend, weights in zip(attends, self._blocks, strict=True)
        ]
        # For each layer, the first that the same program can run.
        self._first_alike = [traits.index(own) for own in traits]

    def empty_caches(self, shape: tuple[int, ...]) -> list[LayerCache]:
        """Returns each layer's cache, as zeros of this shape."""
        zeros = functools.partial(jnp.zeros, shape, self.keys.dtype)
        return [(zeros(), zeros()) for _ in self._blocks]

    def compile_pass(
        self, attend: CachedAttend, length: int, cache_shape: tuple[int, ...], layout: Any, only_caches: bool = False
    ) -> Pass:
        """Returns a pass of `length` tokens through the embeddings and the blocks, for layouts shaped like this one.

        With `only_caches` the pass returns None, which spares the last block all but its keys and values.
        """

        def embed(outer: Weights, block: Weights, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
            return self._bind(outer, block).embed(tokens_S, positions_S)

        def run_block(
            kind: _Kind, outer: Weights, block: Weights, x_SxD: Any, positions_S: Any, cache: LayerCache, layout: Any
        ) -> tuple[jax.Array | None, LayerCache]:
            def attend_and_keep_cache(*arrays: jax.Array, window: int | None = None) -> jax.Array:
                nonlocal cache
                mixed, cache = attend(cache, layout, *arrays, window=window)
                return mixed

            model = self._bind(outer, block)
            x_SxD = model.blocks[kind.layer](x_SxD, model.attends(attend_and_keep_cache, positions_S)[kind.layer])
            return x_SxD if kind.has_output else None, cache

        ids_S, cached = jax.ShapeDtypeStruct((length,), np.int32), jax.ShapeDtypeStruct(cache_shape, self.keys.dtype)
        embed_program = jax.jit(embed).lower(self._outer, self._blocks[0], ids_S, ids_S).compile()
        kinds = [_Kind(layer, has_output=True) for layer in self._first_alike]
        kinds[-1] = kinds[-1]._replace(has_output=not only_caches)
        # The cache is donated, so that it is updated in place.
        jitted = jax.jit(run_block, static_argnums=0, donate_argnames="cache")
        inputs = self._hidden_states(length), ids_S, (cached, cached), layout
        programs = {
            kind: jitted.lower(kind, self._outer, self._blocks[kind.layer], *inputs).compile() for kind in set(kinds)
        }

        def run(tokens_S: Any, positions_S: Any, caches: list[LayerCache], layout: Any) -> Any:
            positions_S, layout = jax.device_put((positions_S, layout))
            x_SxD = embed_program(self._outer, self._blocks[0], tokens_S, positions_S)
            for layer, (kind, block) in enumerate(zip(kinds, self._blocks, strict=True)):
                x_SxD, caches[layer] = programs[kind](self._outer, block, x_SxD, positions_S, caches[layer], layout)
            return x_SxD

        return run

    def compile_head(self, choose: Callable[..., Any], length: int, *inputs: Any) -> Callable[..., Any]:
        """Returns (a pass's output, *inputs) -> `choose(logits_of, that output, *inputs)`, for inputs like these.

        `logits_of` gives the logits of any of the output's rows.
        """

        def head(outer: Weights, block: Weights, x_SxD: jax.Array, *inputs: Any) -> Any:
            model = self._bind(outer, block)
            return choose(lambda rows: model.logits(model.final_norm(rows)), x_SxD, *inputs)

        program = jax.jit(head).lower(self._outer, self._blocks[0], self._hidden_states(length), *inputs).compile()
        return functools.partial(program, self._outer, self._blocks[0])

    def _hidden_states(self, length: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((length, *self._hidden.shape), self._hidden.dtype)

    def _bind(self, outer: Weights, block: Weights) -> LanguageModel:
        """Returns the model with one block's weights in all its layers. A program keeps only the part that it calls."""
        repeated = {prefix + name: weight for prefix in self._prefixes for name, weight in block.items()}
        model = self._network.bind(outer | repeated)
        assert isinstance(model, LanguageModel)
        return model
