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


def run_blocks(
    blocks: Sequence[Any], x_SxD: jax.Array, attend: Attend | Sequence[Attend], stacking: Stacking
) -> jax.Array:
    """Returns the last block's output. Each block is an NNX module that is called as `block(x_SxD, attend)`.

    `attend` is the attention of all the blocks, or a list with that of each.
    """
    attends = attend if isinstance(attend, Sequence) else [attend] * len(blocks)
    if stacking.scan and len(blocks) > 1 and _are_alike(blocks):
        return _scan_blocks(blocks, x_SxD, attends, stacking.remat)
    for block, own_attend in zip(blocks, attends, strict=True):
        run: Callable[..., jax.Array] = functools.partial(block, attend=own_attend)
        if stacking.remat:
            run = jax.checkpoint(run)
        x_SxD = run(x_SxD)
    return x_SxD


def _are_alike(blocks: Sequence[Any]) -> bool:
    """Returns whether the blocks differ in nothing but the values of their parameters.

    A scan runs the first block's code and attributes on every block's weights, so with any other difference it would
    silently compute another model. Blocks differ when only some are tuned, or if a family varies an attribute from
    one to the next. Attributes are compared with ==, so blocks that each hold their own lambda differ too.
    """
    first = _structure_of(blocks[0])
    return all(_structure_of(block) == first for block in blocks[1:])


def _structure_of(block: Any) -> tuple[Any, ...]:
    """Returns all but a block's values: its classes and static attributes, and its arrays' tree, shapes and dtypes."""
    graph, state = nnx.split(block)
    arrays, tree = jax.tree.flatten(state)
    return graph, tree, [(array.shape, array.dtype) for array in arrays]


def _scan_blocks(blocks: Sequence[Any], x_SxD: jax.Array, attends: Sequence[Attend], remat: bool) -> jax.Array:
    """Compiles one block, which holds each distinct attention, and takes at each layer the one that is its own."""
    graph = nnx.graphdef(blocks[0])
    states = [nnx.state(block) for block in blocks]
    stacked_states = jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)
    distinct_attends = list(dict.fromkeys(attends))
    attend_numbers = jnp.array([distinct_attends.index(attend) for attend in attends])

    def run_block(x_SxD: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        state, attend_number = layer
        attend = functools.partial(jax.lax.switch, attend_number, distinct_attends)
        run: Callable[..., jax.Array] = functools.partial(nnx.merge(graph, state), attend=attend)
        if remat:
            # The scan already keeps the compiler from merging the recomputation with the forward pass.
            run = jax.checkpoint(run, prevent_cse=False)
        return run(x_SxD), None

    x_SxD, _ = jax.lax.scan(run_block, x_SxD, (stacked_states, attend_numbers))
    return x_SxD
