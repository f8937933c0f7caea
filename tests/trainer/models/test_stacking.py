"""A scan over the blocks computes what a plain loop does. Only accelerators ask for one, so these tests force it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests import tiny
from trainer.config import TuningConfig
from trainer.models import taps
from trainer.models.attention import within_examples
from trainer.models.families import FAMILIES
from trainer.models.network import Network, Rows, Tactics
from trainer.models.stacking import Stacking, run_blocks

LENGTH, WIDTH = 8, 4
# The settings of each tuning method, and whether the matrices are tapped for ghost clipping.
VARIANTS = {
    "full": ({}, False),
    "ghost": ({}, True),
    "lora": ({"method": "lora", "rank": 2}, False),
    "adapter": ({"method": "adapter", "bottleneck": 4, "layer_norms": True}, False),
    "compacter": ({"method": "compacter", "bottleneck": 8, "factors": 4, "rank": 2}, False),
    "rgp": ({"method": "rgp", "rank": 2}, False),
}


class ToyAttention(nnx.Module):
    """With a `window`, a token sees only that many tokens, itself included."""

    def __init__(self, matrix, window):
        self.matrix = nnx.Param(matrix)
        self.window = window

    def __call__(self, x_SxD, attend):
        heads = (x_SxD @ self.matrix.get_value() @ self.matrix.get_value().T)[:, None]
        if self.window is None:
            return attend(heads, heads, heads)[:, 0]
        local = jax.nn.dot_product_attention(heads, heads, heads, local_window_size=(self.window - 1, 0))
        return local[:, 0]


class ToyBlock(nnx.Module):
    def __init__(self, matrix, window=None):
        self.attention = ToyAttention(matrix, window)

    def __call__(self, x_SxD, attend):
        return x_SxD + self.attention(x_SxD, attend)


class NegatedToyBlock(ToyBlock):
    def __call__(self, x_SxD, attend):
        return -super().__call__(x_SxD, attend)


# Each makes the blocks with odd numbers, given a matrix. Those with even numbers are plain ToyBlocks.
ODD_BLOCKS = {
    "local-attention": lambda matrix: ToyBlock(matrix, window=2),
    "another-class": NegatedToyBlock,
    "another-shape": lambda matrix: ToyBlock(matrix[:, :2]),
    "another-dtype": lambda matrix: ToyBlock(matrix.astype(jnp.bfloat16)),
}


def toy_loss(matrices, x_SxD, odd_block, stacking):
    """Returns a loss and the output. With `stacking` None, it calls the blocks in a plain loop."""
    blocks = [(odd_block if number % 2 else ToyBlock)(matrix) for number, matrix in enumerate(matrices)]
    attend = within_examples(jnp.arange(LENGTH))
    if stacking is None:
        for block in blocks:
            x_SxD = block(x_SxD, attend)
    else:
        x_SxD = run_blocks(blocks, x_SxD, attend, stacking)
    return jnp.sum(jnp.sin(x_SxD)), x_SxD


def toy_inputs():
    rng = np.random.default_rng(0)
    matrices = [0.3 * rng.standard_normal((WIDTH, WIDTH), np.float32) for _ in range(4)]
    return matrices, rng.standard_normal((LENGTH, WIDTH), np.float32)


def scan_lengths(function, *arguments):
    equations = jax.make_jaxpr(function)(*arguments).eqns
    return [equation.params["length"] for equation in equations if equation.primitive.name == "scan"]


def assert_all_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), actual, expected)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("odd_block", [ToyBlock, ODD_BLOCKS["local-attention"]], ids=["global", "local-and-global"])
def test_asking_for_a_scan_gives_a_plain_loops_output_and_gradients(odd_block, remat):
    def output_and_gradients(stacking):
        loss = functools.partial(toy_loss, odd_block=odd_block, stacking=stacking)
        return jax.jit(jax.value_and_grad(loss, argnums=(0, 1), has_aux=True))(*toy_inputs())

    assert_all_close(output_and_gradients(Stacking(remat, scan=True)), output_and_gradients(None))


@pytest.mark.parametrize("odd_block", ODD_BLOCKS.values(), ids=ODD_BLOCKS)
def test_blocks_that_differ_in_more_than_their_values_are_not_scanned(odd_block):
    loss = functools.partial(toy_loss, stacking=Stacking(scan=True))
    assert scan_lengths(functools.partial(loss, odd_block=ToyBlock), *toy_inputs()) == [4]
    assert scan_lengths(functools.partial(loss, odd_block=odd_block), *toy_inputs()) == []


def loss_and_variables(network, tapped):
    """Returns (variables, tactics) -> one row's loss, and the variables: trainable weights, or their probes."""
    rng = np.random.default_rng(0)
    weights = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in network.shapes.items()}
    positions = np.concatenate([np.arange(5), np.arange(LENGTH - 5)])
    row = Rows(rng.integers(0, 29, LENGTH), positions, rng.integers(0, 3, LENGTH), np.ones(LENGTH, np.float32))
    trainable, _ = network.split_trainable(weights)
    tapped_names = [name for name in trainable if tapped and network.uses[name]]
    assert bool(tapped_names) == tapped
    probes = {name: taps.probes_for(network.uses[name], weights[name], LENGTH) for name in tapped_names}

    def loss(variables, tactics):
        arrays = jax.tree.map(jnp.asarray, weights)
        matrices = {name: taps.Tapped(arrays[name], variables[name]) for name in tapped_names}
        return network.row_loss(arrays | variables | matrices, row, tactics)

    return loss, trainable | probes


def family_and_variant(family, variant):
    """The quick tests take every variant through three families. Each family is scanned in `test_fast_paths` too."""
    is_quick = family in ("gpt2", "llama", "roberta")
    return pytest.param(
        family, *VARIANTS[variant], id=f"{family}-{variant}", marks=[] if is_quick else pytest.mark.slow
    )


@pytest.mark.parametrize(
    ("family", "tuning", "tapped"), [family_and_variant(family, variant) for family in FAMILIES for variant in VARIANTS]
)
def test_every_family_is_scanned_and_computes_the_same(family, tuning, tapped):
    network = Network(tiny.architecture_of(family), TuningConfig(**tuning))
    loss, variables = loss_and_variables(network, tapped)
    scanned = functools.partial(loss, tactics=Tactics(scan=True))
    looped = functools.partial(loss, tactics=Tactics(scan=False))
    # ModernBERT's first block differs from the others, and runs apart.
    assert scan_lengths(scanned, variables) == [network.architecture.sizes.layers - (family == "modernbert")]
    assert scan_lengths(looped, variables) == []
    assert_all_close(jax.jit(jax.value_and_grad(scanned))(variables), jax.jit(jax.value_and_grad(looped))(variables))
