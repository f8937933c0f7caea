"""The output layer and its cross-entropy, in bounded memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from trainer.models import taps
from trainer.models.layers import in_blocks


def output_loss(table: Any, x_SxD: jax.Array, targets_S: jax.Array, weights_S: jax.Array, chunks: int) -> jax.Array:
    """The weighted sum of a row's cross-entropies. Only one chunk's logits exist at a time.

    A tapped table is never chunked: its factor is as large as the logits, and is kept anyway.
    """
    if chunks == 1 or isinstance(table, taps.Tapped):
        return _loss(table, x_SxD, targets_S, weights_S)
    size = math.ceil(len(x_SxD) / chunks)
    return _chunked(table, *(in_blocks(array, size) for array in (x_SxD, targets_S, weights_S)))


def _loss(table: Any, x_SxD: jax.Array, targets_S: jax.Array, weights_S: jax.Array) -> jax.Array:
    return jnp.sum(weights_S * cross_entropy(taps.apply("score", table, x_SxD).astype(jnp.float32), targets_S))


@jax.custom_vjp
def cross_entropy(logits_SxV: jax.Array, targets_S: jax.Array) -> jax.Array:
    """Its own backward pass goes over the logits once, where autodiff would go three times."""
    return _cross_entropy_forward(logits_SxV, targets_S)[0]


def _cross_entropy_forward(logits_SxV: jax.Array, targets_S: jax.Array) -> tuple[jax.Array, Any]:
    normaliser_S = jax.nn.logsumexp(logits_SxV, axis=-1)
    target_S = jnp.take_along_axis(logits_SxV, targets_S[:, None], axis=-1)[:, 0]
    return normaliser_S - target_S, (logits_SxV, targets_S, normaliser_S)


def _cross_entropy_backward(kept: Any, scale_S: jax.Array) -> tuple[jax.Array, None]:
    logits_SxV, targets_S, normaliser_S = kept
    wanted_SxV = jnp.arange(logits_SxV.shape[-1]) == targets_S[:, None]
    return (jnp.exp(logits_SxV - normaliser_S[:, None]) - wanted_SxV) * scale_S[:, None], None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


@jax.custom_vjp
def _chunked(table: jax.Array, x: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """Takes each chunk's gradients on the way forward, so that no logit is kept or computed twice."""
    return _chunked_forward(table, x, targets, weights)[0]


def _chunked_forward(table: jax.Array, *chunks: jax.Array) -> tuple[jax.Array, Any]:
    def add_chunk(by_table: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        loss, (more, by_x) = jax.value_and_grad(_loss, argnums=(0, 1))(table, *chunk)
        return by_table + more, (loss, by_x)

    # The compiler drops the table's gradient when the table is frozen.
    by_table, (losses, by_x) = jax.lax.scan(add_chunk, jnp.zeros(table.shape, jnp.float32), chunks)
    return jnp.sum(losses), (by_table.astype(table.dtype), by_x)


def _chunked_backward(gradients: Any, scale: jax.Array) -> tuple[Any, ...]:
    return *(gradient * scale.astype(gradient.dtype) for gradient in gradients), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)
