"""The Llama family: rotary positions, grouped-query attention, RMSNorm and a gated feed-forward block."""

from typing import Any, Literal, Self

import jax
import numpy as np
from flax import nnx
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from trainer.models import family
from trainer.models.attention import with_rotary_positions
from trainer.models.layers import DEVIATION, Attend, Embedding, Linear, RmsNorm, Stacking, recomputed, through_blocks


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    def frequencies(self, head_width: int) -> np.ndarray:
        """Llama 3 slows those that turned few times over its first context length."""
        plain = self.rope_theta ** -(np.arange(0, head_width, 2) / head_width)
        if self.rope_type == "default":
            return plain
        turns = plain * (self.original_max_position_embeddings or 8192) / (2 * np.pi)
        limits = [self.low_freq_factor or 1, self.high_freq_factor or 4]
        return plain * np.interp(turns, limits, [1 / (self.factor or 8), 1])


class Architecture(family.Architecture):
    TRANSFORMERS_CLASS = "LlamaForCausalLM"
    PREFIX = "model."
    LORA_TARGETS = ("q_proj", "v_proj")
    BLOCK_OUTPUTS = ("o_proj", "down_proj")

    model_type: Literal["llama"] = "llama"
    max_position_embeddings: PositiveInt = 2048
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: Rope
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @model_validator(mode="before")
    @classmethod
    def _in_either_spelling(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Before version 5, transformers spread the rotary settings over two keys."""
        rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        return config | {"rope_parameters": {"rope_type": rope.get("type", "default")} | rope}

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def sizes(self) -> family.Sizes:
        heads = self.num_attention_heads
        return family.Sizes(self.num_hidden_layers, self.hidden_size, heads, self.max_position_embeddings)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def build(self) -> "Llama":
        return Llama(self)

    def for_transformers(self) -> dict[str, Any]:
        """In the older spelling, which every version reads."""
        config = super().for_transformers()
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        return config | ({} if rope["rope_type"] == "default" else {"rope_scaling": rope})


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        width, heads, bias = architecture.hidden_size, architecture.num_attention_heads, architecture.attention_bias
        self.head_width, self.layer = architecture.head_width, layer
        shared = (architecture.num_key_value_heads or heads) * self.head_width
        self.q_proj = Linear(width, heads * self.head_width, bias=bias)
        self.k_proj = Linear(width, shared, bias=bias)
        self.v_proj = Linear(width, shared, bias=bias)
        self.o_proj = Linear(heads * self.head_width, width, bias=bias)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), -1, self.head_width) for project in projections)
        return self.o_proj(attend(self.layer, queries, keys, values).reshape(len(x_SxD), -1))


class FeedForward(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        width, inner, bias = architecture.hidden_size, architecture.intermediate_size, architecture.mlp_bias
        self.gate_proj = Linear(width, inner, bias=bias)
        self.up_proj = Linear(width, inner, bias=bias)
        self.down_proj = Linear(inner, width, bias=bias)

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        gated = recomputed(lambda gate, value: jax.nn.silu(gate) * value)
        return self.down_proj(gated(self.gate_proj(x_SxD), self.up_proj(x_SxD)))


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, layer: int) -> None:
        self.input_layernorm = RmsNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.self_attn = Attention(architecture, layer)
        self.post_attention_layernorm = RmsNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.mlp = FeedForward(architecture)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        x_SxD += self.self_attn(self.input_layernorm(x_SxD), attend)
        return x_SxD + self.mlp(self.post_attention_layernorm(x_SxD))


class Llama(family.Transformer):
    def __init__(self, architecture: Architecture) -> None:
        entries, width, tied = architecture.vocab_size, architecture.hidden_size, architecture.tie_word_embeddings
        self.embed_tokens = Embedding(entries, width, DEVIATION, tied)
        self.layers = nnx.List([Block(architecture, layer) for layer in range(architecture.num_hidden_layers)])
        self.norm = RmsNorm(width, architecture.rms_norm_eps)
        self.lm_head = nnx.data(None if tied else Linear(width, entries, bias=False))
        self.rope, self.head_width = architecture.rope_parameters, architecture.head_width

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        attend = with_rotary_positions(attend, positions_S, self.rope.frequencies(self.head_width))
        return self.norm(through_blocks(list(self.layers), self.embed_tokens(tokens_S), attend, stacking))

    @property
    def output_table(self) -> Any:
        return (self.lm_head or self.embed_tokens).weight.get_value()
