"""Book-keeping clipping (Bu et al. 2023, arXiv 2210.00038): norms and sums of gradients that are never formed.

A unit's gradient of a matrix is Σ leftᵀ @ right over the matrix's uses, so its squared norm is the sum, over
all pairs of uses, of (left leftᵀ) ∘ (right rightᵀ). The mixed pairs make it exact for tied embeddings.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.models.taps import Factors, Use
from trainer.privacy.batching import Shape

# What forming one entry of one unit's gradient costs in memory traffic, counted in arithmetic operations.
_COST_OF_AN_ENTRY = {"cpu": 256}
_COST_OF_AN_ENTRY_ON_ACCELERATORS = 2048


class Ghost(NamedTuple):
    """One matrix's gradient for each unit. Each factor has the units along its first axis."""

    uses: tuple[Factors, ...]


def is_cheaper(shape: tuple[int, ...], uses: Sequence[Use], microbatch: Shape, platform: str) -> bool:
    (rows, columns), (units, _, length) = shape, microbatch
    products = 2 * length**2 * (rows * sum(use != "look_up" for use in uses) + columns * len(uses) ** 2)
    entry = _COST_OF_AN_ENTRY.get(platform, _COST_OF_AN_ENTRY_ON_ACCELERATORS)
    # A lone unit's gradient is written in any case, and is only read once more.
    return products < rows * columns * (entry if units > 1 else entry / 4)


def squared_norms(ghost: Ghost) -> tuple[jax.Array, jax.Array]:
    """Each unit's squared norm, and the most that it could be if no token's share cancelled another's."""
    squares_U, reach_U = jnp.zeros(()), jnp.zeros(())
    for first, second in itertools.combinations_with_replacement(ghost.uses, 2):
        lefts_UxSxS, rights_UxSxS = _gram(first.left, second.left), _gram(first.right, second.right)
        pair_U = jnp.sum(jnp.sum(lefts_UxSxS * rights_UxSxS, axis=-1), axis=-1)
        if first is not second:
            squares_U += 2 * pair_U
            continue
        left_UxS, right_UxS = (jnp.diagonal(gram, axis1=1, axis2=2) for gram in (lefts_UxSxS, rights_UxSxS))
        # A factor whose square underflows could hide the other, however large.
        underflow = jnp.finfo(jnp.float32).tiny * first.left.shape[-1] * first.right.size
        squares_U += pair_U + underflow * jnp.sum(left_UxS + right_UxS, axis=-1)
        reach_U += jnp.sum(jnp.sqrt(left_UxS * right_UxS), axis=-1)
    return squares_U, reach_U**2


def weighted_sum(ghost: Ghost, shape: tuple[int, ...], scales_U: jax.Array, kept_U: jax.Array) -> jax.Array:
    """Σ scale × gradient over the kept units."""

    def rows(factor: jax.Array, scaled: bool = False) -> jax.Array:
        factor = factor * scales_U[:, None, None] if scaled else factor
        # Selected, not multiplied: 0 × NaN is NaN.
        return jnp.where(kept_U[:, None, None], factor, 0).reshape(-1, factor.shape[-1])

    total = jnp.zeros(shape, jnp.float32)
    for left, right in sorted(ghost.uses, key=lambda factors: _is_ids(factors.left)):
        if _is_ids(left):
            total = total.at[left.ravel()].add(rows(right, scaled=True))
        else:
            narrow = left.shape[-1] < right.shape[-1]
            left, right = rows(left, scaled=narrow), rows(right, scaled=not narrow)
            for pair in itertools.product(_terms(left, right.dtype), _terms(right, left.dtype)):
                total += _product("tl,tr->lr", *pair)
    return total


def _terms(factor: jax.Array, partner: jnp.dtype) -> list[jax.Array]:
    """Beside a bfloat16 partner, a float32 factor becomes three bfloat16 terms that add up to it exactly.

    Their products are exact too, and run on the matrix units, which a float32 product cannot.
    """
    if factor.dtype == jnp.bfloat16 or partner != jnp.bfloat16:
        return [factor]
    terms = []
    for _ in range(3):
        # Not a cast, which the compiler may skip.
        leading = jax.lax.reduce_precision(factor, exponent_bits=8, mantissa_bits=7)
        terms.append(leading.astype(jnp.bfloat16))
        factor -= leading
    return terms


def _is_ids(factor: jax.Array) -> bool:
    return jnp.issubdtype(factor.dtype, jnp.integer)


def _gram(first: jax.Array, second: jax.Array) -> jax.Array:
    """Within each unit, the dot product of every row of one factor with every row of the other."""
    if _is_ids(first) and _is_ids(second):
        return (first[:, :, None] == second[:, None, :]).astype(jnp.float32)
    if _is_ids(first):
        return _gram(second, first).swapaxes(1, 2)
    if _is_ids(second):
        return jax.vmap(lambda rows, ids: rows[:, ids])(first, second).astype(jnp.float32)
    return _product("usd,utd->ust", first, second)


def _product(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, first, second, precision="highest", preferred_element_type=jnp.float32)
