"""What a model family provides. Attribute names follow transformers, so a parameter's path is its stored name."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import BaseModel, ConfigDict, PositiveInt

from trainer.models.layers import Attend, Stacking
from trainer.models.loss import output_loss

CLASSIFIER = "classifier."
_HEADS = (CLASSIFIER, "lm_head.")


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    positions: int


class Transformer(nnx.Module):
    @abstractmethod
    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        """What the output layer takes at each token."""

    @property
    def output_table(self) -> Any:
        raise NotImplementedError

    def logits(self, x_SxD: jax.Array) -> jax.Array:
        return (x_SxD @ self.output_table.T).astype(jnp.float32)

    def loss(self, x_SxD: jax.Array, targets_S: jax.Array, weights_S: jax.Array, chunks: int) -> jax.Array:
        return output_loss(self.output_table, x_SxD, targets_S, weights_S, chunks)


class Architecture(BaseModel):
    """The part of config.json that decides the computation. A variant that we do not compute is refused."""

    model_config = ConfigDict(frozen=True)

    TRANSFORMERS_CLASS: ClassVar[str]
    # What transformers puts before the names of all weights but the head's.
    PREFIX: ClassVar[str]
    # By the ends of their names: LoRA's usual projections, and the last of the attention and the feed-forward block.
    LORA_TARGETS: ClassVar[tuple[str, ...]]
    BLOCK_OUTPUTS: ClassVar[tuple[str, ...]]

    model_type: str
    vocab_size: PositiveInt
    adapter_bottleneck: PositiveInt | None = None

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def build(self) -> Transformer: ...

    @property
    def labels(self) -> tuple[str, ...] | None:
        """A classifier's. A language model has none."""
        return None

    def stored_name(self, name: str) -> str:
        return name if name.startswith(_HEADS) else self.PREFIX + name

    def for_transformers(self) -> dict[str, Any]:
        return {"architectures": [self.TRANSFORMERS_CLASS], "dtype": "float32", **self.model_dump(exclude_none=True)}
