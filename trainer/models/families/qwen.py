"""Qwen2, which Qwen2.5 also is, and Qwen3. Both are Llama with an optional sliding window on the later layers."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from trainer.models.families.llama_blocks import Biases, OptionalWindowArchitecture
from trainer.models.families.rotary import LayerAttention


class _QwenArchitecture(OptionalWindowArchitecture):
    """What the two generations share."""

    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    hidden_act: Literal["silu"] = "silu"
    sliding_window: PositiveInt | None = 4096
    # Despite its name, the number of layers before the first with a window. `layer_types` overrides it.
    max_window_layers: NonNegativeInt = 28

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        return tuple(
            LayerAttention(self.rope_parameters, self.window_of(layer, layer >= self.max_window_layers))
            for layer in range(self.num_hidden_layers)
        )


class Qwen2Architecture(_QwenArchitecture):
    """A Qwen2 model's config.json. Its queries, keys and values have biases."""

    TRANSFORMERS_CLASS = "Qwen2ForCausalLM"
    EXAMPLE = "Qwen/Qwen2.5-0.5B-Instruct"

    model_type: Literal["qwen2"] = "qwen2"

    @property
    def biases(self) -> Biases:
        return Biases(queries_keys_values=True)


class Qwen3Architecture(_QwenArchitecture):
    """A Qwen3 model's config.json. It normalises each head's queries and keys."""

    TRANSFORMERS_CLASS = "Qwen3ForCausalLM"
    EXAMPLE = "Qwen/Qwen3-0.6B"
    NORMALISES_HEADS = True

    model_type: Literal["qwen3"] = "qwen3"
    head_dim: PositiveInt = 128
    attention_bias: bool = False

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias)
