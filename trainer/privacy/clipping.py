"""Normalised clipping: a unit's gradient g enters the sum as g / max(‖g‖, C), where C is the clip norm.

Guarantee: no unit moves the sum by more than 1 in Euclidean norm, whatever its data. The norm covers all the
trainable parameters, and is taken in float32 from the very tensors that are summed. A unit whose gradient has any
part that is not finite contributes zero.

In the names of arrays, U is the axis of the units, and K that of the blocks which are clipped apart.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.privacy import ghost
from trainer.privacy.ghost import Ghost

Gradients = dict[str, jax.Array]

# A ghost's squared norm is a difference of larger terms. Below this share of them it is mostly rounding error, so
# it is raised to this share.
_MIN_TRUSTED_SHARE = 2.0**-12
# Above that, this share of them is added, for what rounding may still have taken away.
_ROUNDING_SHARE = 2.0**-19


class ClippedSum(NamedTuple):
    """The sum of the clipped gradients, and each unit's norm before clipping."""

    total: Gradients
    # The largest norm among a unit's blocks, or NaN if any is not finite.
    norms_U: jax.Array


class ClipRule(NamedTuple):
    """How to clip: the whole gradient as one block, or `per_layer`, with a block for each module.

    Each of K blocks is scaled to a norm of at most 1 / √K, so that together they have at most 1.
    """

    norm: float | jax.Array
    per_layer: bool = False

    def block_of(self, name: str) -> str:
        """Returns the name of the block that a parameter is clipped with."""
        return name.rpartition(".")[0] if self.per_layer else ""


def clip_and_sum(
    gradients_U: Mapping[str, jax.Array | Ghost], shapes: Mapping[str, tuple[int, ...]], clip: ClipRule
) -> ClippedSum:
    """Clips each unit's gradient and adds them up. The units lie along the first axis of every gradient."""
    # The barrier stops the compiler from computing the norm and the sum from differently rounded copies.
    gradients_U = jax.lax.optimization_barrier(gradients_U)
    blocks = collections.defaultdict(list)
    for name, gradient in gradients_U.items():
        blocks[clip.block_of(name)].append(gradient)
    block_norms = {block: _block_norms(members) for block, members in blocks.items()}
    norms_KxU = jnp.stack(list(block_norms.values()))
    finite_U = jnp.isfinite(norms_KxU).all(axis=0)

    def clipped_total(name: str, gradient: jax.Array | Ghost) -> jax.Array:
        scales_U = len(blocks) ** -0.5 / jnp.maximum(block_norms[clip.block_of(name)], clip.norm)
        if isinstance(gradient, Ghost):
            return ghost.weighted_sum(gradient, shapes[name], scales_U, finite_U)
        per_unit = (slice(None), *[None] * (gradient.ndim - 1))
        # A non-finite unit is replaced by zero. Multiplying it by zero would leave NaN.
        return jnp.sum(jnp.where(finite_U[per_unit], gradient * scales_U[per_unit], 0), axis=0)

    totals = {name: clipped_total(name, gradient) for name, gradient in gradients_U.items()}
    return ClippedSum(totals, jnp.where(finite_U, norms_KxU.max(axis=0), jnp.nan))


def _block_norms(gradients_U: Sequence[jax.Array | Ghost]) -> jax.Array:
    """Returns each unit's norm over the parameters of one block, raised by what a ghost's rounding may hide."""
    squares, uncancelled_squares = zip(*map(_squared_norms, gradients_U), strict=True)
    squares_U, uncancelled_U = sum(squares), sum(uncancelled_squares)
    safe_squares_U = jnp.maximum(squares_U + _ROUNDING_SHARE * uncancelled_U, _MIN_TRUSTED_SHARE * uncancelled_U)
    # The root comes last because the compiler never repeats one. It would repeat anything cheaper, and so the whole
    # sum, for every parameter that it scales, which takes minutes to compile with hundreds of them.
    return jnp.sqrt(jnp.where(jnp.isfinite(squares_U + uncancelled_U), safe_squares_U, jnp.nan))


def _squared_norms(gradient: jax.Array | Ghost) -> tuple[jax.Array, jax.Array]:
    """Returns each unit's squared norm, and the size of the terms that cancel in it. Only a ghost has such terms."""
    if isinstance(gradient, Ghost):
        return ghost.squared_norms(gradient)
    # One axis is summed at a time, since one long float32 sum would lose its small terms.
    squares = jnp.square(gradient.astype(jnp.float32))
    while squares.ndim > 1:
        squares = jnp.sum(squares, axis=-1)
    return squares, jnp.zeros_like(squares)
