"""GPT-2, in all its sizes."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveFloat, PositiveInt, model_validator

from trainer.models import family
from trainer.models.layers import DEVIATION, Attend, Embedding, LayerNorm, Linear, Stacking, recomputed, through_blocks


class Architecture(family.Architecture):
    TRANSFORMERS_CLASS = "GPT2LMHeadModel"
    PREFIX = "transformer."
    LORA_TARGETS = ("c_attn",)
    BLOCK_OUTPUTS = ("c_proj",)

    model_type: Literal["gpt2"] = "gpt2"
    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu"] = "gelu_new"
    tie_word_embeddings: Literal[True] = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd is not a multiple of n_head")
        return self

    @property
    def sizes(self) -> family.Sizes:
        return family.Sizes(self.n_layer, self.n_embd, self.n_head, self.n_positions)

    def build(self) -> "Gpt2":
        return Gpt2(self)


def _residual_deviation(architecture: Architecture) -> float:
    return DEVIATION / (2 * architecture.n_layer) ** 0.5


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        width = architecture.n_embd
        self.c_attn = Linear(width, 3 * width, inputs_first=True)
        self.c_proj = Linear(width, width, _residual_deviation(architecture), inputs_first=True)
        self.heads, self.layer = architecture.n_head, layer

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        parts = jnp.split(self.c_attn(x_SxD), 3, axis=-1)
        queries, keys, values = (part.reshape(len(x_SxD), self.heads, -1) for part in parts)
        return self.c_proj(attend(self.layer, queries, keys, values).reshape(x_SxD.shape))


class FeedForward(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        width = architecture.n_embd
        inner = architecture.n_inner or 4 * width
        self.c_fc = Linear(width, inner, inputs_first=True)
        self.c_proj = Linear(inner, width, _residual_deviation(architecture), inputs_first=True)
        self.approximate = architecture.activation_function != "gelu"

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        return self.c_proj(recomputed(functools.partial(jax.nn.gelu, approximate=self.approximate))(self.c_fc(x_SxD)))


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        self.ln_1 = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)
        self.attn = Attention(architecture, layer)
        self.ln_2 = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)
        self.mlp = FeedForward(architecture)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        x_SxD += self.attn(self.ln_1(x_SxD), attend)
        return x_SxD + self.mlp(self.ln_2(x_SxD))


class Gpt2(family.Transformer):
    def __init__(self, architecture: Architecture) -> None:
        self.wte = Embedding(architecture.vocab_size, architecture.n_embd, DEVIATION, tied=True)
        self.wpe = Embedding(architecture.n_positions, architecture.n_embd, DEVIATION / 2)
        self.h = nnx.List([Block(architecture, layer) for layer in range(architecture.n_layer)])
        self.ln_f = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        x_SxD = self.wte(tokens_S) + self.wpe(positions_S)
        return self.ln_f(through_blocks(list(self.h), x_SxD, attend, stacking))

    @property
    def output_table(self) -> Any:
        return self.wte.weight.get_value()
