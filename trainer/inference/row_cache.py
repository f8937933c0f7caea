"""A cache of attention's keys and values in which each row holds one text, and is at its own place in it.

A token's slot in its row is its position. A token sees only the slots up to its own, so a new text overwrites an old
one as it goes, and nothing is ever cleared or moved.

Shapes in names: B rows, C slots, H heads of keys and values, Q query heads that share one of those, W a head's width,
G segments of one pass through the model, L tokens of a segment, S = G × L tokens of a pass.
"""

import jax
import jax.numpy as jnp

from trainer.inference.layered import LayerCache


def attend_over_rows(
    cache: LayerCache,
    layout: tuple[jax.Array, jax.Array | None],
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    window: int | None = None,
    context: int = 0,
) -> tuple[jax.Array, LayerCache]:
    """Attends in a pass that is made of segments, each of which has consecutive tokens of one row.

    `cache` has one layer's keys and values, each [B, H, C, W], and `layout` has each token's slot and each segment's
    row. It writes all the keys and values before it reads any, so several segments may belong to one row. A token whose
    slot is past the end is padding, and is not cached. Each segment reads the first `context` slots of its row. If the
    rows are None there is one segment for each row, which reads its slots with no copy.
    """
    slots_GxL, rows_G = layout
    segments, length = slots_GxL.shape
    rows_Gx1 = (jnp.arange(segments) if rows_G is None else rows_G)[:, None]

    def write(cached_BxHxCxW: jax.Array, new_SxHxW: jax.Array) -> jax.Array:
        # With an index for the head too, what is written is contiguous. Otherwise XLA transposes the whole cache.
        heads_H = jnp.arange(new_SxHxW.shape[1])
        new_GxLxHxW = new_SxHxW.reshape(segments, length, *new_SxHxW.shape[1:]).astype(cached_BxHxCxW.dtype)
        return cached_BxHxCxW.at[rows_Gx1[..., None], heads_H, slots_GxL[..., None]].set(new_GxLxHxW, mode="drop")

    def read(cached_BxHxCxW: jax.Array) -> jax.Array:
        return cached_BxHxCxW if rows_G is None else cached_BxHxCxW[rows_G, :, :context]

    cache = write(cache[0], keys), write(cache[1], values)
    keys_GxHxCxW, values_GxHxCxW = map(read, cache)
    _, heads, slots, head_width = keys_GxHxCxW.shape

    # Padding looks from the last slot, so that it always sees something.
    distances_GxLxC = jnp.minimum(slots_GxL, slots - 1)[..., None] - jnp.arange(slots)
    visible_GxLxC = (distances_GxLxC >= 0) & (distances_GxLxC < (window or slots))
    queries_GxLxHxQxW = (queries * head_width**-0.5).reshape(segments, length, heads, -1, head_width)
    scores_GxHxLxQxC = jnp.einsum(
        "glhqw,ghcw->ghlqc", queries_GxLxHxQxW, keys_GxHxCxW, preferred_element_type=jnp.float32
    )
    shares_GxHxLxQxC = jax.nn.softmax(jnp.where(visible_GxLxC[:, None, :, None], scores_GxHxLxQxC, -jnp.inf))
    mixed_GxLxHxQxW = jnp.einsum("ghlqc,ghcw->glhqw", shares_GxHxLxQxC.astype(values.dtype), values_GxHxCxW)
    return mixed_GxLxHxQxW.reshape(queries.shape), cache
