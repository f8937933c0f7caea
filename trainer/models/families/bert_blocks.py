"""The encoder that BERT and RoBERTa share. Fields and attributes have transformers' names."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from trainer.models.encoded import split_token_types
from trainer.models.families.encoder import Classifier, EncoderArchitecture, at_first_tokens
from trainer.models.family import Sizes
from trainer.models.layers import INIT_STD, Attend, Embedding, LayerNorm, Linear, recomputed
from trainer.models.stacking import Stacking, run_blocks


class BertLikeArchitecture(EncoderArchitecture):
    """The keys of config.json that BERT and RoBERTa share."""

    LORA_TARGETS = ("query", "value")
    ALL_PROJECTIONS = ("query", "key", "value", "intermediate.dense", "output.dense")
    BLOCK_OUTPUTS = ("output.dense",)

    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        """The row of the position embeddings that an example's first token takes. The earlier rows go unused."""
        return 0

    @property
    def sizes(self) -> Sizes:
        positions = self.max_position_embeddings - self.first_position
        return Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, positions)

    def parameter_name(self, stored_name: str) -> str:
        """Also reads the names that a norm's weight and bias have in the first BERT models' files."""
        name = super().parameter_name(stored_name)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class BertEmbeddings(nnx.Module):
    """The normalised sum of a token's embedding, its position's, and that of its token type."""

    def __init__(self, architecture: BertLikeArchitecture) -> None:
        width = architecture.hidden_size
        self.word_embeddings = Embedding(architecture.vocab_size, width, INIT_STD)
        self.position_embeddings = Embedding(architecture.max_position_embeddings, width, INIT_STD)
        self.token_type_embeddings = Embedding(architecture.type_vocab_size, width, INIT_STD)
        self.LayerNorm = LayerNorm(width, architecture.layer_norm_eps)
        self.first_position = architecture.first_position
        self.last_token_type = architecture.type_vocab_size - 1

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        ids_S, types_S = split_token_types(tokens_S)
        x_SxD = self.word_embeddings(ids_S) + self.token_type_embeddings(jnp.minimum(types_S, self.last_token_type))
        return self.LayerNorm(x_SxD + self.position_embeddings(positions_S + self.first_position))


class BertOutput(nnx.Module):
    """The end of each half of a block: it projects to the model's width, adds the residual, and normalises."""

    def __init__(self, inputs: int, architecture: BertLikeArchitecture) -> None:
        self.dense = Linear(inputs, architecture.hidden_size)
        self.LayerNorm = LayerNorm(architecture.hidden_size, architecture.layer_norm_eps)

    def __call__(self, x_SxI: jax.Array, residual_SxD: jax.Array) -> jax.Array:
        return self.LayerNorm(residual_SxD + self.dense(x_SxI))


class BertBlock(nnx.Module):
    """Attention and then a feed-forward network. The dicts give the parameters transformers' nested names."""

    def __init__(self, architecture: BertLikeArchitecture) -> None:
        width, inner_width = architecture.hidden_size, architecture.intermediate_size
        projections = nnx.Dict({name: Linear(width, width) for name in ("query", "key", "value")})
        self.attention: Any = nnx.Dict({"self": projections, "output": BertOutput(width, architecture)})
        self.intermediate = nnx.Dict(dense=Linear(width, inner_width))
        self.output = BertOutput(inner_width, architecture)
        self.heads = architecture.num_attention_heads

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = (self.attention["self"][name] for name in ("query", "key", "value"))
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), self.heads, -1) for project in projections)
        mixed_SxD = attend(queries, keys, values).reshape(x_SxD.shape)
        x_SxD = self.attention["output"](mixed_SxD, x_SxD)
        gelu = recomputed(functools.partial(jax.nn.gelu, approximate=False))
        return self.output(gelu(self.intermediate["dense"](x_SxD)), x_SxD)


class BertEncoder(Classifier):
    """The embeddings and the blocks. A family adds the head, which reads the output at an example's first token."""

    def __init__(self, architecture: BertLikeArchitecture) -> None:
        blocks = [BertBlock(architecture) for _ in range(architecture.num_hidden_layers)]
        self.embeddings = BertEmbeddings(architecture)
        self.encoder = nnx.Dict(layer=nnx.List(blocks))

    def token_outputs(
        self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking
    ) -> jax.Array:
        """Returns the last block's output at each token."""
        return run_blocks(list(self.encoder["layer"]), self.embeddings(tokens_S, positions_S), attend, stacking)

    def pooled(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        return at_first_tokens(self.token_outputs(tokens_S, positions_S, attend, stacking), positions_S)
