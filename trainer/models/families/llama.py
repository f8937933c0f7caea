"""The Llama family: rotary positions, grouped-query attention, RMSNorm and a gated feed-forward network.

Fields and attributes have transformers' names.
"""

from typing import Any, Literal, Self

import jax
import numpy as np
from flax import nnx
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from trainer.models.attention import with_rotary_positions
from trainer.models.family import Architecture, Sizes, Transformer
from trainer.models.layers import INIT_STD, Attend, Embedding, Linear, RmsNorm, recomputed
from trainer.models.stacking import Stacking, run_blocks


class Rope(BaseModel):
    """The settings of rotary position embeddings (RoPE). The last four apply only to the type "llama3"."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    def frequencies(self, head_width: int) -> np.ndarray:
        """Returns the angle by which each pair of a head's entries rotates from one position to the next.

        To lengthen its context, Llama 3 slows the pairs that made few full turns over its original context.
        """
        unscaled = self.rope_theta ** -(np.arange(0, head_width, 2) / head_width)
        if self.rope_type == "default":
            return unscaled
        original_context = self.original_max_position_embeddings or 8192
        few_turns = self.low_freq_factor or 1
        many_turns = self.high_freq_factor or 4
        slowdown = self.factor or 8
        turns = unscaled * original_context / (2 * np.pi)
        return unscaled * np.interp(turns, [few_turns, many_turns], [1 / slowdown, 1])


class LlamaArchitecture(Architecture):
    """A Llama model's config.json."""

    TRANSFORMERS_CLASS = "LlamaForCausalLM"
    PREFIX = "model."
    TOKEN_EMBEDDINGS = "embed_tokens.weight"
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
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Accepts the older form too: before version 5, transformers had `rope_theta` and `rope_scaling` instead."""
        rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_heads_form_groups(self) -> Self:
        if self.num_key_value_heads and self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, self.max_position_embeddings)

    @property
    def head_width(self) -> int:
        """The width of one attention head. Unless `head_dim` sets it, the heads share the model's width."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def build(self) -> "Llama":
        return Llama(self)

    def for_transformers(self) -> dict[str, Any]:
        """Returns the settings for config.json, with the rotary ones in the older form, which every version reads."""
        config = super().for_transformers()
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] != "default":
            config["rope_scaling"] = rope
        return config


class LlamaAttention(nnx.Module):
    """Grouped-query attention, in which several query heads may share one head of keys and values."""

    def __init__(self, architecture: LlamaArchitecture) -> None:
        self.head_width = architecture.head_width
        width = architecture.hidden_size
        bias = architecture.attention_bias
        query_heads = architecture.num_attention_heads
        key_heads = architecture.num_key_value_heads or query_heads
        self.q_proj = Linear(width, query_heads * self.head_width, bias=bias)
        self.k_proj = Linear(width, key_heads * self.head_width, bias=bias)
        self.v_proj = Linear(width, key_heads * self.head_width, bias=bias)
        self.o_proj = Linear(query_heads * self.head_width, width, bias=bias)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), -1, self.head_width) for project in projections)
        return self.o_proj(attend(queries, keys, values).reshape(len(x_SxD), -1))


class LlamaFeedForward(nnx.Module):
    """A gated feed-forward network (SwiGLU)."""

    def __init__(self, architecture: LlamaArchitecture) -> None:
        width, inner_width = architecture.hidden_size, architecture.intermediate_size
        self.gate_proj = Linear(width, inner_width, bias=architecture.mlp_bias)
        self.up_proj = Linear(width, inner_width, bias=architecture.mlp_bias)
        self.down_proj = Linear(inner_width, width, bias=architecture.mlp_bias)

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        apply_gate = recomputed(lambda gate, value: jax.nn.silu(gate) * value)
        return self.down_proj(apply_gate(self.gate_proj(x_SxD), self.up_proj(x_SxD)))


class LlamaBlock(nnx.Module):
    """Attention and then a feed-forward network. Each reads a normalised input, and adds to the residual stream."""

    def __init__(self, architecture: LlamaArchitecture) -> None:
        self.input_layernorm = RmsNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.self_attn = LlamaAttention(architecture)
        self.post_attention_layernorm = RmsNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.mlp = LlamaFeedForward(architecture)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        x_SxD += self.self_attn(self.input_layernorm(x_SxD), attend)
        return x_SxD + self.mlp(self.post_attention_layernorm(x_SxD))


class Llama(Transformer):
    """The whole model. Its output layer is `lm_head`, or the token embeddings if they are tied."""

    def __init__(self, architecture: LlamaArchitecture) -> None:
        width = architecture.hidden_size
        tied = architecture.tie_word_embeddings
        self.embed_tokens = Embedding(architecture.vocab_size, width, INIT_STD, tied)
        self.layers = nnx.List([LlamaBlock(architecture) for _ in range(architecture.num_hidden_layers)])
        self.norm = RmsNorm(width, architecture.rms_norm_eps)
        self.lm_head = nnx.data(None if tied else Linear(width, architecture.vocab_size, bias=False))
        self.rope = architecture.rope_parameters
        self.head_width = architecture.head_width

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        attend = with_rotary_positions(attend, positions_S, self.rope.frequencies(self.head_width))
        return self.norm(run_blocks(list(self.layers), self.embed_tokens(tokens_S), attend, stacking))

    @property
    def output_matrix(self) -> Any:
        output_layer = self.embed_tokens if self.lm_head is None else self.lm_head
        return output_layer.weight.get_value()
