"""What only a GPU can show. `make test-gpu` runs these, and the other tests that are marked `gpu`, on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.trainer.harness import Harness
from trainer.models import attention, fused_attention
from trainer.privacy import noise
from trainer.privacy.secret import Secret

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]


def test_the_gpus_noise_is_the_hosts():
    def drawn_on(platform):
        zeros = jax.device_put(np.zeros((300, 1001), np.float32), jax.devices(platform)[0])
        return np.asarray(noise.add_noise({"w": zeros}, 1.0, Secret.from_seed(0), 3)["w"])

    np.testing.assert_allclose(drawn_on("gpu"), drawn_on("cpu"), atol=1e-5)


@pytest.mark.parametrize(
    ("layouts", "causal", "most_examples"),
    [
        ([(100, 7, 21), (128,), (1, 1, 126)], True, None),
        ([(100, 7, 20), (127,), (1, 1, 125)], False, None),
        ([(60, 47, 21), (64, 64), (63, 1, 64)], True, 3),
        ([(99,), (99,)], True, 1),
    ],
    ids=["mask", "bidirectional-of-odd-length", "slots", "one-example"],
)
def test_cudnn_equals_plain_attention_on_each_of_several_rows(layouts, causal, most_examples):
    positions = jnp.stack([jnp.concatenate([jnp.arange(size) for size in sizes]) for sizes in layouts])
    inputs = jnp.asarray(np.random.default_rng(0).standard_normal((3, *positions.shape, 4, 64)), jnp.bfloat16)

    def output_and_gradients(kernel, positions, queries, keys, values):
        output, backward = jax.vjp(kernel(positions, causal=causal), queries, keys[:, :2], values[:, :2])
        return jnp.concatenate([output, *backward(values)], axis=1).astype(jnp.float32)

    cudnn = functools.partial(fused_attention.on_gpu, longest=max(map(max, layouts)), most_examples=most_examples)
    fused, plain = (
        jax.jit(jax.vmap(functools.partial(output_and_gradients, kernel)))(positions, *inputs)
        for kernel in (cudnn, attention.within_examples)
    )
    assert np.linalg.norm(fused - plain) < 0.01 * np.linalg.norm(plain)


@pytest.mark.parametrize("clipping", ["ghost", "direct"])
@pytest.mark.parametrize(
    ("execution", "error"),
    [((), 0.003), (("dtype=bfloat16",), 0.03), (("dtype=bfloat16", "attention=fused"), 0.03)],
    ids=["tf32", "bfloat16", "cudnn"],
)
def test_the_sum_equals_the_plain_loop_up_to_the_types_rounding(config, clipping, execution, error):
    overrides = [f"execution.{setting}" for setting in (*execution, f"clipping={clipping}")]
    harness = Harness(config, "privacy.group_size=3", "privacy.clip_norm=1e-3", *overrides)
    units = harness.draw()
    expected = sum(gradient / np.linalg.norm(gradient) for gradient in harness.reference_gradients(units))
    assert np.linalg.norm(harness.total(units) - expected) < error * np.linalg.norm(expected)
