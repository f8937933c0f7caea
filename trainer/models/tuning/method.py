"""The interface of a tuning method, and the helpers with which a method finds the layers to change."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import Architecture, Transformer, Weights
from trainer.models.layers import Linear


class TuningMethod:
    """Full fine-tuning, which adds nothing and trains every weight. The other methods override parts of it.

    `Network` calls `attach` and then `reparametrise`, once each, before anything else.
    """

    def __init__(self, architecture: Architecture, settings: Mapping[str, Any]) -> None:
        self.architecture = architecture
        self.settings = settings

    def attach(self, model: Transformer) -> None:
        """Adds the method's modules to the model."""

    def reparametrise(self, module_parameters: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        """Returns the network's parameters, given the placeholders of those that the model's modules read.

        Usually they are the same. A method may replace some by others, from which `module_weights` computes them.
        """
        return module_parameters

    def module_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the weights, together with those that the modules read but `reparametrise` replaced."""
        return weights

    def trains(self, name: str) -> bool:
        """Returns whether a parameter's gradient is taken, clipped and noised, outside a classifier's head."""
        return True

    def trains_in_head(self, name: str) -> bool:
        """Returns the same for a parameter of a classifier's head. Most methods train all of those."""
        return True

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        """Returns a model that computes the same without this method. Weights that it does not need may remain."""
        return self.architecture, weights

    def optimized_names(self, trainable_names: Iterable[str]) -> tuple[str, ...]:
        """Returns the names of the weights that the optimizer updates and a checkpoint holds."""
        return tuple(trainable_names)

    def step_weights(self, weights: Weights, step: jax.Array) -> Weights:
        """Returns the weights that are computed afresh before each step, from the optimized and the frozen ones."""
        return {}

    def optimizer_gradients(self, gradients: Weights, step_weights: Weights) -> Weights:
        """Returns the gradients of the optimized weights, given the noised gradients of the trainable ones."""
        return gradients


def find_modules(model: Transformer, module_type: type | Any) -> dict[str, Any]:
    """Returns the model's modules of a type, or of a union of types, by name."""
    modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}
    return {name: module for name, module in modules.items() if isinstance(module, module_type)}


def find_projections(model: Transformer, targets: Iterable[str] | None, rank: int = 1) -> dict[str, Linear]:
    """Returns the blocks' linear layers whose names end in one of `targets`, as in PEFT, or all of them for None.

    It refuses a target that matches nothing, and a `rank` that a chosen layer is too narrow for.
    """
    # Only a block's layers have a number in their names.
    projections = {name: linear for name, linear in find_modules(model, Linear).items() if re.search(r"\.\d+\.", name)}
    if targets is not None:
        projections = _select_targets(projections, targets)
    for name, linear in projections.items():
        max_rank = min(linear.inputs, linear.outputs)
        if rank > max_rank:
            raise TrainingError(f"`tuning.rank` can be at most {max_rank} for {name}.")
    return projections


def _select_targets(projections: dict[str, Linear], targets: Iterable[str]) -> dict[str, Linear]:
    selected: dict[str, Linear] = {}
    for target in targets:
        # The dots make a target match whole parts of a name only.
        matches = {name: linear for name, linear in projections.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            names_in_first_block = ", ".join(name.partition(".0.")[2] for name in projections if ".0." in name)
            raise TrainingError(
                f"`tuning.targets`: no projection is called {target}. Choose from {names_in_first_block}."
            )
        selected |= matches
    return selected
