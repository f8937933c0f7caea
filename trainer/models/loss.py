"""The output layer and its cross-entropy, in bounded memory. In the names of arrays, N is a row's chunks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.models import taps
from trainer.models.layers import split_into_chunks


def capped_logits(matrix: Any, x_SxD: jax.Array, cap: float | None) -> jax.Array:
    """Returns the output layer's logits in float32. With a `cap`, a tanh keeps them within that distance of zero."""
    logits_SxV = taps.apply("score", matrix, x_SxD).astype(jnp.float32)
    return logits_SxV if cap is None else cap * jnp.tanh(logits_SxV / cap)


class Chunking(NamedTuple):
    """How a row's logits are computed. The choice changes time and memory, and the result only by rounding."""

    # Only one of this many chunks of the row has its logits in memory at a time.
    chunks: int = 1
    # Gather the tokens that are in the loss into the first chunks, and skip the chunks that then have none.
    skip_prompts: bool = False


def output_loss(
    matrix: Any,
    x_SxD: jax.Array,
    targets_S: jax.Array,
    loss_weights_S: jax.Array,
    chunking: Chunking,
    cap: float | None,
) -> jax.Array:
    """Returns the weighted sum of a row's cross-entropies.

    A tapped `matrix` is never chunked: one factor of its gradient is as large as all the logits, and is kept anyway.
    """
    if chunking.skip_prompts:
        # A few prompt tokens still fill the last chunk. Zeroing them keeps a NaN from depending on the chunk size.
        x_SxD = jnp.where(loss_weights_S[:, None] > 0, x_SxD, 0)
    if chunking.chunks == 1 or isinstance(matrix, taps.Tapped):
        return _unchunked_loss(matrix, x_SxD, targets_S, loss_weights_S, cap)
    arrays = [x_SxD, targets_S, loss_weights_S]
    if chunking.skip_prompts:
        in_loss_first_S = jnp.argsort(loss_weights_S == 0, stable=True)
        arrays = [array[in_loss_first_S] for array in arrays]
    chunk_size = math.ceil(len(x_SxD) / chunking.chunks)
    return _chunked_loss(cap, chunking.skip_prompts, matrix, *(split_into_chunks(one, chunk_size) for one in arrays))


def _unchunked_loss(
    matrix: Any, x_SxD: jax.Array, targets_S: jax.Array, loss_weights_S: jax.Array, cap: float | None
) -> jax.Array:
    return jnp.sum(loss_weights_S * cross_entropy(capped_logits(matrix, x_SxD, cap), targets_S))


@jax.custom_vjp
def cross_entropy(logits_SxV: jax.Array, targets_S: jax.Array) -> jax.Array:
    """Returns each token's cross-entropy, in nats.

    Its custom backward pass goes over the logits once, where automatic differentiation would go three times.
    """
    losses_S, _ = _cross_entropy_forward(logits_SxV, targets_S)
    return losses_S


def _cross_entropy_forward(logits_SxV: jax.Array, targets_S: jax.Array) -> tuple[jax.Array, Any]:
    normaliser_S = jax.nn.logsumexp(logits_SxV, axis=-1)
    target_logits_S = jnp.take_along_axis(logits_SxV, targets_S[:, None], axis=-1)[:, 0]
    return normaliser_S - target_logits_S, (logits_SxV, targets_S, normaliser_S)


def _cross_entropy_backward(saved: Any, output_gradient_S: jax.Array) -> tuple[jax.Array, None]:
    logits_SxV, targets_S, normaliser_S = saved
    is_target_SxV = jnp.arange(logits_SxV.shape[-1]) == targets_S[:, None]
    probabilities_SxV = jnp.exp(logits_SxV - normaliser_S[:, None])
    return (probabilities_SxV - is_target_SxV) * output_gradient_S[:, None], None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked_loss(cap: float | None, skip_prompts: bool, matrix: jax.Array, *chunked_arrays: jax.Array) -> jax.Array:
    """Sums the chunks' losses. It takes their gradients in the forward pass, so no logit is kept or computed twice.

    With `skip_prompts`, the chunks that have a token in the loss must come first, and the others are skipped.
    """
    loss, _ = _chunked_loss_forward(cap, skip_prompts, matrix, *chunked_arrays)
    return loss


def _chunked_loss_forward(
    cap: float | None, skip_prompts: bool, matrix: jax.Array, *chunked_arrays: jax.Array
) -> tuple[jax.Array, Any]:
    x_NxSxD, targets_NxS, loss_weights_NxS = chunked_arrays
    loss_and_gradients = jax.value_and_grad(functools.partial(_unchunked_loss, cap=cap), argnums=(0, 1))

    def add_chunk(number: jax.Array, totals: Any) -> Any:
        total_loss, total_matrix_gradient, x_gradient_NxSxD = totals
        chunk = x_NxSxD[number], targets_NxS[number], loss_weights_NxS[number]
        loss, (matrix_gradient, x_gradient_SxD) = loss_and_gradients(matrix, *chunk)
        x_gradient_NxSxD = x_gradient_NxSxD.at[number].set(x_gradient_SxD)
        return total_loss + loss, total_matrix_gradient + matrix_gradient, x_gradient_NxSxD

    chunks = jnp.sum(jnp.any(loss_weights_NxS > 0, axis=1)) if skip_prompts else len(x_NxSxD)
    # When the matrix is frozen, nothing reads its gradient and the compiler drops that work.
    zeros = jnp.zeros(()), jnp.zeros(matrix.shape, jnp.float32), jnp.zeros_like(x_NxSxD)
    loss, matrix_gradient, x_gradient_NxSxD = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return loss, (matrix_gradient.astype(matrix.dtype), x_gradient_NxSxD)


def _chunked_loss_backward(
    cap: float | None, skip_prompts: bool, saved_gradients: Any, output_gradient: jax.Array
) -> tuple[Any, ...]:
    matrix_gradient, x_gradient = (gradient * output_gradient.astype(gradient.dtype) for gradient in saved_gradients)
    return matrix_gradient, x_gradient, None, None


_chunked_loss.defvjp(_chunked_loss_forward, _chunked_loss_backward)
