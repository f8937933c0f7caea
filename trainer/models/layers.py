"""The layers that model families share. They work on one row of S tokens, and `jax.vmap` adds the batch.

A layer is built around placeholders, so a model of any size takes no memory until `Network.bind` gives it weights.
In the names of arrays, I and O are a layer's inputs and outputs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.models import taps

# Attention itself, without the projections around it: (queries, keys, values) -> for each query, a weighted mean of
# the values that it may see. Each is [S, heads, head width], though keys and values may have fewer heads.
# Those that `attention.py` and `fused_attention.py` make also take a `window`: see `attention.with_window`.
Attend = Callable[..., jax.Array]

# The standard deviation of a new matrix's entries, as in transformers.
INIT_STD = 0.02


def parameter(
    shape: tuple[int, ...], *, mean: float = 0.0, std: float = 0.0, uses: tuple[taps.MatrixUse, ...] = ()
) -> Any:
    """Returns a placeholder for a parameter, which remembers the Gaussian that its first value is drawn from.

    Giving `uses` allows ghost clipping of a matrix. The model must then apply it exactly once for each of them,
    through `taps.apply`, and in no other way.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), mean=mean, std=std, uses=uses)


def recomputed(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns a cheap function in a form that saves memory: the backward pass keeps only its input, and reruns it."""
    return jax.checkpoint(function, prevent_cse=False)


def split_into_chunks(row: jax.Array, size: int) -> jax.Array:
    """Cuts the first axis into chunks, giving [chunks, size, ...]. The last chunk is padded with zeros."""
    padding = -len(row) % size
    padded = jnp.pad(row, [(0, padding)] + [(0, 0)] * (row.ndim - 1))
    return padded.reshape(-1, size, *row.shape[1:])


class Lora(nnx.Module):
    """A low-rank update to a linear layer's output (Hu et al. 2021). It starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float) -> None:
        self.down = parameter((inputs, rank), std=(3 * inputs) ** -0.5)
        self.up = parameter((rank, outputs))
        self.scale = scale

    def __call__(self, x_SxI: jax.Array) -> jax.Array:
        return (self.scale * (x_SxI @ self.down.get_value())) @ self.up.get_value()


class Adapter(nnx.Module):
    """A narrow two-layer network whose output is added to its input. What it adds starts at zero."""

    def __init__(self, width: int, bottleneck: int) -> None:
        self.down = parameter((width, bottleneck), std=(3 * width) ** -0.5)
        self.up = parameter((bottleneck, width))

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        hidden = jax.nn.gelu(x_SxD @ self.down.get_value(), approximate=False)
        return x_SxD + hidden @ self.up.get_value()


class Linear(nnx.Module):
    """A linear layer, to which a tuning method may attach a `Lora` or an `Adapter`.

    Its matrix is [outputs, inputs], as in PyTorch. With `inputs_first` it is [inputs, outputs], as in GPT-2.
    """

    def __init__(
        self, inputs: int, outputs: int, std: float = INIT_STD, bias: bool = True, inputs_first: bool = False
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.inputs_first = inputs_first
        self.use: taps.MatrixUse = "project" if inputs_first else "score"
        shape = (inputs, outputs) if inputs_first else (outputs, inputs)
        self.weight = parameter(shape, std=std, uses=(self.use,))
        self.bias = nnx.data(parameter((outputs,)) if bias else None)
        self.lora: Lora | None = nnx.data(None)
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x_SxI: jax.Array) -> jax.Array:
        y_SxO = taps.apply(self.use, self.weight.get_value(), x_SxI)
        if self.bias is not None:
            y_SxO += self.bias.get_value()
        if self.lora is not None:
            y_SxO += self.lora(x_SxI)
        if self.adapter is not None:
            y_SxO = self.adapter(y_SxO)
        return y_SxO

    def reorient(self, matrix: Any) -> Any:
        """Converts an [inputs, outputs] matrix to the orientation of this layer's own matrix, or back."""
        return matrix if self.inputs_first else matrix.T


class Embedding(nnx.Module):
    """A table with a vector for each id. A `tied` table also serves as the model's output layer."""

    def __init__(self, entries: int, width: int, std: float, tied: bool = False) -> None:
        uses: tuple[taps.MatrixUse, ...] = ("look_up", "score") if tied else ("look_up",)
        self.weight = parameter((entries, width), std=std, uses=uses)

    def __call__(self, ids_S: jax.Array) -> jax.Array:
        return taps.apply("look_up", self.weight.get_value(), ids_S)


class LayerNorm(nnx.Module):
    """Layer normalisation. The mean and the variance are taken in float32, whatever the input's dtype."""

    def __init__(self, width: int, epsilon: float, bias: bool = True) -> None:
        self.weight = parameter((width,), mean=1.0)
        self.bias = nnx.data(parameter((width,)) if bias else None)
        self.epsilon = epsilon

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return recomputed(self._normalise)(x_SxD)

    def _normalise(self, x_SxD: jax.Array) -> jax.Array:
        centred_SxD = x_SxD.astype(jnp.float32) - jnp.mean(x_SxD, -1, jnp.float32, keepdims=True)
        normalised_SxD = divide_by_root_mean_square(centred_SxD, self.epsilon)
        scaled_SxD = normalised_SxD.astype(x_SxD.dtype) * self.weight.get_value()
        return scaled_SxD if self.bias is None else scaled_SxD + self.bias.get_value()


class RmsNorm(nnx.Module):
    """RMS normalisation, which is `LayerNorm` without the centring and the bias."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = parameter((width,), mean=1.0)
        self.epsilon = epsilon

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return recomputed(self._normalise)(x_SxD)

    def _normalise(self, x_SxD: jax.Array) -> jax.Array:
        normalised_SxD = divide_by_root_mean_square(x_SxD.astype(jnp.float32), self.epsilon)
        return normalised_SxD.astype(x_SxD.dtype) * self.weight.get_value()


def divide_by_root_mean_square(x_SxD: jax.Array, epsilon: float) -> jax.Array:
    """Returns each vector scaled to a root mean square of 1. `epsilon` keeps a vector of zeros finite."""
    return x_SxD * jax.lax.rsqrt(jnp.mean(x_SxD**2, -1, keepdims=True) + epsilon)
