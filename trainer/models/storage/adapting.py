"""Merges a PEFT adapter into its base model, and finds the adapter that takes a base model to a tuned one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from upath import UPath

from trainer.errors import TrainingError
from trainer.models.family import Architecture, Weights
from trainer.models.locate import BASE_NOTE
from trainer.models.network import Network
from trainer.models.storage.model import OUTPUT_LAYER, Adaptation, Model
from trainer.models.storage.peft_adapter import LABELS_NOTE, PeftAdapter
from trainer.models.storage.peft_config import MERGING_REMEDY
from trainer.models.tuning.lora import LowRankUpdate, joined


def with_adapter(base: Model, adapter: PeftAdapter, labels: Sequence[str] | None, folder: UPath) -> Model:
    """Returns the model that PEFT computes from the two. Only the matrices that change become float32.

    PEFT changes tied embeddings and their output layer separately, so the result may have both among its weights.
    """
    architecture = base.architecture
    if architecture.is_classifier:
        architecture = architecture.model_copy(update={"id2label": _labels_of(adapter, architecture, labels)})
    network = Network(architecture)
    shapes, weights = dict(network.shapes), dict(base.weights)
    changed = {*adapter.replaced, *(f"{module}.weight" for module in adapter.updates)}
    if not architecture.is_classifier and changed & {architecture.TOKEN_EMBEDDINGS, OUTPUT_LAYER}:
        shapes.setdefault(OUTPUT_LAYER, shapes[architecture.TOKEN_EMBEDDINGS])
        weights.setdefault(OUTPUT_LAYER, weights[architecture.TOKEN_EMBEDDINGS])

    def check_fits(name: str, shape: tuple[int, ...]) -> None:
        if shapes.get(name) != shape:
            raise TrainingError(
                f"The adapter in {folder} changes a weight {name} of shape {shape}, which its base model does not "
                f"have. Check which base it is for. If it adds tokens or layers: {MERGING_REMEDY}"
            )

    for name, weight in adapter.replaced.items():
        check_fits(name, weight.shape)
        weights[name] = weight
    for module, update in adapter.updates.items():
        name = f"{module}.weight"
        inputs_first = bool({"project", "look_up"} & set(network.uses.get(name, ())))
        check_fits(name, update.shape if inputs_first else update.shape[::-1])
        if name in weights:  # The base may lack a part of the head, which is then drawn anew.
            weights[name] = update.added_to(weights[name], inputs_first)
    return replace(
        base,
        architecture=architecture,
        weights=weights,
        notes={**base.notes, **adapter.notes},
        adaptation=Adaptation(base, adapter),
    )


def _labels_of(adapter: PeftAdapter, base: Architecture, wanted: Sequence[str] | None) -> tuple[str, ...] | None:
    """Returns the labels of an adapter's head. PEFT stores none, so any that are of the right number are taken."""
    if LABELS_NOTE in adapter.notes:
        return tuple(adapter.notes[LABELS_NOTE])
    counts = [len(weight) for name, weight in adapter.replaced.items() if name.startswith(base.LABEL_LAYER)]
    if not counts:
        return base.labels
    unnamed = [f"LABEL_{number}" for number in range(counts[0])]
    return next(tuple(labels) for labels in (wanted, base.labels, unnamed) if labels and len(labels) == counts[0])


def adapter_for(
    start: Model, tuned: Weights, updates: dict[str, LowRankUpdate], notes: Mapping[str, Any]
) -> PeftAdapter:
    """Returns the adapter for the `tuned` weights, which are `start`'s with these updates and perhaps another head.

    If `start` was itself an adapter on a base, the result holds both adapters, and goes on that same base.
    """
    architecture, base = start.architecture, start
    whole_modules = {_module_of(name) for name in start.weights if architecture.is_in_head(name)}
    if start.adaptation:
        base, earlier = start.adaptation
        whole_modules |= set(map(_module_of, earlier.replaced))
        updates = joined(earlier.updates, updates)
    weights = {name: tuned[name] for name in start.weights}
    if not architecture.is_classifier:
        weights = {OUTPUT_LAYER: weights[architecture.TOKEN_EMBEDDINGS]} | weights
    labels = {LABELS_NOTE: architecture.labels} if architecture.is_classifier else {}
    return PeftAdapter(
        updates={module: update for module, update in updates.items() if module not in whole_modules},
        replaced={name: weight for name, weight in weights.items() if _module_of(name) in whole_modules},
        notes={**notes, **labels, BASE_NOTE: base.digest_as_base()},
    )


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
