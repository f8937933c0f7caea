"""Builds the `Attend` functions, which decide what each token may see: its own example, or a cache when generating.

A row packs several examples end to end, and each starts where the position is 0. In the names of arrays, C is the
context (the keys that the queries are scored against), H the heads, E a row's examples and L an example's tokens.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.layers import Attend, split_into_chunks

# For each layer, the keys and the values of the tokens so far, each [C, heads, head width].
Cache = list[tuple[jax.Array, jax.Array]]

# In a shorter row, attention takes too little time to repay compiling it twice.
_MIN_LENGTH_TO_HALVE = 128


def within_examples(
    positions_S: jax.Array, longest: int | None = None, causal: bool = True, most_examples: int | None = None
) -> Attend:
    """Returns attention in which a token sees only its own example, and if `causal` nothing after itself.

    Scoring every pair of tokens in the row always works. Two cheaper ways to the same result apply if no example has
    more than `longest` tokens, and one of them needs a limit on the row's examples too. The cheapest one is taken.
    """
    length = positions_S.size
    if causal and longest:
        whole_row_cost = length**2
        banded_cost = 2.5 * longest * length  # Each token scores two chunks, and copying the chunks costs some more.
        if most_examples and most_examples * longest**2 < min(whole_row_cost, banded_cost):
            return in_slots(positions_S, most_examples, longest, _attend_causally_in_each)
        if banded_cost < whole_row_cost:
            return _attend_in_band(positions_S, longest)
    if causal:
        return functools.partial(_causal_attention, visible_SxS=visible_in_row(positions_S, causal))
    return functools.partial(_masked_attention, visible_SxC=visible_in_row(positions_S, causal))


def visible_in_row(positions_S: jax.Array, causal: bool) -> jax.Array:
    """Returns the [S, S] mask of the tokens that each token may see: those of its example, up to itself if `causal`."""
    visible_SxS = _causal_mask(positions_S)
    return visible_SxS if causal else visible_SxS | visible_SxS.T


def _causal_mask(positions: jax.Array, earlier_keys: int = 0) -> jax.Array:
    """Returns, for each token, which keys are in its example and not after it.

    The keys are those of the same tokens, preceded by `earlier_keys` more.
    """
    length = positions.shape[-1]
    distance_back = jnp.arange(length)[:, None] - jnp.arange(-earlier_keys, length)[None, :]
    return (distance_back >= 0) & (distance_back <= positions[..., None])


def within_window(visible_SxC: jax.Array, window: int | None) -> jax.Array:
    """Returns the mask without the keys that are `window` or more tokens away. The last S keys are the queries' own."""
    length, context = visible_SxC.shape
    if window is None or window >= context:
        return visible_SxC
    distances_SxC = jnp.arange(length)[:, None] - jnp.arange(length - context, length)[None, :]
    return visible_SxC & (jnp.abs(distances_SxC) < window)


def _masked_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible_SxC: jax.Array, window: int | None = None
) -> jax.Array:
    """Computes `jax.nn.dot_product_attention`, in a form that takes a CPU less time and memory.

    The heads are the first axis, the queries that share a key are rows of one product, and the softmax's division
    comes after the values are mixed, where the array is smaller.
    """
    length, heads, head_width = queries.shape
    context, key_heads, _ = keys.shape
    queries = (queries * head_width**-0.5).swapaxes(0, 1).reshape(key_heads, -1, head_width)
    scores = jnp.matmul(queries, keys.transpose(1, 2, 0), preferred_element_type=jnp.float32)
    scores_HxSxC = jnp.where(within_window(visible_SxC, window), scores.reshape(heads, length, context), -jnp.inf)
    weights_HxSxC = jnp.exp(scores_HxSxC - jax.lax.stop_gradient(scores_HxSxC.max(axis=-1, keepdims=True)))
    weights = weights_HxSxC.reshape(key_heads, -1, context).astype(values.dtype)
    mixed = jnp.matmul(weights, values.swapaxes(0, 1), preferred_element_type=jnp.float32).reshape(heads, length, -1)
    return (mixed / weights_HxSxC.sum(axis=-1, keepdims=True)).astype(values.dtype).swapaxes(0, 1)


def _causal_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible_SxS: jax.Array, window: int | None = None
) -> jax.Array:
    """Computes `_masked_attention` for a causal mask. In a long row, the first half skips the second half's keys."""
    if len(queries) < _MIN_LENGTH_TO_HALVE:
        return _masked_attention(queries, keys, values, visible_SxS, window)
    half = len(queries) // 2
    first = _masked_attention(queries[:half], keys[:half], values[:half], visible_SxS[:half, :half], window)
    return jnp.concatenate([first, _masked_attention(queries[half:], keys, values, visible_SxS[half:], window)])


def _attend_causally_in_each(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None) -> jax.Array:
    causal_LxL = jnp.tri(queries.shape[1], dtype=bool)
    return jax.vmap(functools.partial(_causal_attention, visible_SxS=causal_LxL, window=window))(queries, keys, values)


def in_slots(
    positions_S: jax.Array, max_examples: int, longest: int, attend_in_each: Callable[..., jax.Array]
) -> Attend:
    """Copies out the `longest` tokens from each example's start, and gives the copies to a causal `attend_in_each`.

    A short example's copy ends in tokens of other examples, which the causal mask hides. Each padding token looks
    like the start of one more example, so those beyond `max_examples` read their output from the last copy.
    """
    starts_E = jnp.flatnonzero(positions_S == 0, size=max_examples)
    indices_ExL = jnp.minimum(starts_E[:, None] + jnp.arange(longest), positions_S.size - 1)
    example_numbers_S = jnp.minimum(jnp.cumsum(positions_S == 0) - 1, max_examples - 1)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        mixed = attend_in_each(queries[indices_ExL], keys[indices_ExL], values[indices_ExL], window)
        return mixed[example_numbers_S, positions_S]

    return attend


def _attend_in_band(positions_S: jax.Array, longest: int) -> Attend:
    """Cuts the row into chunks that see only themselves and the chunk before, so the cost is linear in its length."""
    chunks = functools.partial(split_into_chunks, size=longest)

    def with_previous_chunk(array: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.roll(chunks(array), 1, axis=0), chunks(array)], axis=1)

    visible = _causal_mask(chunks(positions_S), earlier_keys=longest)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        attend_in_each = jax.vmap(functools.partial(_masked_attention, window=window))
        mixed = attend_in_each(chunks(queries), with_previous_chunk(keys), with_previous_chunk(values), visible)
        return mixed.reshape(-1, *queries.shape[1:])[: len(queries)]

    return attend


def over_cache(cache: Cache, start: jax.Array, visible_SxC: jax.Array) -> Attend:
    """Returns attention that writes its keys and values into `cache` from index `start`, and reads the visible ones.

    Its nth call uses the nth entry of `cache`, which it adds if the list began empty. So it serves one forward pass,
    whose blocks must run one by one, with neither `remat` nor `scan`.
    """
    layer_numbers = itertools.count()
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        layer = next(layer_numbers)
        if layer == len(cache):
            empty = jnp.zeros((visible_SxC.shape[1], *keys.shape[1:]), keys.dtype)
            cache.append((empty, empty))
        cached_keys, cached_values = cache[layer]
        cache[layer] = write(cached_keys, keys), write(cached_values, values)
        mask_SxC = visible_SxC
        if window is not None:
            # What a token may see is cached in the order of the text, though with gaps, so its window is the last ones.
            mask_SxC = visible_SxC & (jax.lax.cumsum(visible_SxC.astype(jnp.int32), axis=1, reverse=True) <= window)
        return jax.nn.dot_product_attention(queries, *cache[layer], mask=mask_SxC[None])

    return attend


def with_window(attend: Attend, window: int | None) -> Attend:
    """Returns `attend` limited to a sliding window: a token sees only those fewer than `window` positions away."""
    return functools.partial(attend, window=window)


def with_rotary_positions(attend: Attend, positions_S: jax.Array, frequencies: np.ndarray) -> Attend:
    """Returns `attend` with its queries and keys first rotated by their positions (RoPE, Su et al. 2021).

    Each entry in the first half of a head is rotated together with the matching entry in the second half.
    """
    angles = positions_S[:, None, None] * frequencies.astype(np.float32)
    # `fmod` changes no value. It makes XLA store these, instead of computing them again for every head and layer.
    cosines, sines = jnp.fmod(jnp.cos(angles), 2), jnp.fmod(jnp.sin(angles), 2)

    def rotate(heads: jax.Array) -> jax.Array:
        x, y = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate([x * cosines - y * sines, y * cosines + x * sines], axis=-1).astype(heads.dtype)

    return lambda queries, keys, values: attend(rotate(queries), rotate(keys), values)
