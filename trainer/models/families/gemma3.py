"""Gemma 3's text models: Llama with four norms a block, and five windowed layers to each that sees everything."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainer.models.families.llama_blocks import Biases, DecoderArchitecture, Llama, LlamaBlock
from trainer.models.families.rotary import LayerAttention, LayerType, Rope, check_layer_types, rope_of_layer_type
from trainer.models.layers import Attend, RmsNorm, divide_by_root_mean_square, parameter


class Gemma3Architecture(DecoderArchitecture):
    """A Gemma 3 text model's config.json. `rope_parameters` is for its full layers, and `local_rope` for the others."""

    TRANSFORMERS_CLASS = "Gemma3ForCausalLM"
    EXAMPLE = "google/gemma-3-1b-it"
    NORMALISES_HEADS = True

    model_type: Literal["gemma3_text"] = "gemma3_text"
    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    pad_token_id: NonNegativeInt | None = 0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveInt = 256
    local_rope: Rope
    sliding_window: PositiveInt = 4096
    # Every nth layer is a full one. `layer_types` overrides it.
    sliding_window_pattern: PositiveInt = 6
    layer_types: tuple[LayerType, ...] | None = None
    final_logit_softcapping: PositiveFloat | None = None
    # Transformers reads this key and does not apply it, so neither do we. A release passes it on.
    attn_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        if "local_rope" in config:  # These are our own fields, validated a second time.
            return config
        full = rope_of_layer_type(config, "full_attention", config.get("rope_theta", 1e6), config.get("rope_scaling"))
        local = rope_of_layer_type(config, "sliding_attention", config.get("rope_local_base_freq", 1e4))
        return config | {"rope_parameters": full, "local_rope": local}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types is not None:
            check_layer_types(self.layer_types, self.num_hidden_layers, self.sliding_window)
        if self.local_rope.rope_type != "default":
            raise ValueError("only the full layers may have a scaled rotation")
        return self

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias)

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        local, full = LayerAttention(self.local_rope, self.sliding_window), LayerAttention(self.rope_parameters)
        if self.layer_types:
            return tuple(full if layer_type == "full_attention" else local for layer_type in self.layer_types)
        numbers = range(1, self.num_hidden_layers + 1)
        return tuple(local if number % self.sliding_window_pattern else full for number in numbers)

    def norm(self, width: int) -> RmsNorm:
        return GemmaNorm(width, self.rms_norm_eps)

    def block(self) -> "GemmaBlock":
        return GemmaBlock(self)

    def build(self) -> "Gemma":
        return Gemma(self)

    def for_transformers(self) -> dict[str, Any]:
        config = super().for_transformers()
        del config["local_rope"]
        return config | self.local_rope.in_older_form("rope_local_base_freq")


class GemmaNorm(RmsNorm):
    """RMS normalisation that multiplies by 1 + its weight, in float32."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(width, epsilon)
        self.weight = parameter((width,))

    def _normalise(self, x_SxD: jax.Array) -> jax.Array:
        normalised_SxD = divide_by_root_mean_square(x_SxD.astype(jnp.float32), self.epsilon)
        return (normalised_SxD * (1 + self.weight.get_value().astype(jnp.float32))).astype(x_SxD.dtype)


class GemmaBlock(LlamaBlock):
    """Llama's block with a GELU gate, in which each half has its output normalised as well as its input."""

    def __init__(self, architecture: Gemma3Architecture) -> None:
        super().__init__(architecture, jax.nn.gelu)
        self.pre_feedforward_layernorm = architecture.norm(architecture.hidden_size)
        self.post_feedforward_layernorm = architecture.norm(architecture.hidden_size)
        # `Attend` divides the scores by √(head width), and Gemma by √query_pre_attn_scalar.
        self.query_scale = (architecture.head_width / architecture.query_pre_attn_scalar) ** 0.5

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        def attend_scaled(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            return attend(queries * self.query_scale, keys, values)

        x_SxD += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x_SxD), attend_scaled))
        return x_SxD + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x_SxD)))


class Gemma(Llama):
    """The whole model. It scales its embeddings by √width on the way in, but not as the output layer."""

    def __init__(self, architecture: Gemma3Architecture) -> None:
        super().__init__(architecture)
        self.embedding_scale = architecture.hidden_size**0.5
        self.logit_cap = architecture.final_logit_softcapping

    def embed(self, tokens_S: jax.Array, positions_S: jax.Array) -> jax.Array:
        return self.embed_tokens(tokens_S) * self.embedding_scale
