"""Runs a transformer's stack of blocks: one by one, or as a `jax.lax.scan` that compiles one block for all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.models.layers import Attend


class Stacking(NamedTuple):
    """How to run the stack of blocks. The choice changes time and memory, and the result only by rounding."""

    # Recompute each block in the backward pass, rather than keep its activations.
    remat: bool = False
    # Compile one block and loop over the blocks' weights, which shortens compilation. Ignored if the blocks differ.
    scan: bool = False


def run_blocks(blocks: Sequence[Any], x_SxD: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
    """Returns the last block's output. Each block is an NNX module that is called as `block(x_SxD, attend)`."""
    if stacking.scan and _are_alike(blocks):
        return _scan_blocks(blocks, x_SxD, attend, stacking.remat)
    for block in blocks:
        run: Callable[..., jax.Array] = functools.partial(block, attend=attend)
        if stacking.remat:
            run = jax.checkpoint(run)
        x_SxD = run(x_SxD)
    return x_SxD


def _are_alike(blocks: Sequence[Any]) -> bool:
    """Returns whether the blocks differ in nothing but the values of their parameters.

    A scan runs the first block's code and attributes on every block's weights, so with any other difference it would
    silently compute another model. Blocks differ when only some are tuned, or when a family varies an attribute such
    as the attention window. Attributes are compared with ==, so blocks that each hold their own lambda differ too.
    """
    first = _structure_of(blocks[0])
    return all(_structure_of(block) == first for block in blocks[1:])


def _structure_of(block: Any) -> tuple[Any, ...]:
    """Returns all but a block's values: its classes and static attributes, and its arrays' tree, shapes and dtypes."""
    graph, state = nnx.split(block)
    arrays, tree = jax.tree.flatten(state)
    return graph, tree, [(array.shape, array.dtype) for array in arrays]


def _scan_blocks(blocks: Sequence[Any], x_SxD: jax.Array, attend: Attend, remat: bool) -> jax.Array:
    graph = nnx.graphdef(blocks[0])
    states = [nnx.state(block) for block in blocks]
    stacked_states = jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)

    def run_block(x_SxD: jax.Array, state: Any) -> tuple[jax.Array, None]:
        run: Callable[..., jax.Array] = functools.partial(nnx.merge(graph, state), attend=attend)
        if remat:
            # The scan already keeps the compiler from merging the recomputation with the forward pass.
            run = jax.checkpoint(run, prevent_cse=False)
        return run(x_SxD), None

    x_SxD, _ = jax.lax.scan(run_block, x_SxD, stacked_states)
    return x_SxD
