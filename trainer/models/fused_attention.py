"""`attention.within_examples` by the accelerators' own kernels, which never store a row's attention scores."""

import jax
import jax.numpy as jnp

from trainer.models.attention import visible_in_row
from trainer.models.layers import Attend

# The TPU kernel works in tiles of this many tokens, so a row is padded to a multiple of it.
_TPU_TILE = 128


def on_gpu(positions_S: jax.Array, causal: bool = True) -> Attend:
    """Returns attention by cuDNN's kernel. It needs bfloat16, and an Ampere GPU or a later one."""
    visible_SxS = visible_in_row(positions_S, causal)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible_SxS[None], implementation="cudnn")

    return attend


def on_tpu(positions_S: jax.Array, longest: int, causal: bool = True, interpret: bool = False) -> Attend:
    """Returns attention by the Splash kernel, which skips the tiles that are further apart than the `longest` example.

    `interpret` simulates the kernel, so that it can be tested without a TPU.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length = positions_S.size
    padding = -length % _TPU_TILE
    example_numbers = jnp.cumsum(jnp.pad(positions_S, (0, padding)) == 0, dtype=jnp.int32)
    reach_back = longest - 1
    reach_ahead = 0 if causal else longest - 1
    band = splash.LocalMask((length + padding, length + padding), window_size=(reach_back, reach_ahead), offset=0)

    def pad_with_heads_first(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, padding), (0, 0), (0, 0))).swapaxes(0, 1)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        _, heads, head_width = queries.shape
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([band] * heads), interpret=interpret)
        inputs = map(pad_with_heads_first, (queries * head_width**-0.5, keys, values))
        mixed = kernel(*inputs, splash.SegmentIds(example_numbers, example_numbers))
        return mixed.swapaxes(0, 1)[:length]

    return attend
