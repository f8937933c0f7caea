"""Reads a matrix's gradient as two thin factors, without forming it. Ghost clipping (`privacy/ghost.py`) needs these.

Each use of a matrix adds leftᵀ @ right to its gradient, where one factor is the layer's input and the other is the
gradient of its output. In PyTorch a backward hook would read them. JAX has no hooks, so a *tap* does that here:

1. The caller replaces the matrix by a `Tapped`, which adds a *probe* for each use: a pair of zero arrays.
2. The layer calls `apply`. The probe has no effect on the output.
3. The caller differentiates with respect to the probes. A custom backward rule returns the input and the output's
   gradient as the probe's "gradient", and `factors_from` arranges them.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

# The ways to apply a matrix W to an input x. "project" is x @ W, "score" is x @ Wᵀ, and "look_up" is W[x].
MatrixUse = Literal["project", "look_up", "score"]
# For each use of one matrix, arrays in the shapes of its input and its output.
Probes = dict[MatrixUse, tuple[jax.Array, jax.Array]]


class Tapped(NamedTuple):
    """A matrix with its probes. It takes the matrix's place among the weights."""

    matrix: jax.Array
    probes: Probes


class Factors(NamedTuple):
    """One use's share of a matrix's gradient, which is leftᵀ @ right.

    Both have a row for each token. An integer `left` holds ids, which stand for one-hot rows.
    """

    left: jax.Array
    right: jax.Array


def apply(use: MatrixUse, weight: jax.Array | Tapped, inputs: jax.Array) -> jax.Array:
    """Returns a matrix, tapped or not, applied to `inputs` in the way that `use` names."""
    if isinstance(weight, Tapped):
        probe = weight.probes[use]
        outputs = apply(use, weight.matrix, inputs)
        return _tap(outputs, inputs.astype(probe[0].dtype), probe)
    if use == "look_up":
        return weight[inputs]
    if use == "project":
        return inputs @ weight
    return inputs @ weight.T


def probes_for(uses: tuple[MatrixUse, ...], matrix: jax.Array, length: int) -> Probes:
    """Returns the probes of a matrix that is applied to a row of `length` tokens, or of a stack of such matrices."""
    *layers, rows, columns = matrix.shape
    zeros_SxR = jnp.zeros((*layers, length, rows), matrix.dtype)
    zeros_SxC = jnp.zeros((*layers, length, columns), matrix.dtype)
    # Only floats have gradients, so ids travel as float32, which holds every id below 2²⁴ exactly.
    ids_S = jnp.zeros((*layers, length), jnp.float32)
    probes: Probes = {
        "project": (zeros_SxR, zeros_SxC),
        "look_up": (ids_S, zeros_SxC),
        "score": (zeros_SxC, zeros_SxR),
    }
    return {use: probes[use] for use in uses}


def factors_from(probe_gradients: Probes) -> tuple[Factors, ...]:
    """Returns the factors for each use of a matrix, given the gradients with respect to its probes."""
    return tuple(_arrange(use, *pair) for use, pair in probe_gradients.items())


def _arrange(use: MatrixUse, inputs: jax.Array, output_gradient: jax.Array) -> Factors:
    if use == "score":
        return Factors(output_gradient, inputs)
    if use == "look_up":
        return Factors(inputs.astype(jnp.int32), output_gradient)
    return Factors(inputs, output_gradient)


@jax.custom_vjp
def _tap(outputs: jax.Array, inputs: jax.Array, probe: Any) -> jax.Array:
    """Returns `outputs` unchanged. Its backward rule gives (inputs, the outputs' gradient) as the probe's gradient."""
    return outputs


def _tap_forward(outputs: jax.Array, inputs: jax.Array, probe: Any) -> tuple[jax.Array, jax.Array]:
    return outputs, inputs


def _tap_backward(inputs: jax.Array, output_gradient: jax.Array) -> tuple[jax.Array, None, Any]:
    return output_gradient, None, (inputs, output_gradient)


_tap.defvjp(_tap_forward, _tap_backward)
