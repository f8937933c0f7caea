"""Standard Gaussians from ChaCha20 (RFC 8439), made on the devices that hold the array.

Each value takes 64 bits of keystream, and is a function of a key and of its place in the array, so it does not
depend on the mesh. Keys enter the programs as arguments, never as compiled constants.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.sharding import Sharding

from trainer.privacy.secret import Stream

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
_GAUSSIANS_PER_BLOCK = 8


def add_gaussian(array: jax.Array, key: bytes, deviation: np.float32) -> jax.Array:
    """Returns the array plus an independent N(0, deviation²) in each entry. It reuses the array's memory."""
    devices: set[Any] = array.sharding.device_set
    if [device.platform for device in devices] == ["cpu"]:
        # On a CPU, OpenSSL's ChaCha20 is eight times as fast as XLA's. The values are the same.
        count = math.prod(_block_grid(array.shape)) * _GAUSSIANS_PER_BLOCK
        return _add_from_keystream(array, Stream(key).words(count).view("<u4"), deviation)
    return noise_program(array.sharding)(array, np.frombuffer(key, "<u4"), deviation)


@functools.cache
def noise_program(sharding: Sharding) -> jax.stages.Wrapped:
    """Returns the program that adds noise to one array. Many small ones compile far faster than one for a model."""

    def add(array: jax.Array, key_8: jax.Array, deviation: jax.Array) -> jax.Array:
        return array + deviation * standard_gaussians(key_8, array.shape)

    return jax.jit(add, out_shardings=sharding, donate_argnums=0)


def standard_gaussians(key_8: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns an array of independent N(0, 1) values, from a key of eight 32-bit words."""
    grid = _block_grid(shape)
    counters = jnp.arange(math.prod(grid), dtype=jnp.uint32).reshape(grid)
    words = chacha20_blocks(key_8, counters, jnp.zeros(3, jnp.uint32))
    low = jnp.concatenate(words[0::2], axis=-1)
    high = jnp.concatenate(words[1::2], axis=-1)
    return gaussian_from_bits(low, high)[..., : shape[-1]]


def gaussian_from_bits(low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns a standard Gaussian for each two 32-bit words: one bit is its sign, and 63 its tail probability.

    Floats are dense near zero, so the tail keeps its resolution, and reaches 9.1σ.
    """
    upper, lower = (high & 0x7FFFFFFF).astype(jnp.float32), low.astype(jnp.float32)
    tail_probability = upper * 2.0**-32 + (lower + 0.5) * 2.0**-64
    magnitude = -ndtri(tail_probability)
    return jnp.where(high >> 31 == 1, -magnitude, magnitude)


def chacha20_blocks(key_8: jax.Array, counters: jax.Array, nonce_3: jax.Array) -> list[jax.Array]:
    """Returns the 16 words of the ChaCha20 block at each counter."""

    def double_round(_: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        x = list(state)
        for a, b, c, d in _COLUMNS + _DIAGONALS:
            # One quarter round: four times over, add one word to another, and mix the sum into a third.
            for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                x[total] = x[total] + x[term]
                word = x[mixed] ^ x[total]
                x[mixed] = (word << bits) | (word >> (32 - bits))
        return x

    start = [jnp.broadcast_to(word, counters.shape) for word in (*_CONSTANTS, *key_8, counters, *nonce_3)]
    end = jax.lax.fori_loop(0, 10, double_round, start)
    return [before + after for before, after in zip(start, end, strict=True)]


def _block_grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the layout of an array's blocks. No block serves two rows, so a device makes only the rows it holds."""
    grid = (*shape[:-1], math.ceil(shape[-1] / _GAUSSIANS_PER_BLOCK))
    if math.prod(grid) > 2**32:
        raise ValueError("the parameter is too large for one ChaCha20 stream")
    return grid


@functools.partial(jax.jit, donate_argnums=0)
def _add_from_keystream(array: jax.Array, words: jax.Array, deviation: jax.Array) -> jax.Array:
    """Adds the same values as `standard_gaussians` gives, from blocks that the host has made."""
    pairs = words.reshape(*array.shape[:-1], -1, _GAUSSIANS_PER_BLOCK, 2)
    values = gaussian_from_bits(pairs[..., 0], pairs[..., 1]).swapaxes(-1, -2)
    return array + deviation * values.reshape(*array.shape[:-1], -1)[..., : array.shape[-1]]
