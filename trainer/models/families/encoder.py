"""What the encoders share: their labels, and a head of two layers that reads one vector for each example.

An example has one set of logits, which is repeated at each of its tokens. A classifier's outputs thus have the same
shape as a language model's, and the rest of the trainer treats the two alike.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import Field, PositiveInt, field_validator, model_validator

from trainer.models.family import Architecture, Transformer
from trainer.models.layers import Attend, Linear
from trainer.models.loss import Chunking, cross_entropy
from trainer.models.stacking import Stacking


class EncoderArchitecture(Architecture):
    """The keys of config.json that every encoder has."""

    # The name of the head's first layer, which `new_head` centres and scales.
    HEAD_INPUT_LAYER: ClassVar[str]

    hidden_size: PositiveInt = 768
    num_attention_heads: PositiveInt = 12
    # The default is what transformers assumes when config.json names no labels.
    id2label: tuple[str, ...] = Field(("LABEL_0", "LABEL_1"), min_length=2)

    @field_validator("id2label", mode="before")
    @classmethod
    def _list_labels_in_order(cls, labels: Any) -> Any:
        """Converts config.json's {"0": first label, "1": second label, ...} to a list.

        A head with one output gives a score, as a reranker's does. It is of no use here, so it counts as no head.
        """
        if not isinstance(labels, dict):
            return labels
        if len(labels) == 1:
            return cls.model_fields["id2label"].default
        return [labels.get(str(number)) for number in range(len(labels))]

    @model_validator(mode="after")
    def _check_heads_divide_width(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        return self.id2label

    def for_transformers(self) -> dict[str, Any]:
        id2label = dict(enumerate(self.labels))
        label2id = {label: number for number, label in id2label.items()}
        return super().for_transformers() | {"id2label": id2label, "label2id": label2id}


class Classifier(Transformer):
    """An encoder with its head. Calling it gives the input of `label_layer`."""

    @abstractmethod
    def pooled(self, tokens_S: jax.Array, positions_S: jax.Array, attend: Attend, stacking: Stacking) -> jax.Array:
        """Returns, at each token, the vector that stands for its whole example, which the head reads."""

    @property
    @abstractmethod
    def label_layer(self) -> Linear:
        """The head's last layer, which gives the labels' logits."""

    def logits(self, x_SxD: jax.Array) -> jax.Array:
        return self.label_layer(x_SxD).astype(jnp.float32)

    def loss(self, x_SxD: jax.Array, targets_S: jax.Array, loss_weights_S: jax.Array, chunking: Chunking) -> jax.Array:
        """Returns the weighted sum of the cross-entropies. There are few labels, so it needs no `chunking`."""
        return jnp.sum(loss_weights_S * cross_entropy(self.logits(x_SxD), targets_S))


def at_first_tokens(x_SxD: jax.Array, positions_S: jax.Array) -> jax.Array:
    """Returns, at each token, the vector of its example's first token."""
    return x_SxD[jnp.arange(len(positions_S)) - positions_S]
