"""GPT-2, in all its sizes. Fields and attributes have transformers' names."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import PositiveFloat, PositiveInt, model_validator

from trainer.models import family
from trainer.models.layers import INIT_STD, Attend, Embedding, LayerNorm, Linear, recomputed


class Gpt2Architecture(family.Architecture):
    """GPT-2's config.json. The defaults are those of its smallest size."""

    TRANSFORMERS_CLASS = "GPT2LMHeadModel"
    EXAMPLE = "distilbert/distilgpt2"
    PREFIX = "transformer."
    TOKEN_EMBEDDINGS = "wte.weight"
    BLOCKS = "h"
    LORA_TARGETS = ("c_attn",)
    ALL_PROJECTIONS = ("c_attn", "c_proj", "c_fc")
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
    def _check_heads_divide_width(self) -> Self:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd is not a multiple of n_head")
        return self

    @property
    def sizes(self) -> family.Sizes:
        return family.Sizes(self.n_layer, self.n_embd, self.n_head, self.n_positions)

    def build(self) -> "Gpt2":
        return Gpt2(self)

    def for_transformers(self) -> dict[str, Any]:
        """Adds `n_ctx`, an older name for the positions, which llama.cpp's converter needs."""
        return super().for_transformers() | {"n_ctx": self.n_positions}


def _residual_std(architecture: Gpt2Architecture) -> float:
    """Returns the smaller initial scale of the projections that add to the residual stream, two in each block."""
    return INIT_STD / (2 * architecture.n_layer) ** 0.5


class Gpt2Attention(nnx.Module):
    """Multi-head attention, with one projection for the queries, keys and values together."""

    def __init__(self, architecture: Gpt2Architecture) -> None:
        width = architecture.n_embd
        self.c_attn = Linear(width, 3 * width, inputs_first=True)
        self.c_proj = Linear(width, width, _residual_std(architecture), inputs_first=True)
        self.heads = architecture.n_head

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        parts = jnp.split(self.c_attn(x_SxD), 3, axis=-1)
        queries, keys, values = (part.reshape(len(x_SxD), self.heads, -1) for part in parts)
        return self.c_proj(attend(queries, keys, values).reshape(x_SxD.shape))


class Gpt2FeedForward(nnx.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, architecture: Gpt2Architecture) -> None:
        width = architecture.n_embd
        inner_width = architecture.n_inner or 4 * width
        self.c_fc = Linear(width, inner_width, inputs_first=True)
        self.c_proj = Linear(inner_width, width, _residual_std(architecture), inputs_first=True)
        self.approximate_gelu = architecture.activation_function != "gelu"

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        gelu = recomputed(functools.partial(jax.nn.gelu, approximate=self.approximate_gelu))
        return self.c_proj(gelu(self.c_fc(x_SxD)))


class Gpt2Block(nnx.Module):
    """Attention and then a feed-forward network. Each reads a normalised input, and adds to the residual stream."""

    def __init__(self, architecture: Gpt2Architecture) -> None:
        self.ln_1 = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)
        self.attn = Gpt2Attention(architecture)
        self.ln_2 = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)
        self.mlp = Gpt2FeedForward(architecture)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        x_SxD += self.attn(self.ln_1(x_SxD), attend)
        return x_SxD + self.mlp(self.ln_2(x_SxD))


class Gpt2(family.LanguageModel):
    """The whole model: token embeddings `wte`, which are also the output layer, positions `wpe` and blocks `h`."""

    def __init__(self, architecture: Gpt2Architecture) -> None:
        self.wte = Embedding(architecture.vocab_size, architecture.n_embd, INIT_STD, tied=True)
        self.wpe = Embedding(architecture.n_positions, architecture.n_embd, INIT_STD / 2)
        self.h = nnx.List([Gpt2Block(architecture) for _ in range(architecture.n_layer)])
        self.ln_f = LayerNorm(architecture.n_embd, architecture.layer_norm_epsilon)

    def embed(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        return self.wte(tokens_S) + self.wpe(positions_S)

    @property
    def blocks(self) -> list[Any]:
        return list(self.h)

    def final_norm(self, x_SxD: jax.Array) -> jax.Array:
        return self.ln_f(x_SxD)

    @property
    def output_matrix(self) -> Any:
        return self.wte.weight.get_value()
