"""ModernBERT with a classification head: rotary positions, a gated network, and two windowed layers in every three.

Fields and attributes have transformers' names.
"""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trainer.models.attention import visible_in_row
from trainer.models.encoded import split_token_types
from trainer.models.families import rotary
from trainer.models.families.encoder import Classifier, EncoderArchitecture, at_first_tokens
from trainer.models.families.rotary import LayerAttention, LayerType, Rope
from trainer.models.family import Sizes
from trainer.models.layers import INIT_STD, Attend, Embedding, LayerNorm, Linear, recomputed
from trainer.models.stacking import Stacking, run_blocks


class ModernBertArchitecture(EncoderArchitecture):
    """ModernBERT's config.json. Its full layers rotate by `global_rope`, and the windowed ones by `local_rope`."""

    TRANSFORMERS_CLASS = "ModernBertForSequenceClassification"
    EXAMPLE = "answerdotai/ModernBERT-base"
    PREFIX = "model."
    HEAD_INPUT_LAYER = "head.dense"
    LABEL_LAYER = "classifier."
    LORA_TARGETS = ("Wqkv",)
    ALL_PROJECTIONS = ("Wqkv", "Wi", "Wo")
    BLOCK_OUTPUTS = ("Wo",)

    model_type: Literal["modernbert"] = "modernbert"
    max_position_embeddings: PositiveInt = 8192
    intermediate_size: PositiveInt = 1152
    num_hidden_layers: PositiveInt = 22
    pad_token_id: NonNegativeInt | None = 50283
    cls_token_id: NonNegativeInt | None = 50281
    sep_token_id: NonNegativeInt | None = 50282
    hidden_activation: Literal["gelu"] = "gelu"
    norm_eps: PositiveFloat = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    global_rope: Rope
    local_rope: Rope
    # A windowed layer sees half this many tokens on either side.
    local_attention: PositiveInt = 128
    # The first layer and every nth after it are full ones. `layer_types` overrides it.
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: tuple[LayerType, ...] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu"] = "gelu"
    classifier_bias: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        def rope_of(layer_type: LayerType, theta: Any) -> Any:
            return rotary.rope_of_layer_type(config, layer_type, theta, config.get("rope_scaling"))

        global_rope = rope_of("full_attention", config.get("global_rope_theta", 160000.0))
        local_rope = rope_of("sliding_attention", config.get("local_rope_theta", 10000.0))
        return {"global_rope": global_rope, "local_rope": local_rope} | config

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types is not None:
            rotary.check_layer_types(self.layer_types, self.num_hidden_layers, self.local_attention)
        if {self.global_rope.rope_type, self.local_rope.rope_type} != {"default"}:
            raise ValueError("its rotation is scaled")
        return self

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.num_hidden_layers, self.hidden_size, self.num_attention_heads, self.max_position_embeddings)

    @property
    def head_modules(self) -> tuple[str, ...]:
        return "head", "classifier"

    @property
    def attention_by_layer(self) -> tuple[LayerAttention, ...]:
        """Each layer's rotation and window."""
        local, full = LayerAttention(self.local_rope, self.local_attention // 2 + 1), LayerAttention(self.global_rope)
        if self.layer_types:
            return tuple(full if layer_type == "full_attention" else local for layer_type in self.layer_types)
        numbers = range(self.num_hidden_layers)
        return tuple(local if number % self.global_attn_every_n_layers else full for number in numbers)

    def norm(self) -> LayerNorm:
        """Returns a new normalisation layer."""
        return LayerNorm(self.hidden_size, self.norm_eps, self.norm_bias)

    def build(self) -> "ModernBert":
        return ModernBert(self)

    def for_transformers(self) -> dict[str, Any]:
        config = super().for_transformers()
        del config["global_rope"], config["local_rope"]
        config |= self.global_rope.in_older_form("global_rope_theta")
        return config | self.local_rope.in_older_form("local_rope_theta")


class ModernBertBlock(nnx.Module):
    """Attention and then a gated network. The first block's attention has no norm, since the embeddings end in one."""

    def __init__(self, architecture: ModernBertArchitecture, is_first: bool) -> None:
        width, inner_width = architecture.hidden_size, architecture.intermediate_size
        self.attn_norm = nnx.data(None if is_first else architecture.norm())
        self.attn = nnx.Dict(
            Wqkv=Linear(width, 3 * width, bias=architecture.attention_bias),
            Wo=Linear(width, width, bias=architecture.attention_bias),
        )
        self.mlp_norm = architecture.norm()
        self.mlp = nnx.Dict(
            Wi=Linear(width, 2 * inner_width, bias=architecture.mlp_bias),
            Wo=Linear(inner_width, width, bias=architecture.mlp_bias),
        )
        self.heads = architecture.num_attention_heads

    def __call__(self, x_SxD: jax.Array, attend: Attend) -> jax.Array:
        parts = jnp.split(self.attn["Wqkv"](x_SxD if self.attn_norm is None else self.attn_norm(x_SxD)), 3, axis=-1)
        queries, keys, values = (part.reshape(len(x_SxD), self.heads, -1) for part in parts)
        x_SxD += self.attn["Wo"](attend(queries, keys, values).reshape(x_SxD.shape))
        return x_SxD + self.mlp["Wo"](recomputed(_apply_gate)(self.mlp["Wi"](self.mlp_norm(x_SxD))))


def _apply_gate(gate_and_value: jax.Array) -> jax.Array:
    gate, value = jnp.split(gate_and_value, 2, axis=-1)
    return jax.nn.gelu(gate, approximate=False) * value


class ModernBert(Classifier):
    """The whole model. Its head reads the output at an example's first token, or the mean over its tokens."""

    def __init__(self, architecture: ModernBertArchitecture) -> None:
        width = architecture.hidden_size
        blocks = [ModernBertBlock(architecture, number == 0) for number in range(architecture.num_hidden_layers)]
        table = Embedding(architecture.vocab_size, width, INIT_STD)
        self.embeddings: Any = nnx.Dict(tok_embeddings=table, norm=architecture.norm())
        self.layers = nnx.List(blocks)
        self.final_norm = architecture.norm()
        self.head: Any = nnx.Dict(
            dense=Linear(width, width, bias=architecture.classifier_bias), norm=architecture.norm()
        )
        self.classifier = Linear(width, len(architecture.labels))
        self.attention_by_layer = nnx.static(architecture.attention_by_layer)
        self.head_width = width // architecture.num_attention_heads
        self.pooling = architecture.classifier_pooling

    def pooled(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        ids_S, _ = split_token_types(tokens_S)
        x_SxD = self.embeddings["norm"](self.embeddings["tok_embeddings"](ids_S))
        blocks = list(self.layers)
        attends = rotary.attends_by_layer(attend, positions_S, self.head_width, self.attention_by_layer)
        # The first block runs apart, so that the others, which are alike, can be scanned.
        x_SxD = run_blocks(blocks[:1], x_SxD, attends[:1], stacking)
        x_SxD = self.final_norm(run_blocks(blocks[1:], x_SxD, attends[1:], stacking))
        if self.pooling == "cls":
            return at_first_tokens(x_SxD, positions_S)
        same_example_SxS = visible_in_row(positions_S, causal=False)
        sums_SxD = jnp.matmul(same_example_SxS.astype(x_SxD.dtype), x_SxD, preferred_element_type=jnp.float32)
        return (sums_SxD / same_example_SxS.sum(axis=1, keepdims=True)).astype(x_SxD.dtype)

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        hidden_SxD = self.head["dense"](self.pooled(tokens_S, positions_S, attend, stacking))
        return self.head["norm"](jax.nn.gelu(hidden_SxD, approximate=False))

    @property
    def label_layer(self) -> Linear:
        return self.classifier
