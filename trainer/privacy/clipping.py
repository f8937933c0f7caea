"""Normalised clipping, g / max(‖g‖, C): no unit moves the sum by more than 1."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.privacy import ghost
from trainer.privacy.ghost import Ghost

Gradients = dict[str, jax.Array]

# A ghost norm is a difference of larger terms. Below this share of them it is mostly rounding, so it is not trusted.
_LEAST_TRUSTED_SHARE = 2.0**-12
# Above it, this much is added for what rounding may still have taken.
_ROUNDING_SHARE = 2.0**-19


class Clipped(NamedTuple):
    total: Gradients
    # The largest of a unit's blocks' norms.
    norms_U: jax.Array


class Clip(NamedTuple):
    """The gradient is one block, or `per_layer` one for each module. Each of K blocks is clipped to 1 / √K."""

    norm: float | jax.Array
    per_layer: bool = False

    def block_of(self, name: str) -> str:
        return name.rpartition(".")[0] if self.per_layer else ""


def clip_and_sum(
    gradients_U: Mapping[str, jax.Array | Ghost], shapes: Mapping[str, tuple[int, ...]], clip: Clip
) -> Clipped:
    """Takes one gradient per unit, along the first axis. One with any non-finite part contributes zero."""
    # The barrier stops the compiler from computing the norm and the sum from differently rounded copies.
    gradients_U = jax.lax.optimization_barrier(gradients_U)
    blocks = collections.defaultdict(list)
    for name, gradient in gradients_U.items():
        blocks[clip.block_of(name)].append(gradient)
    norms = {block: _norms(members) for block, members in blocks.items()}
    norms_KxU = jnp.stack(list(norms.values()))
    finite_U = jnp.isfinite(norms_KxU).all(axis=0)

    def total(name: str, gradient: jax.Array | Ghost) -> jax.Array:
        scales_U = len(blocks) ** -0.5 / jnp.maximum(norms[clip.block_of(name)], clip.norm)
        if isinstance(gradient, Ghost):
            return ghost.weighted_sum(gradient, shapes[name], scales_U, finite_U)
        spread = (slice(None), *[None] * (gradient.ndim - 1))
        # Selected, not multiplied: 0 × NaN is NaN.
        return jnp.sum(jnp.where(finite_U[spread], gradient * scales_U[spread], 0), axis=0)

    totals = {name: total(name, gradient) for name, gradient in gradients_U.items()}
    return Clipped(totals, jnp.where(finite_U, norms_KxU.max(axis=0), jnp.nan))


def _norms(gradients_U: Sequence[jax.Array | Ghost]) -> jax.Array:
    squares_U, uncancelled_U = (sum(column) for column in zip(*map(_squared_norms, gradients_U), strict=True))
    norms_U = jnp.sqrt(jnp.maximum(squares_U + _ROUNDING_SHARE * uncancelled_U, _LEAST_TRUSTED_SHARE * uncancelled_U))
    return jnp.where(jnp.isfinite(squares_U + uncancelled_U), norms_U, jnp.nan)


def _squared_norms(gradient: jax.Array | Ghost) -> tuple[jax.Array, jax.Array]:
    if isinstance(gradient, Ghost):
        return ghost.squared_norms(gradient)
    # An axis at a time: one long float32 sum would lose its small terms.
    squares = jnp.square(gradient.astype(jnp.float32))
    while squares.ndim > 1:
        squares = jnp.sum(squares, axis=-1)
    return squares, jnp.zeros_like(squares)
