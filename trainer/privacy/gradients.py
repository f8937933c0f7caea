"""Takes each unit's gradient in one device's part of a microbatch, and adds them up once they are clipped.

A unit's gradient depends on that unit alone: the loss is taken one row at a time, under `jax.vmap`. In the names
of arrays, U is the axis of the units.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.models import taps
from trainer.models.network import Rows, Weights
from trainer.privacy.clipping import ClippedSum, ClipRule, Gradients, clip_and_sum
from trainer.privacy.ghost import Ghost

# (trainable weights, one piece of one row) -> its loss.
RowLoss = Callable[[Weights, Rows], jax.Array]
# The matrices whose gradients are kept as factors (see `ghost`), each with the ways in which the model uses it.
GhostMatrices = Mapping[str, tuple[taps.MatrixUse, ...]]


class StepStatistics(NamedTuple):
    """Sums over a step's units. They have no noise, and so are as sensitive as the data.

    They go to the private log. Only adaptive clipping lets them affect training, through a count that it noises.
    """

    units: Any  # those with a finite gradient, which alone count in `loss`, `norm` and `clipped`
    tokens: Any
    loss: Any
    norm: Any
    clipped: Any
    non_finite: Any


def clip_units(
    loss: RowLoss, weights: Weights, rows: Rows, clip: ClipRule, ghosts: GhostMatrices
) -> tuple[jax.Array, ClippedSum]:
    """Returns each unit's loss, and the sum of their clipped gradients, from one backward pass.

    `rows` is [units, pieces, length]. Only rows of one piece allow `ghosts`.
    """
    _, pieces, length = rows.tokens.shape
    assert pieces == 1 or not ghosts
    # A ghost matrix is differentiated through its probes, which gives the factors of its gradient.
    probes = {name: taps.probes_for(uses, weights[name], length) for name, uses in ghosts.items()}

    def tapped_loss(variables: Weights, row: Rows) -> jax.Array:
        tapped = {name: taps.Tapped(weights[name], variables[name]) for name in ghosts}
        return loss(variables | tapped, row)

    per_unit = jax.vmap(jax.value_and_grad(tapped_loss), in_axes=(None, 0))
    losses_U, gradients_U = sum_over_pieces(lambda piece: per_unit(weights | probes, piece), rows)
    gradients_U |= {name: Ghost(taps.factors_from(gradients_U[name])) for name in ghosts}
    return losses_U, clip_and_sum(gradients_U, jax.tree.map(jnp.shape, weights), clip)


def sum_clipped_gradients(
    loss: RowLoss, weights: Weights, rows: Rows, clip: ClipRule, ghosts: GhostMatrices
) -> tuple[Gradients, StepStatistics]:
    """Returns the sum of the units' clipped gradients, and the statistics of those units."""
    losses_U, (total, norms_U) = clip_units(loss, weights, rows, clip, ghosts)
    real_U = is_real_unit(rows)
    finite_U = real_U & jnp.isfinite(norms_U)
    return total, StepStatistics(
        units=jnp.sum(finite_U),
        tokens=count_tokens(rows),
        loss=jnp.sum(losses_U, where=finite_U),
        norm=jnp.sum(norms_U, where=finite_U),
        clipped=jnp.sum(finite_U & (norms_U > clip.norm)),
        non_finite=jnp.sum(real_U & ~finite_U),
    )


def count_tokens(rows: Rows) -> jax.Array:
    """Counts the real tokens in the rows, prompt tokens included."""
    # Padding stands at position 0, as an example's first token does. But it has no successor and no loss.
    continues_example = rows.positions > 0
    has_successor = jnp.roll(continues_example, -1, axis=-1)
    return jnp.sum(continues_example | has_successor | (rows.loss_weights > 0))


def is_real_unit(rows: Rows) -> jax.Array:
    """Returns, for each row, whether it holds a unit rather than only padding."""
    return jnp.any(rows.loss_weights > 0, axis=(1, 2))


def sum_over_pieces(compute: Callable[[Rows], Any], rows: Rows) -> Any:
    """Adds up `compute` over the pieces of the rows, and skips the last ones if they are all padding."""

    def compute_piece(piece: Any) -> Any:
        return compute(jax.tree.map(lambda array: array[:, piece], rows))

    def add_piece(piece: Any, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, compute_piece(piece))

    if rows.tokens.shape[1] == 1:
        return compute_piece(0)
    filled_pieces = jnp.sum(jnp.any(rows.loss_weights > 0, axis=(0, 2)))
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), jax.eval_shape(compute_piece, 0))
    return jax.lax.fori_loop(0, filled_pieces, add_piece, zeros)
