"""The accelerators' attention kernels, which never store a row's scores."""

import jax
import jax.numpy as jnp

from trainer.models.attention import visible_in_row
from trainer.models.layers import Attend

_TPU_BLOCK = 128


def on_gpu(positions_S: jax.Array, causal: bool = True) -> Attend:
    """cuDNN's kernel. It takes bfloat16, on Ampere or later."""
    visible_SxS = visible_in_row(positions_S, causal)

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible_SxS[None], implementation="cudnn")

    return attend


def on_tpu(positions_S: jax.Array, longest: int, causal: bool = True, interpret: bool = False) -> Attend:
    """Splash attention, which skips the blocks further apart than the `longest` example."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, spare = positions_S.size, -positions_S.size % _TPU_BLOCK
    examples = jnp.cumsum(jnp.pad(positions_S, (0, spare)) == 0, dtype=jnp.int32)
    window = longest - 1, 0 if causal else longest - 1
    band = splash.LocalMask((examples.size, examples.size), window_size=window, offset=0)

    def attend(_: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        _, heads, width = queries.shape
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([band] * heads), interpret=interpret)
        parts = (jnp.pad(x, ((0, spare), (0, 0), (0, 0))).swapaxes(0, 1) for x in (queries * width**-0.5, keys, values))
        return kernel(*parts, splash.SegmentIds(examples, examples)).swapaxes(0, 1)[:length]

    return attend
