"""Reads and writes models as transformers stores them: config.json, safetensors files and a tokenizer."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from pydantic import ValidationError
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import read_json, write_json
from trainer.models.families import parse_architecture
from trainer.models.family import CLASSIFIER_PREFIX, Architecture
from trainer.models.locate import ADAPTER_CONFIG
from trainer.models.network import Network
from trainer.models.new_head import initialise_head
from trainer.models.tokenizer import Tokenizer

# Ends the `model_type` of a model with adapters. Otherwise transformers would load it, and quietly leave them out.
_ADAPTERS_SUFFIX = "-with-adapters"
_OUTPUT = "lm_head.weight"
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


@dataclass(frozen=True)
class Model:
    """All that a model's folder holds: its architecture, its tokenizer, and its weights in float32."""

    architecture: Architecture
    tokenizer: Tokenizer
    weights: dict[str, np.ndarray]
    # The weights of a new classification head. They are computed from the others, with this machine's rounding, so
    # the digest leaves them out.
    derived_names: frozenset[str] = frozenset()

    def digest(self) -> str:
        """Returns a SHA-256 hash of the contents, rather than of the files, whose bytes change with the libraries."""
        settings = [self.architecture.model_dump(exclude_defaults=True), self.tokenizer.fingerprint()]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for name in sorted(self.weights.keys() - self.derived_names):
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()


def read_model(folder: UPath, labels: Sequence[str] | None = None, seed: int = 0) -> Model:
    """Reads and checks the model in a folder.

    Given `labels`, a classifier that has no head for exactly those gets a new one, drawn from `seed`.
    """
    stored_architecture = read_architecture(folder)
    architecture = with_labels(stored_architecture, labels)
    tokenizer = Tokenizer(folder)
    if tokenizer.size > architecture.vocab_size:
        raise TrainingError(
            f"{folder}: the tokenizer has {tokenizer.size:,} tokens and the model only "
            f"{architecture.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    network = Network(architecture)
    output_shape = {} if architecture.is_classifier else {_OUTPUT: (architecture.vocab_size, architecture.sizes.width)}
    weights = _read_weights(folder, architecture, output_shape | network.shapes)
    if _OUTPUT in weights and _OUTPUT not in network.shapes:
        architecture = _untied_if_distinct(folder, architecture, weights)
        network = Network(architecture)
        weights = {name: weight for name, weight in weights.items() if name in network.shapes}

    head_names = frozenset(name for name in network.shapes if name.startswith(CLASSIFIER_PREFIX))
    has_suitable_head = stored_architecture == architecture and head_names.issubset(weights)
    derived_names = head_names if labels and not has_suitable_head else frozenset()
    required_shapes = {name: shape for name, shape in network.shapes.items() if name not in derived_names}
    _check_weights(folder, weights, required_shapes)
    if derived_names:
        weights |= initialise_head(network, tokenizer, weights, seed)
    return Model(architecture, tokenizer, weights, derived_names)


def _untied_if_distinct(folder: UPath, tied: Architecture, weights: Mapping[str, np.ndarray]) -> Architecture:
    """Returns the architecture of a model whose config ties the output layer, and whose files hold one all the same.

    If that layer differs from the token embeddings, transformers unties the two, and so do we.
    """
    embeddings = weights.get(tied.TOKEN_EMBEDDINGS)
    if embeddings is None or np.array_equal(embeddings, weights[_OUTPUT]):
        return tied
    try:
        return type(tied).model_validate(tied.model_dump() | {"tie_word_embeddings": False})
    except ValidationError:
        raise TrainingError(
            f"{folder}: {_OUTPUT} differs from the token embeddings, and a {tied.model_type} model with an output "
            "layer of its own is not supported. Start from another model."
        ) from None


def with_labels(architecture: Architecture, labels: Sequence[str] | None) -> Architecture:
    """Returns a classifier's architecture with these labels, if any are given. A language model's is unchanged."""
    if labels and architecture.is_classifier:
        return architecture.model_copy(update={"id2label": tuple(labels)})
    return architecture


def read_architecture(folder: UPath) -> Architecture:
    """Reads a folder's config.json, and refuses a model that we would not compute as transformers does."""
    if (folder / ADAPTER_CONFIG).is_file():
        raise TrainingError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}), which transformers would apply and we do not. Merge it "
            "with PEFT's merge_and_unload and save the result, or move the adapter's files out to start without it."
        )
    path = folder / "config.json"
    config = read_json(path)
    family = str(config.get("model_type")).removesuffix(_ADAPTERS_SUFFIX)
    return parse_architecture(config | {"model_type": family}, str(path))


def _read_weights(
    folder: UPath, architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Returns, in float32, the folder's floating-point tensors whose names and shapes are in `shapes`."""
    weights = {}
    for file in _weight_files(folder):
        try:
            tensors = safetensors.deserialize(file.read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            raise TrainingError(
                f"{file} is missing or damaged. Save the model again, in the safetensors format."
            ) from None
        for stored_name, tensor in tensors:
            name = architecture.parameter_name(stored_name)
            if name in shapes and tuple(tensor["shape"]) == shapes[name] and tensor["dtype"] in _DTYPES:
                values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
                weights[name] = values.reshape(shapes[name]).astype(np.float32, copy=False)
    return weights


def _weight_files(folder: UPath) -> list[UPath]:
    """Returns the one safetensors file, or the shards that the index lists if the folder has only those."""
    single_file = folder / "model.safetensors"
    index_file = folder / "model.safetensors.index.json"
    if index_file.is_file() and not single_file.is_file():
        shard_names = set(read_json(index_file).get("weight_map", {}).values())
        return [folder / name for name in sorted(shard_names)]
    return [single_file]


def _check_weights(folder: UPath, weights: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in weights:
            raise TrainingError(f"{folder} lacks the weight {name} of shape {shape} that config.json implies.")
        if not np.isfinite(weights[name]).all():
            raise TrainingError(f"{folder}: the weight {name} is not finite. Start from another model.")


def write_tensors(path: UPath, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a safetensors file, marked as PyTorch's so that transformers and PEFT load it."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt"}))


def write_model(folder: UPath, model: Model, notes: Mapping[str, object]) -> None:
    """Writes a model's files, with `notes` as more keys in config.json. Weights that it does not use are left out."""
    architecture, tokenizer = model.architecture, model.tokenizer
    config: dict[str, Any] = {"bos_token_id": tokenizer.begin, "eos_token_id": tokenizer.end}
    config |= architecture.for_transformers()
    if architecture.adapter_bottleneck:
        config["model_type"] += _ADAPTERS_SUFFIX
    write_json(folder / "config.json", {**config, **notes})
    tensors = {architecture.stored_name(name): model.weights[name] for name in Network(architecture).base_names}
    write_tensors(folder / "model.safetensors", tensors)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
