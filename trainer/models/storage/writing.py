"""Writes a model's folder, with the settings that transformers, llama.cpp and vLLM look for."""

import math
from collections.abc import Mapping
from typing import Any

from upath import UPath

from trainer.files import write_json
from trainer.models.locate import GENERATION_CONFIG, WEIGHTS
from trainer.models.network import Network
from trainer.models.storage.model import Model
from trainer.models.storage.reading import ADAPTERS_SUFFIX
from trainer.models.storage.sentencepiece_file import without_private_fields
from trainer.models.storage.tensor_files import write_tensors
from trainer.models.tokenizer import SENTENCEPIECE_FILE


def write_model(folder: UPath, model: Model, notes: Mapping[str, object], dtype: str = "float32") -> None:
    """Writes a model's files, with `notes` as more keys in config.json. Weights that it does not use are left out."""
    architecture = model.architecture
    config = _token_ids(model) | architecture.for_transformers() | {"dtype": dtype}
    if architecture.adapter_bottleneck:
        config["model_type"] += ADAPTERS_SUFFIX
    write_json(folder / "config.json", {**config, **notes})
    tensors = {architecture.stored_name(name): model.weights[name] for name in Network(architecture).base_names}
    write_tensors(folder / WEIGHTS, tensors, dtype)
    write_generation_config(folder, model, notes.get("eos_token_id"))
    write_tokenizer(folder, model, {})


def write_generation_config(folder: UPath, model: Model, stops: object = None) -> None:
    """Writes a language model's defaults for generating. It stops at `stops`, or else at the end token."""
    if not model.architecture.is_classifier:
        # Without a padding token, transformers pads a batch's finished texts with the end token, and warns.
        settings = (
            {"pad_token_id": model.tokenizer.end} | _token_ids(model) | ({"eos_token_id": stops} if stops else {})
        )
        sampling = {key: value for key, value in model.generation.items() if key != "pad_token_id"}
        write_json(folder / GENERATION_CONFIG, settings | sampling)


def write_tokenizer(folder: UPath, model: Model, notes: Mapping[str, object]) -> None:
    """Writes a model's tokenizer, with `notes` as more keys in tokenizer_config.json."""
    tokenizer = model.tokenizer
    longest = min(model.architecture.sizes.positions, tokenizer.max_length or math.inf)
    for name, content in tokenizer.files({"model_max_length": longest, **notes}).items():
        (folder / name).write_bytes(content)
    if tokenizer.sentencepiece and (public_content := without_private_fields(tokenizer.sentencepiece)):
        (folder / SENTENCEPIECE_FILE).write_bytes(public_content)


def _token_ids(model: Model) -> dict[str, Any]:
    """Returns the ids of the begin and end tokens, and that of the padding token if the model has one."""
    tokenizer = model.tokenizer
    ids = {"bos_token_id": tokenizer.begin, "eos_token_id": tokenizer.end}
    for padding in (model.generation.get("pad_token_id"), tokenizer.padding):
        if padding in range(model.architecture.vocab_size):  # Some models have -1 for none.
            return ids | {"pad_token_id": padding}
    return ids
