"""What one device computes from its part of a microbatch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.models import taps
from trainer.models.network import Rows, Weights
from trainer.privacy.clipping import Clip, Clipped, Gradients, clip_and_sum
from trainer.privacy.ghost import Ghost

RowLoss = Callable[[Weights, Rows], jax.Array]


class Tally(NamedTuple):
    """Sums over units, without noise: for the private log, and for the count that adaptive clipping noises."""

    units: Any
    tokens: Any
    loss: Any
    norm: Any
    clipped: Any
    non_finite: Any


def clip_units(
    loss: RowLoss, weights: Weights, rows: Rows, clip: Clip, ghosts: Mapping[str, tuple[taps.Use, ...]]
) -> tuple[jax.Array, Clipped]:
    """The units' losses and their clipped sum, from one backward pass. `rows` is [units, pieces, length].

    The gradients of the matrices in `ghosts` are kept as factors, which only rows of one piece allow.
    """
    _, pieces, length = rows.tokens.shape
    assert pieces == 1 or not ghosts
    probes = {name: taps.probes_for(uses, weights[name], length) for name, uses in ghosts.items()}

    def tapped_loss(variables: Weights, row: Rows) -> jax.Array:
        return loss(variables | {name: taps.Tapped(weights[name], variables[name]) for name in ghosts}, row)

    of_each_unit = jax.vmap(jax.value_and_grad(tapped_loss), in_axes=(None, 0))
    losses_U, gradients_U = _over_pieces(lambda piece: of_each_unit(weights | probes, piece), rows)
    gradients_U |= {name: Ghost(taps.factors_from(gradients_U[name])) for name in ghosts}
    return losses_U, clip_and_sum(gradients_U, jax.tree.map(jnp.shape, weights), clip)


def private_sum(
    loss: RowLoss, weights: Weights, rows: Rows, clip: Clip, ghosts: Mapping[str, tuple[taps.Use, ...]]
) -> tuple[Gradients, Tally]:
    losses_U, (total, norms_U) = clip_units(loss, weights, rows, clip, ghosts)
    real_U = _real(rows)
    counted_U = real_U & jnp.isfinite(norms_U)
    return total, Tally(
        units=jnp.sum(counted_U),
        tokens=_tokens(rows),
        loss=jnp.sum(losses_U, where=counted_U),
        norm=jnp.sum(norms_U, where=counted_U),
        clipped=jnp.sum(counted_U & (norms_U > clip.norm)),
        non_finite=jnp.sum(real_U & ~counted_U),
    )


def plain_sum(loss: RowLoss, weights: Weights, rows: Rows) -> tuple[Gradients, Tally]:
    """The sum of the units' gradients, without privacy."""

    def summed_loss(weights: Weights, piece: Rows) -> jax.Array:
        return jnp.sum(jax.vmap(loss, in_axes=(None, 0))(weights, piece))

    value, total = _over_pieces(lambda piece: jax.value_and_grad(summed_loss)(weights, piece), rows)
    counts = jnp.sum(_real(rows)), _tokens(rows)
    return total, Tally(*counts, loss=value, norm=0, clipped=0, non_finite=0)


def _tokens(rows: Rows) -> jax.Array:
    """Those that are only given count too. Padding stands at position 0, with no weight and no successor."""
    later = rows.positions > 0
    return jnp.sum(later | jnp.roll(later, -1, axis=-1) | (rows.weights > 0))


def _real(rows: Rows) -> jax.Array:
    return jnp.any(rows.weights > 0, axis=(1, 2))


def _over_pieces(compute: Callable[[Rows], Any], rows: Rows) -> Any:
    """Adds up `compute` over the pieces that hold any token."""

    def of_piece(piece: Any) -> Any:
        return compute(jax.tree.map(lambda array: array[:, piece], rows))

    if rows.tokens.shape[1] == 1:
        return of_piece(0)
    filled = jnp.sum(jnp.any(rows.weights > 0, axis=(0, 2)))
    zero = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), jax.eval_shape(of_piece, 0))
    return jax.lax.fori_loop(0, filled, lambda piece, so_far: jax.tree.map(jnp.add, so_far, of_piece(piece)), zero)
