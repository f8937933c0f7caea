"""Who may look at whom: within packed examples for training, and at a cache for generation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.layers import Attend, in_blocks

Cache = list[tuple[jax.Array, jax.Array]]


def visible_in_row(positions_S: jax.Array, causal: bool) -> jax.Array:
    visible_SxS = _visible_so_far(positions_S)
    return visible_SxS if causal else visible_SxS | visible_SxS.T


def _visible_so_far(positions: jax.Array, earlier: int = 0) -> jax.Array:
    """For each token, which of the same tokens and some `earlier` ones are in its example, and not after it."""
    length = positions.shape[-1]
    back = jnp.arange(length)[:, None] - jnp.arange(-earlier, length)[None, :]
    return (back >= 0) & (back <= positions[..., None])


def within_examples(positions_S: jax.Array, longest: int | None = None, causal: bool = True) -> Attend:
    """Attention in a row of examples, none above `longest`. Each starts where its position is 0."""
    if causal and longest and positions_S.size > 2.5 * longest:
        return _banded(positions_S, longest)
    visible_SxS = visible_in_row(positions_S, causal)

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible_SxS[None])

    return attend


def _banded(positions_S: jax.Array, size: int) -> Attend:
    """Cuts the row into blocks that see only themselves and the block before, so the cost is linear in its length."""

    blocks = functools.partial(in_blocks, size=size)

    def with_previous(array: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.roll(blocks(array), 1, axis=0), blocks(array)], axis=1)

    visible = _visible_so_far(blocks(positions_S), earlier=size)[:, None]

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        mixed = jax.nn.dot_product_attention(blocks(queries), with_previous(keys), with_previous(values), mask=visible)
        return mixed.reshape(-1, *queries.shape[1:])[: len(queries)]

    return attend


def over_cache(cache: Cache, start: jax.Array, visible_SxC: jax.Array) -> Attend:
    """Stores keys and values in `cache` from the slot `start` on, and attends to the visible slots. It may be empty."""

    def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        if layer == len(cache):
            empty = jnp.zeros((visible_SxC.shape[1], *keys.shape[1:]), keys.dtype)
            cache.append((empty, empty))
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        cache[layer] = store(cache[layer][0], keys), store(cache[layer][1], values)
        return jax.nn.dot_product_attention(queries, *cache[layer], mask=visible_SxC[None])

    return attend


def with_rotary_positions(attend: Attend, positions_S: jax.Array, frequencies: np.ndarray) -> Attend:
    """Turns queries and keys by their positions (Su et al. 2021). A head's two halves are the two coordinates."""
    angles = positions_S[:, None, None] * frequencies.astype(np.float32)
    cosines, sines = jnp.cos(angles), jnp.sin(angles)

    def turned(heads: jax.Array) -> jax.Array:
        x, y = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate([x * cosines - y * sines, y * cosines + x * sines], axis=-1).astype(heads.dtype)

    return lambda layer, queries, keys, values: attend(layer, turned(queries), turned(keys), values)
