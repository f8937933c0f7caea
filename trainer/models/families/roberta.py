"""RoBERTa with a classification head. Every token of an example gives that example's logits."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from trainer.models import family
from trainer.models.layers import DEVIATION, Attend, Embedding, LayerNorm, Linear, Stacking, recomputed, through_blocks
from trainer.models.loss import cross_entropy


class Architecture(family.Architecture):
    TRANSFORMERS_CLASS = "RobertaForSequenceClassification"
    PREFIX = "roberta."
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
    # What transformers assumes where config.json is silent.
    id2label: tuple[str, ...] = Field(("LABEL_0", "LABEL_1"), min_length=2)

    @field_validator("id2label", mode="before")
    @classmethod
    def _in_order(cls, labels: Any) -> Any:
        return [labels.get(str(number)) for number in range(len(labels))] if isinstance(labels, dict) else labels

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        return self

    @property
    def sizes(self) -> family.Sizes:
        positions = self.max_position_embeddings - self.pad_token_id - 1
        return family.Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, positions)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.id2label

    def build(self) -> "Roberta":
        return Roberta(self)

    def for_transformers(self) -> dict[str, Any]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return super().for_transformers() | {"id2label": dict(enumerate(self.labels)), "label2id": numbers}


class Embeddings(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        width = architecture.hidden_size
        self.word_embeddings = Embedding(architecture.vocab_size, width, DEVIATION)
        self.position_embeddings = Embedding(architecture.max_position_embeddings, width, DEVIATION)
        self.token_type_embeddings = Embedding(architecture.type_vocab_size, width, DEVIATION)
        self.LayerNorm = LayerNorm(width, architecture.layer_norm_eps)
        self.first_position = architecture.pad_token_id + 1

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        x_SxD = self.word_embeddings(tokens_S) + self.token_type_embeddings(jnp.zeros_like(tokens_S))
        return self.LayerNorm(x_SxD + self.position_embeddings(positions_S + self.first_position))


class Output(nnx.Module):
    def __init__(self, inputs: int, architecture: Architecture) -> None:
        self.dense = Linear(inputs, architecture.hidden_size)
        self.LayerNorm = LayerNorm(architecture.hidden_size, architecture.layer_norm_eps)

    def __call__(self, x_SxI: jax.Array, residual_SxD: jax.Array) -> jax.Array:
        return self.LayerNorm(residual_SxD + self.dense(x_SxI))


class Block(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        width, inner = architecture.hidden_size, architecture.intermediate_size
        projections = nnx.Dict({name: Linear(width, width) for name in ("query", "key", "value")})
        self.attention: Any = nnx.Dict({"self": projections, "output": Output(width, architecture)})
        self.intermediate = nnx.Dict(dense=Linear(width, inner))
        self.output = Output(inner, architecture)
        self.heads = architecture.num_attention_heads

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = (self.attention["self"][name] for name in ("query", "key", "value"))
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), self.heads, -1) for project in projections)
        x_SxD = self.attention["output"](attend(0, queries, keys, values).reshape(x_SxD.shape), x_SxD)
        gelu = recomputed(functools.partial(jax.nn.gelu, approximate=False))
        return self.output(gelu(self.intermediate["dense"](x_SxD)), x_SxD)


class Roberta(family.Transformer):
    def __init__(self, architecture: Architecture) -> None:
        width, blocks = architecture.hidden_size, [Block(architecture) for _ in range(architecture.num_hidden_layers)]
        self.embeddings = Embeddings(architecture)
        self.encoder = nnx.Dict(layer=nnx.List(blocks))
        self.classifier = nnx.Dict(dense=Linear(width, width), out_proj=Linear(width, len(architecture.labels)))

    def encode(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        return through_blocks(list(self.encoder["layer"]), self.embeddings(tokens_S, positions_S), attend, stacking)

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        x_SxD = self.encode(tokens_S, positions_S, attend, stacking)
        firsts_S = jnp.arange(len(tokens_S)) - positions_S
        return jnp.tanh(self.classifier["dense"](x_SxD[firsts_S]))

    def logits(self, x_SxD: jax.Array) -> jax.Array:
        return self.classifier["out_proj"](x_SxD).astype(jnp.float32)

    def loss(self, x_SxD: jax.Array, targets_S: jax.Array, weights_S: jax.Array, chunks: int) -> jax.Array:
        return jnp.sum(weights_S * cross_entropy(self.logits(x_SxD), targets_S))
