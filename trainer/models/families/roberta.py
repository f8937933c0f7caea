"""RoBERTa with a classification head. Fields and attributes have transformers' names.

An example has one set of logits, which is repeated at each of its tokens. A classifier's outputs thus have the same
shape as a language model's, and the rest of the trainer treats the two alike.
"""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from trainer.models.family import Architecture, Sizes, Transformer
from trainer.models.layers import INIT_STD, Attend, Embedding, LayerNorm, Linear, recomputed
from trainer.models.loss import cross_entropy
from trainer.models.stacking import Stacking, run_blocks


class RobertaArchitecture(Architecture):
    """RoBERTa's config.json."""

    TRANSFORMERS_CLASS = "RobertaForSequenceClassification"
    PREFIX = "roberta."
    LABEL_LAYER = "classifier.out_proj."
    LORA_TARGETS = ("query", "value")
    BLOCK_OUTPUTS = ("output.dense",)

    model_type: Literal["roberta"] = "roberta"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt = 1
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    # The default is what transformers assumes when config.json names no labels.
    id2label: tuple[str, ...] = Field(("LABEL_0", "LABEL_1"), min_length=2)

    @field_validator("id2label", mode="before")
    @classmethod
    def _list_labels_in_order(cls, labels: Any) -> Any:
        """Converts config.json's {"0": first label, "1": second label, ...} to a list."""
        if isinstance(labels, dict):
            return [labels.get(str(number)) for number in range(len(labels))]
        return labels

    @model_validator(mode="after")
    def _check_heads_divide_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        return self

    @property
    def first_position(self) -> int:
        """The row of the position embeddings that an example's first token takes. The earlier rows go unused."""
        return self.pad_token_id + 1

    @property
    def sizes(self) -> Sizes:
        positions = self.max_position_embeddings - self.first_position
        return Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, positions)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.id2label

    def build(self) -> "Roberta":
        return Roberta(self)

    def for_transformers(self) -> dict[str, Any]:
        id2label = dict(enumerate(self.labels))
        label2id = {label: number for number, label in id2label.items()}
        return super().for_transformers() | {"id2label": id2label, "label2id": label2id}


class RobertaEmbeddings(nnx.Module):
    """The normalised sum of a token's embedding, its position's, and that of its token type, which is always 0."""

    def __init__(self, architecture: RobertaArchitecture) -> None:
        width = architecture.hidden_size
        self.word_embeddings = Embedding(architecture.vocab_size, width, INIT_STD)
        self.position_embeddings = Embedding(architecture.max_position_embeddings, width, INIT_STD)
        self.token_type_embeddings = Embedding(architecture.type_vocab_size, width, INIT_STD)
        self.LayerNorm = LayerNorm(width, architecture.layer_norm_eps)
        self.first_position = architecture.first_position

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        x_SxD = self.word_embeddings(tokens_S) + self.token_type_embeddings(jnp.zeros_like(tokens_S))
        return self.LayerNorm(x_SxD + self.position_embeddings(positions_S + self.first_position))


class RobertaOutput(nnx.Module):
    """The end of each half of a block: it projects to the model's width, adds the residual, and normalises."""

    def __init__(self, inputs: int, architecture: RobertaArchitecture) -> None:
        self.dense = Linear(inputs, architecture.hidden_size)
        self.LayerNorm = LayerNorm(architecture.hidden_size, architecture.layer_norm_eps)

    def __call__(self, x_SxI: jax.Array, residual_SxD: jax.Array) -> jax.Array:
        return self.LayerNorm(residual_SxD + self.dense(x_SxI))


class RobertaBlock(nnx.Module):
    """Attention and then a feed-forward network. The dicts give the parameters transformers' nested names."""

    def __init__(self, architecture: RobertaArchitecture) -> None:
        width, inner_width = architecture.hidden_size, architecture.intermediate_size
        projections = nnx.Dict({name: Linear(width, width) for name in ("query", "key", "value")})
        self.attention: Any = nnx.Dict({"self": projections, "output": RobertaOutput(width, architecture)})
        self.intermediate = nnx.Dict(dense=Linear(width, inner_width))
        self.output = RobertaOutput(inner_width, architecture)
        self.heads = architecture.num_attention_heads

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = (self.attention["self"][name] for name in ("query", "key", "value"))
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), self.heads, -1) for project in projections)
        mixed_SxD = attend(queries, keys, values).reshape(x_SxD.shape)
        x_SxD = self.attention["output"](mixed_SxD, x_SxD)
        gelu = recomputed(functools.partial(jax.nn.gelu, approximate=False))
        return self.output(gelu(self.intermediate["dense"](x_SxD)), x_SxD)


class Roberta(Transformer):
    """The whole model: an encoder, and a two-layer head that reads its output at an example's first token."""

    def __init__(self, architecture: RobertaArchitecture) -> None:
        width = architecture.hidden_size
        blocks = [RobertaBlock(architecture) for _ in range(architecture.num_hidden_layers)]
        self.embeddings = RobertaEmbeddings(architecture)
        self.encoder = nnx.Dict(layer=nnx.List(blocks))
        self.classifier = nnx.Dict(dense=Linear(width, width), out_proj=Linear(width, len(architecture.labels)))

    def encode(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        """Returns the encoder's output at each token, before the head."""
        return run_blocks(list(self.encoder["layer"]), self.embeddings(tokens_S, positions_S), attend, stacking)

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        x_SxD = self.encode(tokens_S, positions_S, attend, stacking)
        example_starts_S = jnp.arange(len(tokens_S)) - positions_S
        return jnp.tanh(self.classifier["dense"](x_SxD[example_starts_S]))

    def logits(self, x_SxD: jax.Array) -> jax.Array:
        return self.classifier["out_proj"](x_SxD).astype(jnp.float32)

    def loss(self, x_SxD: jax.Array, targets_S: jax.Array, loss_weights_S: jax.Array, chunks: int) -> jax.Array:
        """Returns the weighted sum of the cross-entropies. There are few labels, so it never needs `chunks`."""
        return jnp.sum(loss_weights_S * cross_entropy(self.logits(x_SxD), targets_S))
