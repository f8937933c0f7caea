"""`attention.within_examples` by the accelerators' own kernels, which never store a row's attention scores."""

from typing import Any

import jax
import jax.numpy as jnp

from trainer.errors import TrainingError
from trainer.models.attention import in_slots, visible_in_row, within_window
from trainer.models.layers import Attend

# The TPU kernel works in tiles of this many tokens, so a row is padded to a multiple of it.
_TPU_TILE = 128
# The most tokens that a row's slots may hold for each token of the row. More would cost more than a mask does.
_MAX_SLOT_TOKENS_PER_TOKEN = 2
# The first digit of NVIDIA's compute capability, for the generations at which cuDNN's limits change.
_AMPERE = 8
_HOPPER = 9


def check_gpu(device: Any, head_width: int) -> None:
    """Refuses a GPU, or a width of the attention's heads, for which cuDNN has no kernel."""
    # Other makers' GPUs give a name, such as "gfx90a", where NVIDIA's give a number.
    major = str(device.compute_capability).partition(".")[0]
    generation = int(major) if major.isdigit() else 0
    if generation < _AMPERE:
        raise TrainingError(
            "`execution.attention: fused` needs an NVIDIA GPU of the Ampere generation (A100) or later, and this is "
            f"a {device.device_kind}. Remove it."
        )
    widest = 256 if generation >= _HOPPER else 128
    if head_width % 8 or head_width > widest:
        raise TrainingError(
            f"`execution.attention: fused` on a {device.device_kind} needs heads whose width is a multiple of 8, up "
            f"to {widest}. This model's are {head_width} wide. Remove it."
        )


def on_gpu(positions_S: jax.Array, longest: int, causal: bool = True, most_examples: int | None = None) -> Attend:
    """Returns attention by cuDNN's kernel. It needs bfloat16, and a GPU and a model that `check_gpu` accepts.

    With a mask, the kernel writes a gradient as large as the scores. So each example gets a slot of its own, which
    needs no mask, wherever the attention is causal and slots for `most_examples` would not be mostly empty.
    """
    length = positions_S.size
    slot_length = min(longest, length)
    if not (causal and most_examples) or most_examples * slot_length > _MAX_SLOT_TOKENS_PER_TOKEN * length:
        return _on_gpu_with_mask(positions_S, causal)
    if most_examples == 1:  # Only padding follows the example.
        return _on_gpu_causally
    return in_slots(positions_S, most_examples, slot_length, _on_gpu_causally)


def _on_gpu_causally(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
    reach = (window - 1, 0) if window and window < queries.shape[-3] else None
    return _cudnn_attention(queries, keys, values, is_causal=True, local_window_size=reach)


def _on_gpu_with_mask(positions_S: jax.Array, causal: bool) -> Attend:
    visible_SxS = visible_in_row(_pad_to_even(positions_S, axis=0), causal)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        # Under `jax.vmap`, the kernel does not broadcast one mask over the heads.
        visible_HxSxS = jnp.broadcast_to(within_window(visible_SxS, window), (queries.shape[1], *visible_SxS.shape))
        return _cudnn_attention(queries, keys, values, mask=visible_HxSxS)

    return attend


def _cudnn_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, **options: Any) -> jax.Array:
    """Calls the kernel, which needs an even length, on arrays whose last axes are [S, heads, head width]."""
    inputs = (_pad_to_even(array, axis=-3) for array in (queries, keys, values))
    return jax.nn.dot_product_attention(*inputs, implementation="cudnn", **options)[..., : queries.shape[-3], :, :]


def _pad_to_even(array: jax.Array, axis: int) -> jax.Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, array.shape[axis] % 2)
    return jnp.pad(array, padding)


def on_tpu(positions_S: jax.Array, longest: int, causal: bool = True, interpret: bool = False) -> Attend:
    """Returns attention by the Splash kernel, which skips the tiles that are further apart than the `longest` example.

    `interpret` simulates the kernel, so that it can be tested without a TPU.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length = positions_S.size
    padding = -length % _TPU_TILE
    example_numbers = jnp.cumsum(jnp.pad(positions_S, (0, padding)) == 0, dtype=jnp.int32)

    def pad_with_heads_first(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, padding), (0, 0), (0, 0))).swapaxes(0, 1)

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None = None) -> jax.Array:
        _, heads, head_width = queries.shape
        reach = min(longest, window or longest) - 1
        band = splash.LocalMask((length + padding,) * 2, window_size=(reach, 0 if causal else reach), offset=0)
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([band] * heads), interpret=interpret)
        inputs = map(pad_with_heads_first, (queries * head_width**-0.5, keys, values))
        mixed = kernel(*inputs, splash.SegmentIds(example_numbers, example_numbers))
        return mixed.swapaxes(0, 1)[:length]

    return attend
