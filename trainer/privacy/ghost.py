"""Ghost clipping: the norms and the clipped sum of per-unit gradients that are never formed.

This is the book-keeping method of Bu et al. 2023 (arXiv 2210.00038). A unit's gradient of a matrix is the sum, over
the matrix's uses, of leftᵀ @ right, where both factors have a row for each token. Its squared norm is then the sum,
over all pairs of uses, of (left leftᵀ) ∘ (right rightᵀ). The mixed pairs make that exact for tied embeddings.

In the names of arrays, U is the axis of the units, L that of the layers, and S that of a row's tokens.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.models.taps import Factors


class Ghost(NamedTuple):
    """Every unit's gradient of one matrix, as a pair of factors for each use. Units lie along the first axis.

    The factors of a stack of matrices, one for each layer, have the layers as their second axis.
    """

    uses: tuple[Factors, ...]

    @property
    def is_stack(self) -> bool:
        return self.uses[0].right.ndim == 4


def squared_norms(ghost: Ghost) -> tuple[jax.Array, jax.Array]:
    """Returns each unit's squared norm, and the most that it could be if no token's share cancelled another's."""
    if ghost.is_stack:
        squares_LxU, uncancelled_LxU = _for_each_layer(squared_norms, ghost)
        return jnp.sum(squares_LxU, axis=0), jnp.sum(uncancelled_LxU, axis=0)
    squares_U, uncancelled_norms_U = jnp.zeros(()), jnp.zeros(())
    for first, second in itertools.combinations_with_replacement(ghost.uses, 2):
        lefts_UxSxS = _gram(first.left, second.left)
        rights_UxSxS = _gram(first.right, second.right)
        inner_product_U = jnp.sum(jnp.sum(lefts_UxSxS * rights_UxSxS, axis=-1), axis=-1)
        if first is not second:
            squares_U += 2 * inner_product_U
            continue
        left_squares_UxS = jnp.diagonal(lefts_UxSxS, axis1=1, axis2=2)
        right_squares_UxS = jnp.diagonal(rights_UxSxS, axis1=1, axis2=2)
        # A factor whose square underflows to zero would hide the other factor, however large that is.
        underflow = jnp.finfo(jnp.float32).tiny * first.left.shape[-1] * first.right.size
        squares_U += inner_product_U + underflow * jnp.sum(left_squares_UxS + right_squares_UxS, axis=-1)
        uncancelled_norms_U += jnp.sum(jnp.sqrt(left_squares_UxS * right_squares_UxS), axis=-1)
    return squares_U, uncancelled_norms_U**2


def weighted_sum(ghost: Ghost, shape: tuple[int, ...], scales_U: jax.Array, finite_U: jax.Array) -> jax.Array:
    """Returns the sum of scale × gradient over the units that are finite."""
    if ghost.is_stack:
        return _for_each_layer(lambda layer: weighted_sum(layer, shape[1:], scales_U, finite_U), ghost)

    def token_rows(factor: jax.Array, scaled: bool) -> jax.Array:
        if scaled:
            factor = factor * scales_U[:, None, None]
        # A non-finite unit is replaced by zero. Multiplying it by zero would leave NaN.
        return jnp.where(finite_U[:, None, None], factor, 0).reshape(-1, factor.shape[-1])

    total = jnp.zeros(shape, jnp.float32)
    for left, right in sorted(ghost.uses, key=lambda factors: _holds_ids(factors.left)):
        if _holds_ids(left):
            total = total.at[left.ravel()].add(token_rows(right, scaled=True))
            continue
        # Scaling the narrower factor is less work.
        left_is_narrower = left.shape[-1] < right.shape[-1]
        left = token_rows(left, scaled=left_is_narrower)
        right = token_rows(right, scaled=not left_is_narrower)
        for pair in itertools.product(_exact_terms(left, right.dtype), _exact_terms(right, left.dtype)):
            total += _precise_product("tl,tr->lr", *pair)
    return total


def _for_each_layer(compute: Callable[[Ghost], Any], stack: Ghost) -> Any:
    return jax.lax.map(compute, jax.tree.map(lambda factor: factor.swapaxes(0, 1), stack))


def _exact_terms(factor: jax.Array, partner_dtype: jnp.dtype) -> list[jax.Array]:
    """Returns terms that add up to the factor exactly: three in bfloat16 if its partner is bfloat16, or else itself.

    Products of bfloat16 terms are exact too, and run on the matrix units, which a float32 product cannot.
    """
    if factor.dtype == jnp.bfloat16 or partner_dtype != jnp.bfloat16:
        return [factor]
    terms = []
    for _ in range(3):
        # A cast would not do, because the compiler may skip it.
        leading = jax.lax.reduce_precision(factor, exponent_bits=8, mantissa_bits=7)
        terms.append(leading.astype(jnp.bfloat16))
        factor -= leading
    return terms


def _holds_ids(factor: jax.Array) -> bool:
    """Returns whether a factor holds token ids, which stand for one-hot rows."""
    return jnp.issubdtype(factor.dtype, jnp.integer)


def _gram(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns, within each unit, the dot product of every row of one factor with every row of the other."""
    if _holds_ids(first) and _holds_ids(second):
        return (first[:, :, None] == second[:, None, :]).astype(jnp.float32)
    if _holds_ids(first):
        return _gram(second, first).swapaxes(1, 2)
    if _holds_ids(second):
        return jax.vmap(lambda rows, ids: rows[:, ids])(first, second).astype(jnp.float32)
    return _precise_product("usd,utd->ust", first, second)


def _precise_product(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, first, second, precision="highest", preferred_element_type=jnp.float32)
