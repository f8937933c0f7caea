"""Gaussian noise from ChaCha20 (RFC 8439), made on the devices.

Each value is a function of a key and its place in the parameter, so it does not depend on the mesh. Keys
enter as arguments, never as compiled constants.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.sharding import Sharding

from trainer.privacy.secret import Secret, Stream

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
_GAUSSIANS_PER_BLOCK = 8


def chacha20_blocks(key_8: jax.Array, counters: jax.Array, nonce_3: jax.Array) -> list[jax.Array]:
    """The 16 words of the block at each counter."""

    def double_round(_: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        x = list(state)
        for a, b, c, d in _COLUMNS + _DIAGONALS:
            for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                x[total] = x[total] + x[term]
                word = x[mixed] ^ x[total]
                x[mixed] = (word << bits) | (word >> (32 - bits))
        return x

    start = [jnp.broadcast_to(word, counters.shape) for word in (*_CONSTANTS, *key_8, counters, *nonce_3)]
    end = jax.lax.fori_loop(0, 10, double_round, start)
    return [before + after for before, after in zip(start, end, strict=True)]


def gaussian_from_bits(low: jax.Array, high: jax.Array) -> jax.Array:
    """A standard Gaussian from 64 bits: one for the sign, 63 for the tail probability.

    Floats are dense near zero, so the tail keeps its resolution, and reaches 9.1σ.
    """
    upper, lower = (high & 0x7FFFFFFF).astype(jnp.float32), low.astype(jnp.float32)
    tail = upper * 2.0**-32 + (lower + 0.5) * 2.0**-64
    magnitude = -ndtri(tail)
    return jnp.where(high >> 31 == 1, -magnitude, magnitude)


def _blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A row's blocks serve that row alone, so a device makes only the rows that it holds."""
    blocks = (*shape[:-1], math.ceil(shape[-1] / _GAUSSIANS_PER_BLOCK))
    if math.prod(blocks) > 2**32:
        raise ValueError("the parameter is too large for one ChaCha20 stream")
    return blocks


def gaussian(key_8: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    blocks = _blocks(shape)
    counters = jnp.arange(math.prod(blocks), dtype=jnp.uint32).reshape(blocks)
    words = chacha20_blocks(key_8, counters, jnp.zeros(3, jnp.uint32))
    low, high = jnp.concatenate(words[0::2], axis=-1), jnp.concatenate(words[1::2], axis=-1)
    return gaussian_from_bits(low, high)[..., : shape[-1]]


@functools.partial(jax.jit, donate_argnums=0)
def _add_from_keystream(total: jax.Array, words: jax.Array, deviation: jax.Array) -> jax.Array:
    """The same values as `gaussian`, from the same blocks made by the host."""
    pairs = words.reshape(*total.shape[:-1], -1, _GAUSSIANS_PER_BLOCK, 2)
    values = gaussian_from_bits(pairs[..., 0], pairs[..., 1]).swapaxes(-1, -2)
    return total + deviation * values.reshape(*total.shape[:-1], -1)[..., : total.shape[-1]]


@functools.cache
def noise_program(sharding: Sharding) -> jax.stages.Wrapped:
    """One small program per parameter shape compiles far faster than one for the whole model."""

    def add(total: jax.Array, key_8: jax.Array, deviation: jax.Array) -> jax.Array:
        return total + deviation * gaussian(key_8, total.shape)

    return jax.jit(add, out_shardings=sharding, donate_argnums=0)


def add_noise(
    sums: dict[str, jax.Array], noise_multiplier: float, secret: Secret, step: int, draws: int = 1
) -> dict[str, jax.Array]:
    """Adds N(0, σ²) to every entry of a step's whole sum, whose sensitivity per unit is 1."""
    deviation = np.float32(noise_multiplier / math.sqrt(draws))
    if draws * float(deviation) ** 2 < noise_multiplier**2:
        deviation = np.nextafter(deviation, np.float32(np.inf))
    for draw in range(draws):
        sums = {name: _add(total, secret.subkey("noise", step, name, draw), deviation) for name, total in sums.items()}
    return sums


def _add(total: jax.Array, key: bytes, deviation: np.float32) -> jax.Array:
    holders: set[Any] = total.sharding.device_set
    if [device.platform for device in holders] == ["cpu"]:
        # OpenSSL's ChaCha20 is eight times as fast as XLA's on a CPU.
        count = math.prod(_blocks(total.shape)) * _GAUSSIANS_PER_BLOCK
        return _add_from_keystream(total, Stream(key).words(count).view("<u4"), deviation)
    return noise_program(total.sharding)(total, np.frombuffer(key, "<u4"), deviation)
