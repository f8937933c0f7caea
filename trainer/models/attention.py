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


def within_examples(
    positions_S: jax.Array, longest: int | None = None, causal: bool = True, most_examples: int | None = None
) -> Attend:
    """Attention in a row of examples, none above `longest`. Each starts where its position is 0.

    Of three layouts, it takes the one with the fewest scores.
    """
    length = positions_S.size
    if causal and longest:
        banded = 2.5 * longest * length  # Two blocks for each token, and their copies.
        if most_examples and most_examples * longest**2 < min(length**2, banded):
            return _in_slots(positions_S, most_examples, longest)
        if banded < length**2:
            return _banded(positions_S, longest)
    visible_SxS = visible_in_row(positions_S, causal)
    return lambda _, queries, keys, values: _mixed(queries, keys, values, visible_SxS)


def _mixed(queries: jax.Array, keys: jax.Array, values: jax.Array, visible_SxC: jax.Array) -> jax.Array:
    """jax.nn.dot_product_attention, with the heads first, which takes a fifth less time on a CPU."""
    _, heads, width = queries.shape
    keys, values = (jnp.repeat(shared, heads // keys.shape[1], axis=1).swapaxes(0, 1) for shared in (keys, values))
    scaled = (queries * width**-0.5).swapaxes(0, 1)
    scores_HxSxC = jnp.matmul(scaled, keys.swapaxes(1, 2), preferred_element_type=jnp.float32)
    shares_HxSxC = jax.nn.softmax(jnp.where(visible_SxC, scores_HxSxC, -jnp.inf))
    return (shares_HxSxC.astype(values.dtype) @ values).swapaxes(0, 1)


def _in_slots(positions_S: jax.Array, slots: int, size: int) -> Attend:
    """Gives each example a slot. What follows it there comes later, and so is not seen. Padding reads the last slot."""
    starts_G = jnp.flatnonzero(positions_S == 0, size=slots)
    places_GxL = jnp.minimum(starts_G[:, None] + jnp.arange(size), positions_S.size - 1)
    slots_S = jnp.minimum(jnp.cumsum(positions_S == 0) - 1, slots - 1)
    in_each_slot = jax.vmap(functools.partial(_mixed, visible_SxC=jnp.tri(size, dtype=bool)))

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        mixed = in_each_slot(queries[places_GxL], keys[places_GxL], values[places_GxL])
        return mixed[slots_S, positions_S]

    return attend


def _banded(positions_S: jax.Array, size: int) -> Attend:
    """Cuts the row into blocks that see only themselves and the block before, so the cost is linear in its length."""

    blocks = functools.partial(in_blocks, size=size)

    def with_previous(array: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.roll(blocks(array), 1, axis=0), blocks(array)], axis=1)

    visible = _visible_so_far(blocks(positions_S), earlier=size)

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        mixed = jax.vmap(_mixed)(blocks(queries), with_previous(keys), with_previous(values), visible)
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
