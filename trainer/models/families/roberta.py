"""RoBERTa and XLM-RoBERTa with a classification head. They differ from BERT in their positions and the head's names."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import NonNegativeInt

from trainer.models.families.bert_blocks import BertEncoder, BertLikeArchitecture
from trainer.models.layers import Attend, Linear
from trainer.models.stacking import Stacking


class _RobertaLikeArchitecture(BertLikeArchitecture):
    """All but the name of the family, since the two compute the same."""

    PREFIX = "roberta."
    HEAD_INPUT_LAYER = "classifier.dense"
    LABEL_LAYER = "classifier.out_proj."

    pad_token_id: NonNegativeInt = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    @property
    def head_modules(self) -> tuple[str, ...]:
        return ("classifier",)

    def build(self) -> "Roberta":
        return Roberta(self)


class RobertaArchitecture(_RobertaLikeArchitecture):
    """RoBERTa's config.json."""

    TRANSFORMERS_CLASS = "RobertaForSequenceClassification"
    EXAMPLE = "FacebookAI/roberta-base"

    model_type: Literal["roberta"] = "roberta"


class XlmRobertaArchitecture(_RobertaLikeArchitecture):
    """The config.json of XLM-RoBERTa, which reads a hundred languages."""

    TRANSFORMERS_CLASS = "XLMRobertaForSequenceClassification"
    EXAMPLE = "FacebookAI/xlm-roberta-base"

    model_type: Literal["xlm-roberta"] = "xlm-roberta"


class Roberta(BertEncoder):
    """The whole model. Both layers of its head are in `classifier`."""

    def __init__(self, architecture: _RobertaLikeArchitecture) -> None:
        super().__init__(architecture)
        width = architecture.hidden_size
        self.classifier = nnx.Dict(dense=Linear(width, width), out_proj=Linear(width, len(architecture.labels)))

    def __call__(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        return jnp.tanh(self.classifier["dense"](self.pooled(tokens_S, positions_S, attend, stacking)))

    @property
    def label_layer(self) -> Linear:
        return self.classifier["out_proj"]
