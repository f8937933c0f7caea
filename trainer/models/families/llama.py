"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Literal

from trainer.models.families.llama_blocks import Biases, DecoderArchitecture


class LlamaArchitecture(DecoderArchitecture):
    """A Llama model's config.json."""

    TRANSFORMERS_CLASS = "LlamaForCausalLM"
    EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"

    model_type: Literal["llama"] = "llama"
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias, self.mlp_bias)
