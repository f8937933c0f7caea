"""BERT with a classification head. Many small sentence encoders, such as MiniLM, are BERT models too."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import NonNegativeInt

from trainer.models.families.bert_blocks import BertEncoder, BertLikeArchitecture
from trainer.models.layers import Attend, Linear
from trainer.models.stacking import Stacking


class BertArchitecture(BertLikeArchitecture):
    """BERT's config.json."""

    TRANSFORMERS_CLASS = "BertForSequenceClassification"
    EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"
    PREFIX = "bert."
    HEAD_INPUT_LAYER = "pooler.dense"
    LABEL_LAYER = "classifier."

    model_type: Literal["bert"] = "bert"
    pad_token_id: NonNegativeInt | None = 0

    @property
    def head_modules(self) -> tuple[str, ...]:
        return "pooler", "classifier"

    def build(self) -> "Bert":
        return Bert(self)


class Bert(BertEncoder):
    """The whole model. Its head is `pooler` and then `classifier`."""

    def __init__(self, architecture: BertArchitecture) -> None:
        super().__init__(architecture)
        width = architecture.hidden_size
        self.pooler = nnx.Dict(dense=Linear(width, width))
        self.classifier = Linear(width, len(architecture.labels))

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        return jnp.tanh(self.pooler["dense"](self.pooled(tokens_S, positions_S, attend, stacking)))

    @property
    def label_layer(self) -> Linear:
        return self.classifier
