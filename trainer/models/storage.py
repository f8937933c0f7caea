"""Reads and writes models as transformers stores them."""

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
from trainer.models.families import gpt2, llama, roberta
from trainer.models.family import CLASSIFIER, Architecture
from trainer.models.network import Network
from trainer.models.new_head import new_head
from trainer.models.tokenizer import Tokenizer

FAMILIES: dict[str, type[Architecture]] = {
    "gpt2": gpt2.Architecture,
    "llama": llama.Architecture,
    "roberta": roberta.Architecture,
}
# On the `model_type`. Without it transformers would load the model, and quietly leave its adapters out.
_WITH_ADAPTERS = "-with-adapters"
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    tokenizer: Tokenizer
    weights: dict[str, np.ndarray]
    # Computed from the others, with this machine's rounding.
    derived: frozenset[str] = frozenset()

    def digest(self) -> str:
        """Of the contents rather than the files, whose spelling changes with the libraries."""
        settings = [self.architecture.model_dump(exclude_defaults=True), self.tokenizer.behaviour()]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for name in sorted(self.weights.keys() - self.derived):
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()


def read_model(folder: UPath, labels: Sequence[str] | None = None, seed: int = 0) -> Model:
    """With `labels`, a classifier that has no head for just those gets a new one."""
    stored = read_architecture(folder)
    architecture, tokenizer = with_labels(stored, labels), Tokenizer(folder)
    if tokenizer.size > architecture.vocab_size:
        raise TrainingError(
            f"{folder}: the tokenizer has {tokenizer.size:,} tokens and the model only "
            f"{architecture.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    network = Network(architecture)
    weights = _read_weights(folder, architecture, network.shapes)
    head = frozenset(name for name in network.shapes if name.startswith(CLASSIFIER))
    derived = head if labels and (stored != architecture or not weights.keys() >= head) else frozenset()
    for name, shape in network.shapes.items():
        if name in derived:
            continue
        if name not in weights:
            raise TrainingError(f"{folder} lacks the weight {name} of shape {shape} that config.json implies.")
        if not np.isfinite(weights[name]).all():
            raise TrainingError(f"{folder}: the weight {name} is not finite. Start from another model.")
    if derived:
        weights |= new_head(network, tokenizer, weights, seed)
    return Model(architecture, tokenizer, weights, derived)


def with_labels(architecture: Architecture, labels: Sequence[str] | None) -> Architecture:
    return (
        architecture.model_copy(update={"id2label": tuple(labels)}) if labels and architecture.labels else architecture
    )


def read_architecture(folder: UPath) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)
    kind = str(config.get("model_type")).removesuffix(_WITH_ADAPTERS)
    if kind not in FAMILIES:
        raise TrainingError(f"{path}: the architecture {kind!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    if "quantization_config" in config:
        raise TrainingError(f"{path}: quantised weights are not supported. Use the model that they were made from.")
    try:
        return FAMILIES[kind].model_validate(config | {"model_type": kind})
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "its shape"
        raise TrainingError(f"{path}: {key} is not supported ({problem['msg']}). Use a plain {kind} model.") from None


def _read_weights(
    folder: UPath, architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Those of `shapes` that the folder has."""
    index = folder / "model.safetensors.index.json"
    files = ["model.safetensors"]
    if index.is_file() and not (folder / files[0]).is_file():
        files = sorted(set(read_json(index).get("weight_map", {}).values()))
    weights = {}
    for file in files:
        try:
            tensors = safetensors.deserialize((folder / file).read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            raise TrainingError(
                f"{folder / file} is missing or damaged. Save the model again, in the safetensors format."
            ) from None
        for stored_name, tensor in tensors:
            name = stored_name.removeprefix(architecture.PREFIX)
            if name in shapes and tuple(tensor["shape"]) == shapes[name] and tensor["dtype"] in _DTYPES:
                values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
                weights[name] = values.reshape(shapes[name]).astype(np.float32, copy=False)
    return weights


def write_tensors(path: UPath, tensors: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt"}))


def write_model(folder: UPath, model: Model, notes: Mapping[str, object]) -> None:
    architecture, tokenizer = model.architecture, model.tokenizer
    config: dict[str, Any] = {"bos_token_id": tokenizer.begin, "eos_token_id": tokenizer.end}
    config |= architecture.for_transformers()
    config["model_type"] += _WITH_ADAPTERS if architecture.adapter_bottleneck else ""
    write_json(folder / "config.json", {**config, **notes})
    named = {architecture.stored_name(name): model.weights[name] for name in Network(architecture).base_names}
    write_tensors(folder / "model.safetensors", named)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
