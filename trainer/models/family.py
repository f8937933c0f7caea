"""What a model family provides: an `Architecture` that reads its config.json, and a `Transformer` that computes it.

A family names its modules' attributes as transformers does, so a parameter's path is also its name in the files.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx
from pydantic import BaseModel, ConfigDict, PositiveInt

from trainer.models.layers import Attend
from trainer.models.loss import Chunking, capped_logits, output_loss
from trainer.models.stacking import Stacking, run_blocks

# Arrays by parameter name, such as "h.0.attn.c_attn.weight".
Weights = dict[str, Any]

# The parameters that transformers keeps outside its base model, and so without `Architecture.PREFIX`.
_OUTSIDE_BASE_MODEL = ("classifier.", "head.", "lm_head.")


class Sizes(NamedTuple):
    """The sizes that every family has, whatever its config.json calls them."""

    layers: int
    width: int
    heads: int
    positions: int  # the most tokens that an example may have


class Transformer(nnx.Module):
    """A family's computation on one row of tokens.

    A language model supplies `output_matrix`. A classifier overrides `logits` and `loss` instead.
    """

    # If set, a language model's logits are squeezed smoothly to within this distance of zero.
    logit_cap: float | None = None

    @abstractmethod
    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        """Returns each token's final hidden state, which `logits` and `loss` take."""

    @property
    def output_matrix(self) -> Any:
        """The output layer's [vocabulary, width] matrix. Under ghost clipping it may be a `taps.Tapped`."""
        raise NotImplementedError

    def logits(self, x_SxD: jax.Array) -> jax.Array:
        """Returns each token's logits, in float32."""
        return capped_logits(self.output_matrix, x_SxD, self.logit_cap)

    def loss(self, x_SxD: jax.Array, targets_S: jax.Array, loss_weights_S: jax.Array, chunking: Chunking) -> jax.Array:
        """Returns the weighted sum of the tokens' cross-entropies."""
        return output_loss(self.output_matrix, x_SxD, targets_S, loss_weights_S, chunking, self.logit_cap)


class LanguageModel(Transformer):
    """A model that predicts the next token, in the parts that generating runs one at a time."""

    @abstractmethod
    def embed(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        """Returns the input of the first block."""

    @property
    @abstractmethod
    def blocks(self) -> list[Any]:
        """The blocks, which differ only in their weights. Each is called as `block(x_SxD, attend)`."""

    def attends(self, attend: Attend, positions_S: jax.Array) -> list[Attend]:
        """Returns each block's attention. Blocks whose attention is alike get the same function."""
        return [attend] * len(self.blocks)

    @abstractmethod
    def final_norm(self, x_SxD: jax.Array) -> jax.Array:
        """Returns the hidden states for the last block's output."""

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        x_SxD = self.embed(tokens_S, positions_S)
        return self.final_norm(run_blocks(self.blocks, x_SxD, self.attends(attend, positions_S), stacking))


class Architecture(BaseModel):
    """The part of config.json that decides the computation. Each family has a subclass.

    A `Literal` field refuses the variants that we do not compute. The fields and their defaults enter `Model.digest`,
    so changing one makes stored runs reject the model that they began with.
    """

    model_config = ConfigDict(frozen=True)

    # The class with which transformers loads a model that we write.
    TRANSFORMERS_CLASS: ClassVar[str]
    # The name on the hub of a model of this family, for messages.
    EXAMPLE: ClassVar[str]
    # What transformers puts before the names of all weights but the head's.
    PREFIX: ClassVar[str]
    # The name of a language model's token embeddings, to which its output layer may be tied.
    TOKEN_EMBEDDINGS: ClassVar[str]
    # The name of a language model's list of blocks.
    BLOCKS: ClassVar[str]
    # How the names of a classifier's last layer begin, which gives the labels' logits.
    LABEL_LAYER: ClassVar[str]
    # The projections that LoRA tunes by default, by the ends of their names.
    LORA_TARGETS: ClassVar[tuple[str, ...]]
    # Every projection of a block, likewise.
    ALL_PROJECTIONS: ClassVar[tuple[str, ...]]
    # The last projection of the attention and that of the feed-forward network, likewise. Adapters go after them.
    BLOCK_OUTPUTS: ClassVar[tuple[str, ...]]

    model_type: str
    vocab_size: PositiveInt
    # Our own key, which is set in a model that was released with adapters.
    adapter_bottleneck: PositiveInt | None = None

    @property
    @abstractmethod
    def sizes(self) -> Sizes:
        """The model's sizes, under the names that all families share."""

    @property
    def head_width(self) -> int:
        """The width of one attention head."""
        return self.sizes.width // self.sizes.heads

    @abstractmethod
    def build(self) -> Transformer:
        """Returns the model, with placeholders for its weights."""

    @property
    def labels(self) -> tuple[str, ...] | None:
        """A classifier's labels, in the order of its logits, or None for a language model."""
        return None

    @property
    def is_classifier(self) -> bool:
        """Whether the model predicts a label, and so sees a whole example at once, rather than the next token."""
        return self.labels is not None

    @property
    def head_modules(self) -> tuple[str, ...]:
        """The names of the top-level modules that make up a classifier's head. A language model has none."""
        return ()

    def is_in_head(self, name: str) -> bool:
        """Returns whether a parameter belongs to a classifier's head."""
        return name.partition(".")[0] in self.head_modules

    def stored_name(self, name: str) -> str:
        """Returns a parameter's name in transformers' files."""
        return name if name.startswith(_OUTSIDE_BASE_MODEL) else self.PREFIX + name

    def parameter_name(self, stored_name: str) -> str:
        """Returns the parameter that a name in transformers' files stands for. A base model's lack the prefix."""
        return stored_name.removeprefix(self.PREFIX)

    def for_transformers(self) -> dict[str, Any]:
        """Returns the settings that go into config.json. A None is left out unless it overrides a default."""
        fields = type(self).model_fields
        settings = {
            key: value
            for key, value in self.model_dump().items()
            if value is not None or fields[key].default is not None
        }
        return {"architectures": [self.TRANSFORMERS_CLASS], "dtype": "float32", **settings}
