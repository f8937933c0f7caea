"""What Llama shares with its descendants: rotary positions, grouped-query attention, RMSNorm and a gated network.

A family overrides the parts of `DecoderArchitecture` in which it differs. Names are those of transformers.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import nnx
from pydantic import PositiveFloat, PositiveInt, model_validator

from trainer.models.families.rotary import (
    LayerAttention,
    LayerType,
    Rope,
    attends_by_layer,
    check_layer_types,
    gather_rope,
)
from trainer.models.family import Architecture, LanguageModel, Sizes
from trainer.models.layers import INIT_STD, Attend, Embedding, Linear, RmsNorm, recomputed


class Biases(NamedTuple):
    """Which of a block's projections have a bias."""

    queries_keys_values: bool = False
    attention_output: bool = False
    feed_forward: bool = False


class DecoderArchitecture(Architecture):
    """The keys of config.json that these families share."""

    PREFIX = "model."
    TOKEN_EMBEDDINGS = "embed_tokens.weight"
    BLOCKS = "layers"
    LORA_TARGETS = ("q_proj", "v_proj")
    ALL_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    BLOCK_OUTPUTS = ("o_proj", "down_proj")
    # The base of the rotation, if config.json gives none.
    DEFAULT_ROPE_THETA: ClassVar[float] = 10000.0
    # Whether each head's queries and keys are normalised before they are rotated.
    NORMALISES_HEADS: ClassVar[bool] = False

    max_position_embeddings: PositiveInt = 2048
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: Rope
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Accepts the older form too: before version 5, transformers had `rope_theta` and `rope_scaling` instead."""
        theta = config.get("rope_theta", cls.DEFAULT_ROPE_THETA)
        rope = gather_rope(theta, config.get("rope_scaling") or config.get("rope_parameters"))
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_key_value_heads and self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_width % 2 or not self.head_width:
            raise ValueError("a head's width must be even, since its entries rotate in pairs")
        return self

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, self.max_position_embeddings)

    @property
    def head_width(self) -> int:
        """The width of one attention head. Unless `head_dim` sets it, the heads share the model's width."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def biases(self) -> Biases:
        """Which projections have a bias."""
        return Biases()

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        """Each layer's rotation and window."""
        return (LayerAttention(self.rope_parameters),) * self.num_hidden_layers

    def norm(self, width: int) -> RmsNorm:
        """Returns a new normalisation layer."""
        return RmsNorm(width, self.rms_norm_eps)

    def block(self) -> "LlamaBlock":
        """Returns a new block."""
        return LlamaBlock(self)

    def build(self) -> "Llama":
        return Llama(self)

    def for_transformers(self) -> dict[str, Any]:
        config = super().for_transformers()
        del config["rope_parameters"]
        return config | self.rope_parameters.in_older_form()


class OptionalWindowArchitecture(DecoderArchitecture):
    """A decoder whose config.json may switch on a sliding window for some of its layers."""

    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    # Which layers have the window. Without it, the family's own rule decides.
    layer_types: tuple[LayerType, ...] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None:
            check_layer_types(self.layer_types, self.num_hidden_layers, self._window)
        return self

    @property
    def _window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def window_of(self, layer: int, slides_by_default: bool) -> int | None:
        """Returns a layer's window, or None if it sees its whole example."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else slides_by_default
        return self._window if slides else None


class LlamaAttention(nnx.Module):
    """Grouped-query attention, in which several query heads may share one head of keys and values."""

    def __init__(self, architecture: DecoderArchitecture) -> None:
        self.head_width = architecture.head_width
        width, biases = architecture.hidden_size, architecture.biases
        query_width = architecture.num_attention_heads * self.head_width
        key_width = (architecture.num_key_value_heads or architecture.num_attention_heads) * self.head_width
        self.q_proj = Linear(width, query_width, bias=biases.queries_keys_values)
        self.k_proj = Linear(width, key_width, bias=biases.queries_keys_values)
        self.v_proj = Linear(width, key_width, bias=biases.queries_keys_values)
        self.o_proj = Linear(query_width, width, bias=biases.attention_output)
        self.q_norm = nnx.data(architecture.norm(self.head_width) if architecture.NORMALISES_HEADS else None)
        self.k_norm = nnx.data(architecture.norm(self.head_width) if architecture.NORMALISES_HEADS else None)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, keys, values = (project(x_SxD).reshape(len(x_SxD), -1, self.head_width) for project in projections)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        return self.o_proj(attend(queries, keys, values).reshape(len(x_SxD), -1))


class LlamaFeedForward(nnx.Module):
    """A gated feed-forward network, which with Llama's own `activation` is SwiGLU."""

    def __init__(self, architecture: DecoderArchitecture, activation: Callable[[jax.Array], jax.Array]) -> None:
        width, inner_width = architecture.hidden_size, architecture.intermediate_size
        bias = architecture.biases.feed_forward
        self.gate_proj = Linear(width, inner_width, bias=bias)
        self.up_proj = Linear(width, inner_width, bias=bias)
        self.down_proj = Linear(inner_width, width, bias=bias)
        self.activation = activation

    def __call__(self, x_SxD: jax.Array) -> jax.Array:
        apply_gate = recomputed(lambda gate, value: self.activation(gate) * value)
        return self.down_proj(apply_gate(self.gate_proj(x_SxD), self.up_proj(x_SxD)))


class LlamaBlock(nnx.Module):
    """Attention and then a feed-forward network. Each reads a normalised input, and adds to the residual stream."""

    def __init__(
        self, architecture: DecoderArchitecture, activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    ) -> None:
        self.input_layernorm = architecture.norm(architecture.hidden_size)
        self.self_attn = LlamaAttention(architecture)
        self.post_attention_layernorm = architecture.norm(architecture.hidden_size)
        self.mlp = LlamaFeedForward(architecture, activation)

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        x_SxD += self.self_attn(self.input_layernorm(x_SxD), attend)
        return x_SxD + self.mlp(self.post_attention_layernorm(x_SxD))


class Llama(LanguageModel):
    """The whole model. Its output layer is `lm_head`, or the token embeddings if they are tied."""

    def __init__(self, architecture: DecoderArchitecture) -> None:
        width = architecture.hidden_size
        tied = architecture.tie_word_embeddings
        self.embed_tokens = Embedding(architecture.vocab_size, width, INIT_STD, tied)
        self.layers = nnx.List([architecture.block() for _ in range(architecture.num_hidden_layers)])
        self.norm = architecture.norm(width)
        self.lm_head = nnx.data(None if tied else Linear(width, architecture.vocab_size, bias=False))
        self.attention_by_layer = nnx.static(architecture.attention_by_layer)
        self.head_width = architecture.head_width

    def embed(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        return self.embed_tokens(tokens_S)

    @property
    def blocks(self) -> list[Any]:
        return list(self.layers)

    def attends(self, attend: Attend, positions_S: jax.Array) -> list[Attend]:
        return attends_by_layer(attend, positions_S, self.head_width, self.attention_by_layer)

    def final_norm(self, x_SxD: jax.Array) -> jax.Array:
        return self.norm(x_SxD)

    @property
    def output_matrix(self) -> Any:
        output_layer = self.embed_tokens if self.lm_head is None else self.lm_head
        return output_layer.weight.get_value()
