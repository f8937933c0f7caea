"""Reads and writes a LoRA adapter's two files, as the PEFT library has them."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import write_json
from trainer.models.family import Architecture, Weights
from trainer.models.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Location
from trainer.models.network import Network
from trainer.models.storage.peft_config import read_lora_settings
from trainer.models.storage.tensor_files import open_tensors, write_tensors
from trainer.models.storage.weight_files import adapter_weight_file
from trainer.models.tuning.lora import LowRankUpdate

# Among our notes in the adapter's config: a classifier's labels.
LABELS_NOTE = "usertune_labels"

_KEY_PREFIX = "base_model.model."
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")


@dataclass(frozen=True)
class PeftAdapter:
    """What an adapter changes in its base model. Modules and parameters have our names."""

    # By module.
    updates: dict[str, LowRankUpdate]
    # The parameters that it holds whole, such as a classifier's head.
    replaced: Weights
    notes: Mapping[str, Any]


def read_adapter(location: Location, architecture: Architecture) -> PeftAdapter:
    """Reads an adapter for a model of this architecture."""
    settings, file = read_lora_settings(location.folder), adapter_weight_file(location)
    factors: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    replaced = {}
    for key, tensor in open_tensors(file).items():
        stored_name, values = key.removeprefix(_KEY_PREFIX), np.asarray(tensor, np.float32)
        if match := _FACTOR_KEY.fullmatch(stored_name):
            factors[match["module"]][match["factor"]] = values
        else:
            # A parameter of a module that also has an update is stored one level down.
            replaced[architecture.parameter_name(stored_name.replace(".base_layer.", "."))] = values
    updates = {}
    for stored_module, pair in factors.items():
        rank = settings.rank_of(stored_module)
        down_IxR, up_RxO = (np.ascontiguousarray(pair.get(factor, np.zeros(0)).T) for factor in "AB")
        if (down_IxR.shape[1:], up_RxO.shape[:-1]) != ((rank,), (rank,)):
            raise TrainingError(
                f"{file} lacks the two factors of rank {rank} that {ADAPTER_CONFIG} implies for {stored_module}. "
                "Save the adapter again."
            )
        module = architecture.parameter_name(stored_module)
        updates[module] = LowRankUpdate(down_IxR, up_RxO, settings.scale_of(stored_module))
    if not updates and not replaced:
        raise TrainingError(f"{file} holds no weights. Save the adapter again.")
    return PeftAdapter(updates, replaced, settings.auto_mapping or {})


def write_adapter(
    folder: UPath,
    adapter: PeftAdapter,
    architecture: Architecture,
    targets: Sequence[str] | None,
    base_name: str | None,
    base_revision: str | None,
) -> None:
    """Writes an adapter whose updates all have one rank and one scale, which every tool that serves LoRA can read.

    `targets` are the ends of the updated modules' names. Without them, each module is named in full.
    """
    stored_name, uses = architecture.stored_name, Network(architecture).uses
    ((rank, scale),) = {(update.rank, update.scale) for update in adapter.updates.values()} or {(1, 1.0)}
    alpha = float(f"{scale * rank:.15g}")
    tensors, stored_modules, module_uses = {}, [], set[str]()
    for module, update in adapter.updates.items():
        own_uses = uses.get(f"{module}.weight", ())
        key = "lora_embedding_{}" if "look_up" in own_uses else "lora_{}.weight"
        tensors[stored_name(f"{module}.{key.format('A')}")] = update.down_IxR.T
        tensors[stored_name(f"{module}.{key.format('B')}")] = update.up_RxO.T
        stored_modules.append(_stored_module_of(f"{module}.weight", architecture))
        module_uses.update(own_uses)
    tensors |= {stored_name(name): weight for name, weight in adapter.replaced.items()}
    outside_head = {
        _stored_module_of(name, architecture) for name in adapter.replaced if not architecture.is_in_head(name)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.is_classifier else "CAUSAL_LM",
        "modules_to_save": [*architecture.head_modules, *sorted(outside_head)] or None,
        "base_model_name_or_path": base_name,
        "revision": base_revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "target_modules": list(targets or sorted(stored_modules)),
        "fan_in_fan_out": "project" in module_uses,
        "bias": "none",
        "auto_mapping": dict(adapter.notes),
    }
    write_json(folder / ADAPTER_CONFIG, config)
    write_tensors(folder / ADAPTER_WEIGHTS, {_KEY_PREFIX + name: tensor for name, tensor in tensors.items()})


def _stored_module_of(parameter: str, architecture: Architecture) -> str:
    return architecture.stored_name(parameter).rpartition(".")[0]
