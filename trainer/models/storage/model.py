"""A model as its folder holds it, and the hashes by which it is recognised."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from trainer.models.family import Architecture, Weights
from trainer.models.lazy_tensor import Tensor, derived, pieces
from trainer.models.storage.peft_adapter import PeftAdapter
from trainer.models.tokenizer import Tokenizer

# The name of a language model's output layer, if it is not tied to the token embeddings.
OUTPUT_LAYER = "lm_head.weight"
# A key in a release's config that holds the task's kind, so that `generate` knows whether a prompt is a chat's turn.
TASK_MARK = "usertune_task"
# Another holds the labels that a language model was trained to write to.
LABELS_MARK = "usertune_text_labels"


class Adaptation(NamedTuple):
    """The two parts of a model that was read from a PEFT adapter's folder."""

    base: "Model"
    adapter: PeftAdapter


@dataclass(frozen=True)
class Model:
    """All that a model's folder holds: its architecture, its tokenizer and its weights.

    Matrices keep the dtype that they are stored in, and those of a large model are `LazyTensor`s. Vectors are float32,
    which makes `Network.bind` compute in float32.
    """

    architecture: Architecture
    tokenizer: Tokenizer
    weights: Weights
    # The weights of a new classification head. They are computed from the others, with this machine's rounding, so
    # the digest leaves them out.
    derived_names: frozenset[str] = frozenset()
    # The dtype that most of the model is stored in.
    dtype: str = "float32"
    # The publisher's defaults for generating, and the padding token's id.
    generation: Mapping[str, Any] = field(default_factory=dict)
    # What usertune wrote into the folder's config, if it is a release.
    notes: Mapping[str, Any] = field(default_factory=dict)
    # If this is set, `weights` have the adapter merged in.
    adaptation: Adaptation | None = None

    def digest(self) -> str:
        """Returns a SHA-256 hash of the contents, rather than of the files, whose bytes change with the libraries."""
        settings: list[Any] = [self.architecture.model_dump(exclude_defaults=True), self.tokenizer.fingerprint()]
        weights = self.weights
        if self.adaptation:
            # Merging is subject to this machine's rounding, so the parts are hashed instead.
            base, adapter = self.adaptation
            weights = base.weights | adapter.replaced
            for module, update in adapter.updates.items():
                weights |= {f"{module}.lora.down": update.down_IxR, f"{module}.lora.up": update.up_RxO}
            settings.append({module: update.scale for module, update in adapter.updates.items()})
        return _hash_of(settings, (weights[name] for name in sorted(weights.keys() - self.derived_names)))

    def digest_as_base(self) -> str:
        """Returns a hash of all that an adapter relies on. It brings its own tokenizer, labels and head."""
        settings = self.architecture.model_dump(exclude_defaults=True, exclude={"id2label"})
        names = [name for name in sorted(self.weights) if not self.architecture.is_in_head(name)]
        return _hash_of([settings], (self.weights[name] for name in names))

    def rounded_to(self, dtype: str) -> "Model":
        """Returns the model as it would be read back after it was written in `dtype`."""

        def rounded(weight: Tensor) -> Tensor:
            if dtype in ("float32", weight.dtype.name):
                return weight
            held_as = jnp.dtype(dtype if len(weight.shape) > 1 else "float32")
            return derived(weight, lambda values: values.astype(jnp.dtype(dtype)).astype(held_as, copy=False), held_as)

        return replace(self, weights={name: rounded(weight) for name, weight in self.weights.items()})


def _hash_of(settings: list[Any], tensors: Iterable[Tensor]) -> str:
    """Returns the hash of some JSON data and of the tensors' values in float32, whatever dtype holds them."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for tensor in tensors:
        for piece in pieces(tensor, np.float32):
            digest.update(np.ascontiguousarray(piece).data)
    return digest.hexdigest()
