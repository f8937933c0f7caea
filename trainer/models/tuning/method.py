"""What a tuning method may change. The base class changes nothing, and so trains every weight."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import CLASSIFIER, Architecture, Transformer
from trainer.models.layers import Linear

Weights = dict[str, Any]


class Method:
    def __init__(self, architecture: Architecture, settings: Mapping[str, Any]) -> None:
        self.architecture, self.settings = architecture, settings

    def attach(self, model: Transformer) -> None:
        """Adds modules."""

    def parameters(self, slots: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        """The parameters from which `fill` computes the modules' slots."""
        return slots

    def fill(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        return weights

    def trains(self, name: str) -> bool:
        """Whether its gradient is taken, clipped and noised. A classifier's head always is."""
        return True

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        """A model that computes the same without this method. Weights that it does not need may remain."""
        return self.architecture, weights

    def kept(self, trained: Iterable[str]) -> tuple[str, ...]:
        """What the optimizer updates and a checkpoint holds."""
        return tuple(trained)

    def for_step(self, weights: Weights, step: jax.Array) -> Weights:
        """The weights that are computed afresh from the kept and the frozen ones before each step."""
        return {}

    def kept_gradients(self, gradients: Weights, of_step: Weights) -> Weights:
        return gradients


def modules_of(model: Transformer, kind: type | Any) -> dict[str, Any]:
    named = {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}
    return {name: module for name, module in named.items() if isinstance(module, kind)}


def projections(model: Transformer, targets: Iterable[str] | None, rank: int = 1) -> dict[str, Linear]:
    """The blocks' projections whose names end in one of `targets`, as in PEFT. None takes them all."""
    inner = {
        name: one for name, one in modules_of(model, Linear).items() if not name.startswith((CLASSIFIER, "lm_head"))
    }
    chosen = dict(inner) if targets is None else {}
    for target in targets or ():
        matches = {name: linear for name, linear in inner.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            known = ", ".join(name.partition(".0.")[2] for name in inner if ".0." in name)
            raise TrainingError(f"`tuning.targets`: no projection is called {target}. Choose from {known}.")
        chosen |= matches
    for name, linear in chosen.items():
        if rank > (most := min(linear.inputs, linear.outputs)):
            raise TrainingError(f"`tuning.rank` can be at most {most} for {name}.")
    return chosen
