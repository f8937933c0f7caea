"""Mistral: Llama with an optional sliding window on every layer."""

from typing import Literal

from pydantic import PositiveInt

from trainer.models.families.llama_blocks import DecoderArchitecture
from trainer.models.families.rotary import LayerAttention


class MistralArchitecture(DecoderArchitecture):
    """A Mistral model's config.json."""

    TRANSFORMERS_CLASS = "MistralForCausalLM"
    EXAMPLE = "mistralai/Mistral-7B-Instruct-v0.3"

    model_type: Literal["mistral"] = "mistral"
    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    hidden_act: Literal["silu"] = "silu"
    sliding_window: PositiveInt | None = 4096
    # With this key, transformers takes the model for another family.
    layer_types: None = None

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        return (LayerAttention(self.rope_parameters, self.sliding_window),) * self.num_hidden_layers
