"""SmolLM3: Llama without the rotation in every fourth layer. Those layers may have a sliding window instead."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from trainer.models.families.llama_blocks import Biases, OptionalWindowArchitecture
from trainer.models.families.rotary import LayerAttention


class SmolLm3Architecture(OptionalWindowArchitecture):
    """A SmolLM3 model's config.json."""

    TRANSFORMERS_CLASS = "SmolLM3ForCausalLM"
    EXAMPLE = "HuggingFaceTB/SmolLM3-3B"
    DEFAULT_ROPE_THETA = 2e6

    model_type: Literal["smollm3"] = "smollm3"
    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 4
    pad_token_id: NonNegativeInt | None = 128004
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    # Despite its name, 1 means that the layer does rotate. It overrides the interval.
    no_rope_layers: tuple[Literal[0, 1], ...] | None = None
    no_rope_layer_interval: PositiveInt = 4

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers does not have an entry for each layer")
        return self

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias, self.mlp_bias)

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        return tuple(map(self._attention_of, range(self.num_hidden_layers)))

    def _attention_of(self, layer: int) -> LayerAttention:
        rotates = self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        return LayerAttention(self.rope_parameters if rotates else None, self.window_of(layer, not rotates))
