"""Picks the fastest way to compute each shape of microbatch. No choice here changes more than the rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from trainer.config import CoreConfig
from trainer.errors import TrainingError
from trainer.models import attention, fused_attention
from trainer.models.layers import Attend
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.models.taps import MatrixUse
from trainer.privacy.batching import Shape
from trainer.privacy.gradients import GhostMatrices, RowLoss

_MAX_LOGITS_AT_ONCE = 1 << 26
# With fewer, a CPU spends its time on reading the output layer. With more, on logits that a short answer does not need.
_ANSWER_TOKENS_AT_ONCE = 128
# Shorter examples have so few attention scores that a fused kernel saves nothing.
_MIN_LENGTH_TO_FUSE = 512
# What forming one entry of one unit's gradient costs in memory traffic, counted in arithmetic operations.
_ENTRY_COST_ON_CPUS = 256
_ENTRY_COST_ON_ACCELERATORS = 2048


@dataclass(frozen=True)
class TacticsChooser:
    """Makes those choices for one network on one kind of device."""

    network: Network
    config: CoreConfig
    device: Any
    # The most examples in a row. Knowing it allows a faster attention.
    examples_per_row: int | None = None
    # Whether a CPU compiles one layer for all. An accelerator always does.
    scan: bool = False

    def row_loss(self, shape: Shape, frozen: Weights) -> RowLoss:
        """Returns the loss of one row of this shape, as a function of the trainable weights."""
        tactics = self.tactics(shape)

        def loss(trainable: Weights, row: Rows) -> jax.Array:
            return self.network.row_loss(frozen | trainable, row, tactics)

        return loss

    def tactics(self, shape: Shape) -> Tactics:
        """Returns how the network computes the loss of a microbatch of this shape."""
        tokens = shape.units * shape.length
        logit_chunks = math.ceil(tokens * self.network.architecture.vocab_size / _MAX_LOGITS_AT_ONCE)
        skip_prompts = self._skips_prompts()
        if skip_prompts and self.device.platform == "cpu":
            logit_chunks = max(logit_chunks, tokens // _ANSWER_TOKENS_AT_ONCE)
        return Tactics(
            attention=self._attention(),
            remat=bool(self.config.execution.remat),
            scan=self.scan or self.device.platform != "cpu",
            logit_chunks=logit_chunks,
            skip_prompts=skip_prompts,
        )

    def _skips_prompts(self) -> bool:
        """Returns whether only the answers of chats get logits. It is the same for every shape.

        With the output layer in training, each chunk would add to a gradient of its size for every row.
        """
        return self.config.task.kind == "chat" and self.config.tuning.method != "full"

    def ghosts(self, shape: Shape) -> GhostMatrices:
        """Returns the matrices whose per-unit gradients are clipped without being formed."""
        choice = self.config.execution.clipping
        if choice == "direct" or shape.pieces > 1:
            return {}
        ghosts = {}
        for name in self.network.trainable_names:
            uses = self.network.uses[name]
            if uses and (choice == "ghost" or self._ghost_is_cheaper(self.network.shapes[name], uses, shape)):
                ghosts[name] = uses
        return ghosts

    def _ghost_is_cheaper(self, matrix_shape: tuple[int, ...], uses: Sequence[MatrixUse], shape: Shape) -> bool:
        rows, columns = matrix_shape
        dense_uses = sum(use != "look_up" for use in uses)
        ghost_cost = 2 * shape.length**2 * (rows * dense_uses + columns * len(uses) ** 2)
        entry_cost: float = _ENTRY_COST_ON_CPUS if self.device.platform == "cpu" else _ENTRY_COST_ON_ACCELERATORS
        if shape.units == 1:
            # A lone unit's gradient is written in any case, and is only read once more.
            entry_cost /= 4
        return ghost_cost < rows * columns * entry_cost

    def _attention(self) -> Callable[..., Attend]:
        longest, execution = self.config.model.sequence_length, self.config.execution
        must_fuse = execution.attention == "fused"
        should_fuse = execution.attention == "auto" and longest >= _MIN_LENGTH_TO_FUSE
        has_tpu_kernel = self.device.platform == "tpu" and self.device.device_kind not in ("TPU v2", "TPU v3")
        if has_tpu_kernel and (must_fuse or should_fuse):
            return functools.partial(fused_attention.on_tpu, longest=longest)
        if not must_fuse:
            return functools.partial(attention.within_examples, longest=longest, most_examples=self.examples_per_row)
        if self.device.platform == "gpu" and execution.dtype == "bfloat16":
            fused_attention.check_gpu(self.device, self.network.architecture.head_width)
            return functools.partial(fused_attention.on_gpu, longest=longest, most_examples=self.examples_per_row)
        raise TrainingError(
            "`execution.attention: fused` needs a TPU of v4 or later, or a GPU with `execution.dtype: bfloat16`. "
            "Remove it."
        )
