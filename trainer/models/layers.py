"""Blocks that model families share. They work on one row of S tokens; `jax.vmap` adds the batch.

Modules are built around placeholders, so that a model of any size costs nothing until weights are bound.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.models import taps

# (layer number, queries, keys, values) -> mixed values, each [S, heads, head width].
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]

DEVIATION = 0.02


class Stacking(NamedTuple):
    """`remat` recomputes a block in the backward pass. `scan` compiles one for all, and tells `attend` layer 0."""

    remat: bool = False
    scan: bool = False


def parameter(
    shape: tuple[int, ...], *, mean: float = 0.0, deviation: float = 0.0, uses: tuple[taps.Use, ...] = ()
) -> Any:
    """A placeholder that remembers how to draw its first value.

    A matrix with `uses` is applied once for each of them, through `taps.apply`, and so allows ghost clipping.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), mean=mean, deviation=deviation, uses=uses)


def recomputed(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For a cheap function: the backward pass keeps its input, rather than each value inside it."""
    return jax.checkpoint(function, prevent_cse=False)


def in_blocks(row: jax.Array, size: int) -> jax.Array:
    """Cuts the first axis into blocks, and fills the last one with zeros."""
    padded = jnp.pad(row, [(0, -len(row) % size)] + [(0, 0)] * (row.ndim - 1))
    return padded.reshape(-1, size, *row.shape[1:])


def through_blocks(blocks: list[Any], x_SxD: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
    # The blocks differ when only some of them are tuned.
    scan = stacking.scan and len({jax.tree.structure(nnx.state(block)) for block in blocks}) == 1

    def layer(block: Any, x_SxD: jax.Array) -> jax.Array:
        run = functools.partial(block, attend=attend)
        return (jax.checkpoint(run, prevent_cse=not scan) if stacking.remat else run)(x_SxD)

    if not scan:
        return functools.reduce(lambda x_SxD, block: layer(block, x_SxD), blocks, x_SxD)
    graph = nnx.graphdef(blocks[0])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(nnx.state, blocks))
    return jax.lax.scan(lambda x_SxD, state: (layer(nnx.merge(graph, state), x_SxD), None), x_SxD, stacked)[0]


class Lora(nnx.Module):
    """A low-rank update (Hu et al. 2021). It starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float) -> None:
        self.down = parameter((inputs, rank), deviation=(3 * inputs) ** -0.5)
        self.up = parameter((rank, outputs))
        self.scale = scale

    def __call__(self, x_SxI: jax.Array) -> jax.Array:
        return (self.scale * (x_SxI @ self.down.get_value())) @ self.up.get_value()


class Adapter(nnx.Module):
    """A bottleneck beside the identity. It starts at zero."""

    def __init__(self, width: int, bottleneck: int) -> None:
        self.down = parameter((width, bottleneck), deviation=(3 * width) ** -0.5)
        self.up = parameter((bottleneck, width))

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return x_SxD + jax.nn.gelu(x_SxD @ self.down.get_value(), approximate=False) @ self.up.get_value()


class Linear(nnx.Module):
    """Its matrix has a row for each output, as in PyTorch, or with `inputs_first` for each input, as in GPT-2."""

    def __init__(
        self, inputs: int, outputs: int, deviation: float = DEVIATION, bias: bool = True, inputs_first: bool = False
    ) -> None:
        self.inputs, self.outputs, self.inputs_first = inputs, outputs, inputs_first
        self.use: taps.Use = "project" if inputs_first else "score"
        shape = (inputs, outputs) if inputs_first else (outputs, inputs)
        self.weight = parameter(shape, deviation=deviation, uses=(self.use,))
        self.bias = nnx.data(parameter((outputs,)) if bias else None)
        self.lora: Lora | None = nnx.data(None)
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x_SxI: jax.Array) -> jax.Array:
        y_SxO = taps.apply(self.use, self.weight.get_value(), x_SxI)
        if self.bias is not None:
            y_SxO += self.bias.get_value()
        if self.lora is not None:
            y_SxO += self.lora(x_SxI)
        return y_SxO if self.adapter is None else self.adapter(y_SxO)

    def reoriented(self, matrix: Any) -> Any:
        """From [inputs, outputs] to this layer's own layout, or back."""
        return matrix if self.inputs_first else matrix.T


class Embedding(nnx.Module):
    def __init__(self, entries: int, width: int, deviation: float, tied: bool = False) -> None:
        """A `tied` table is the output layer too."""
        uses: tuple[taps.Use, ...] = ("look_up", "score") if tied else ("look_up",)
        self.weight = parameter((entries, width), deviation=deviation, uses=uses)

    def __call__(self, ids_S: jax.Array) -> jax.Array:
        return taps.apply("look_up", self.weight.get_value(), ids_S)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = parameter((width,), mean=1.0)
        self.bias = parameter((width,))
        self.epsilon = epsilon

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return recomputed(self._normalise)(x_SxD)

    def _normalise(self, x_SxD: jax.Array) -> jax.Array:
        centred_SxD = x_SxD.astype(jnp.float32) - jnp.mean(x_SxD, -1, jnp.float32, keepdims=True)
        standard_SxD = _over_root_mean_square(centred_SxD, self.epsilon)
        return standard_SxD.astype(x_SxD.dtype) * self.weight.get_value() + self.bias.get_value()


class RmsNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = parameter((width,), mean=1.0)
        self.epsilon = epsilon

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return recomputed(self._normalise)(x_SxD)

    def _normalise(self, x_SxD: jax.Array) -> jax.Array:
        standard_SxD = _over_root_mean_square(x_SxD.astype(jnp.float32), self.epsilon)
        return standard_SxD.astype(x_SxD.dtype) * self.weight.get_value()


def _over_root_mean_square(x_SxD: jax.Array, epsilon: float) -> jax.Array:
    return x_SxD * jax.lax.rsqrt(jnp.mean(x_SxD**2, -1, keepdims=True) + epsilon)
