"""Picks how each shape of microbatch is computed. No choice here changes more than the rounding."""

import functools
import math
from collections.abc import Callable
from typing import Any

from trainer.config import Config
from trainer.errors import TrainingError
from trainer.models import attention, fused_attention
from trainer.models.layers import Attend
from trainer.models.network import Network, Tactics
from trainer.models.taps import Use
from trainer.privacy import ghost
from trainer.privacy.batching import Shape

_MOST_LOGITS = 1 << 26
# Shorter examples have so few scores that a kernel saves nothing.
_FUSED_FROM_LENGTH = 512


def tactics_for(network: Network, config: Config, shape: Shape, device: Any) -> Tactics:
    logits = shape.units * shape.length * network.architecture.vocab_size
    return Tactics(
        attention=_attention(config, device),
        remat=bool(config.execution.remat),
        # One compiled layer serves them all. On a CPU, copying each layer's weights in would cost more than it saves.
        scan=device.platform != "cpu",
        logit_chunks=math.ceil(logits / _MOST_LOGITS),
    )


def ghosts_for(network: Network, config: Config, shape: Shape, device: Any) -> dict[str, tuple[Use, ...]]:
    """The matrices whose per-unit gradients are never formed."""
    choice = config.execution.clipping
    if choice == "direct" or shape.pieces > 1:
        return {}
    return {
        name: uses
        for name in network.trainable_names
        if (uses := network.uses[name])
        and (choice == "ghost" or ghost.is_cheaper(network.shapes[name], uses, shape, device.platform))
    }


def _attention(config: Config, device: Any) -> Callable[..., Attend]:
    longest, choice = config.model.sequence_length, config.execution.attention
    has_splash = device.platform == "tpu" and device.device_kind not in ("TPU v2", "TPU v3")
    if has_splash and (choice == "fused" or (choice == "auto" and longest >= _FUSED_FROM_LENGTH)):
        return functools.partial(fused_attention.on_tpu, longest=longest)
    if choice != "fused":
        group_size = config.privacy.group_size if config.privacy.method == "uls" else None
        most_examples = group_size if isinstance(group_size, int) else None
        return functools.partial(attention.within_examples, longest=longest, most_examples=most_examples)
    if device.platform == "gpu" and config.execution.dtype == "bfloat16":
        return fused_attention.on_gpu
    raise TrainingError(
        "`execution.attention: fused` needs a TPU of v4 or later, or a GPU with `execution.dtype: bfloat16`. Remove it."
    )
