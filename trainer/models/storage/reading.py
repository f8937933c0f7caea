"""Reads a model's folder, or an adapter's together with its base, and checks that we would compute it rightly."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from pydantic import ValidationError
from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.files import read_json
from trainer.models.families import parse_architecture
from trainer.models.family import Architecture, Weights
from trainer.models.lazy_tensor import LazyTensor, Tensor, aligned_copy, derived, pieces
from trainer.models.locate import BASE_NOTE, CONFIG_FILES, MODEL_FILES, PICKLED_WEIGHTS, Location, with_base
from trainer.models.network import Network
from trainer.models.new_head import initialise_head
from trainer.models.storage.adapting import with_adapter
from trainer.models.storage.generation_config import read_generation_defaults
from trainer.models.storage.model import OUTPUT_LAYER, Model
from trainer.models.storage.peft_adapter import read_adapter
from trainer.models.storage.peft_config import read_lora_settings
from trainer.models.storage.tensor_files import open_tensors
from trainer.models.storage.weight_files import model_weight_files
from trainer.models.tokenizer import Tokenizer, has_tokenizer

# Ends the `model_type` of a model with adapters. Otherwise transformers would load it, and quietly leave them out.
ADAPTERS_SUFFIX = "-with-adapters"
# A model of up to this size is read once, and kept in memory. A larger one's matrices are read whenever they are used.
MAX_KEPT_BYTES = 1 << 30
_PARALLEL_READS = 8


def read_model(source: UPath | Location, labels: Sequence[str] | None = None, seed: int = 0) -> Model:
    """Reads and checks the model in a folder. A PEFT adapter is merged into its base.

    Given `labels`, a classifier that has no head for exactly those gets a new one, drawn from `seed`.
    """
    location = _located(source, MODEL_FILES)
    model = _read_adapted(location, location.base, labels) if location.base else _read_plain(location)
    return _with_head(location.folder, model, labels, seed)


def read_architecture(source: UPath | Location) -> Architecture:
    """Reads a folder's config.json, and refuses a model that we would not compute as transformers does.

    For a PEFT adapter, it returns the architecture of its base.
    """
    location = _located(source, CONFIG_FILES)
    if location.base:
        read_lora_settings(location.folder)
    return _parse_config((location.base or location).folder)


def with_labels(architecture: Architecture, labels: Sequence[str] | None) -> Architecture:
    """Returns a classifier's architecture with these labels, if any are given. A language model's is unchanged."""
    if labels and architecture.is_classifier:
        return architecture.model_copy(update={"id2label": tuple(labels)})
    return architecture


def _located(source: UPath | Location, patterns: list[str]) -> Location:
    location = source if isinstance(source, Location) else Location(source)
    return location if location.base else with_base(location, patterns)


def _parse_config(folder: UPath) -> Architecture:
    path = folder / "config.json"
    if not is_file(path) and (pickles := [name for name in PICKLED_WEIGHTS if is_file(folder / name)]):
        raise TrainingError(
            f"{folder} has PyTorch's pickle ({pickles[0]}) and no config.json. Load the model in transformers, and "
            "save it and its tokenizer with save_pretrained, which writes safetensors."
        )
    config = read_json(path)
    family = str(config.get("model_type")).removesuffix(ADAPTERS_SUFFIX)
    return parse_architecture(config | {"model_type": family}, str(path))


def _read_plain(location: Location, tokenizer: Tokenizer | None = None) -> Model:
    """Returns the model in a folder, without any adapter there. A classifier may lack its head."""
    folder = location.folder
    architecture = _parse_config(folder)
    files = model_weight_files(location)
    tokenizer = tokenizer or Tokenizer(folder)
    if tokenizer.size > architecture.vocab_size:
        raise TrainingError(
            f"{folder}: the tokenizer has {tokenizer.size:,} tokens and the model only "
            f"{architecture.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    shapes = Network(architecture).shapes
    output_shape = {} if architecture.is_classifier else {OUTPUT_LAYER: shapes[architecture.TOKEN_EMBEDDINGS]}
    stored = _open_weights(files, architecture, output_shape | shapes)
    _check_complete(folder, stored, {name: shapes[name] for name in shapes if not architecture.is_in_head(name)})
    model = Model(
        architecture,
        tokenizer,
        _held_in_memory(stored),
        dtype=_commonest_dtype(stored.values()),
        generation=read_generation_defaults(folder),
        notes={key: value for key, value in read_json(folder / "config.json").items() if key.startswith("usertune_")},
    )
    return _untied_if_distinct(folder, model)


def _read_adapted(location: Location, base_location: Location, labels: Sequence[str] | None) -> Model:
    """Returns an adapter merged into its base. The adapter's own tokenizer and defaults, if any, replace the base's."""
    folder, base_folder = location.folder, base_location.folder
    adapter = read_adapter(location, _parse_config(base_folder))
    tokenizer = Tokenizer(folder if has_tokenizer(folder) else base_folder).with_disclosures_in(base_folder)
    base = _read_plain(base_location, tokenizer)
    if BASE_NOTE in adapter.notes and adapter.notes[BASE_NOTE] != base.digest_as_base():
        raise TrainingError(
            f"The adapter in {location.reference} was trained on another model than {base_location.reference}. "
            "Restore that model, or give its place as `model.base`."
        )
    model = _untied_if_distinct(folder, with_adapter(base, adapter, labels, folder))
    return replace(model, generation={**base.generation, **read_generation_defaults(folder)})


def _open_weights(
    files: Iterable[UPath], architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, LazyTensor]:
    """Returns the files' floating-point tensors whose names and shapes are in `shapes`."""
    weights = {}
    for file in files:
        for stored_name, tensor in open_tensors(file).items():
            name = architecture.parameter_name(stored_name)
            if shapes.get(name) == tensor.shape:
                weights[name] = tensor
    return weights


def _held_in_memory(stored: Mapping[str, LazyTensor]) -> Weights:
    """Returns the weights as a `Model` holds them."""
    is_small = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in stored.values()) <= MAX_KEPT_BYTES

    def hold(tensor: Tensor) -> Tensor:
        is_vector = len(tensor.shape) < 2
        if is_vector or tensor.dtype == np.float64:
            tensor = derived(tensor, lambda values: values.astype(np.float32), np.float32)
        return aligned_copy(tensor) if is_vector or is_small else tensor

    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return dict(zip(stored, pool.map(hold, stored.values()), strict=True))


def _commonest_dtype(tensors: Iterable[LazyTensor]) -> str:
    entries = collections.Counter[str]()
    for tensor in tensors:
        entries["float32" if tensor.dtype == np.float64 else tensor.dtype.name] += math.prod(tensor.shape)
    return entries.most_common(1)[0][0]


def _untied_if_distinct(folder: UPath, model: Model) -> Model:
    """Settles a model whose config ties the output layer, and whose weights hold one all the same.

    If that layer differs from the token embeddings, transformers unties the two, and so do we.
    """
    tied, weights = model.architecture, model.weights
    if OUTPUT_LAYER not in weights or OUTPUT_LAYER in Network(tied).shapes:
        return model
    embeddings, output = (pieces(weights[name], np.float32) for name in (tied.TOKEN_EMBEDDINGS, OUTPUT_LAYER))
    if all(map(np.array_equal, embeddings, output)):
        return replace(model, weights={name: weight for name, weight in weights.items() if name != OUTPUT_LAYER})
    try:
        untied = type(tied).model_validate(tied.model_dump() | {"tie_word_embeddings": False})
    except ValidationError:
        raise TrainingError(
            f"{folder}: {OUTPUT_LAYER} differs from the token embeddings, and a {tied.model_type} model with an output "
            "layer of its own is not supported. Start from another model."
        ) from None
    return replace(model, architecture=untied)


def _with_head(folder: UPath, model: Model, labels: Sequence[str] | None, seed: int) -> Model:
    """Returns a classifier with a head for these labels: its own if that suits, or else a new one."""
    architecture = with_labels(model.architecture, labels)
    network = Network(architecture)
    head_shapes = {name: shape for name, shape in network.shapes.items() if architecture.is_in_head(name)}
    has_suitable_head = architecture == model.architecture and all(name in model.weights for name in head_shapes)
    if has_suitable_head or not labels:
        _check_complete(folder, model.weights, head_shapes)
        return model
    encoder = {name: weight for name, weight in model.weights.items() if name not in head_shapes}
    weights = encoder | initialise_head(network, model.tokenizer, encoder, seed)
    return replace(model, architecture=architecture, weights=weights, derived_names=frozenset(head_shapes))


def _check_complete(folder: UPath, weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in weights:
            raise TrainingError(f"{folder} lacks the weight {name} of shape {shape} that config.json implies.")
