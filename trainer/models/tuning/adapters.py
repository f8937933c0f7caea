"""Adapters (Houlsby et al. 2019), and Compacter (Karimi Mahabadi et al. 2021), which builds them from factors."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import Architecture, Transformer, Weights
from trainer.models.layers import Adapter, LayerNorm, RmsNorm, parameter
from trainer.models.tuning.method import TuningMethod, find_modules, find_projections

# The name of the parameter that holds Compacter's shared matrices Aᵢ.
_RULES = "compacter.rules"


def add_adapters(model: Transformer, architecture: Architecture, bottleneck: int) -> None:
    """Puts an adapter after the attention and after the feed-forward network of every block."""
    for linear in find_projections(model, architecture.BLOCK_OUTPUTS).values():
        linear.adapter = nnx.data(Adapter(linear.outputs, bottleneck))


class AdapterTuning(TuningMethod):
    """Trains adapters, and the normalisation layers if asked. A model that has adapters goes on training those.

    Adapters are not linear, so they cannot be merged into the matrices, and the release keeps them.
    """

    def attach(self, model: Transformer) -> None:
        bottleneck = self.settings["bottleneck"]
        existing = self.architecture.adapter_bottleneck
        if existing not in (None, bottleneck):
            raise TrainingError(f"This model has adapters already. Set tuning.bottleneck={existing} to train them.")
        add_adapters(model, self.architecture, bottleneck)
        self._trained_norms = set(find_modules(model, LayerNorm | RmsNorm)) if self.settings["layer_norms"] else set()

    def trains(self, name: str) -> bool:
        module_name = name.rpartition(".")[0]
        return ".adapter." in name or module_name in self._trained_norms

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        with_adapters = self.architecture.model_copy(update={"adapter_bottleneck": self.settings["bottleneck"]})
        return with_adapters, dict(self.module_weights(weights))


class CompacterTuning(AdapterTuning):
    """Trains adapters whose every matrix is a sum of Kronecker products, Σᵢ Aᵢ ⊗ (SᵢTᵢ), and releases plain ones.

    There are N = `tuning.factors` terms. The N × N matrices Aᵢ, called the rules, are shared by all the adapters. Each
    matrix has its own low-rank Sᵢ and Tᵢ, which are the parameters `left` and `right`.
    """

    def attach(self, model: Transformer) -> None:
        if self.architecture.adapter_bottleneck:
            raise TrainingError("This model has adapters already, so tune it with another method than compacter.")
        width = self.architecture.sizes.width
        bottleneck, terms = self.settings["bottleneck"], self.settings["factors"]
        if width % terms or bottleneck % terms:
            raise TrainingError(f"`tuning.factors` must divide the width, {width}, and the bottleneck, {bottleneck}.")
        super().attach(model)

    def reparametrise(self, module_parameters: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        terms, rank = self.settings["factors"], self.settings["rank"]
        self._matrix_names = [name for name in module_parameters if ".adapter." in name]
        parameters = module_parameters | {_RULES: parameter((terms, terms, terms), std=terms**-0.5)}
        for name in self._matrix_names:
            inputs, outputs = parameters.pop(name).get_value().shape
            # As in a plain adapter, the `down` matrix then has a variance of 1 / (3 × inputs), and `up` is zero.
            left_std = (3 * inputs * rank) ** -0.25
            right_std = 0.0 if name.endswith(".up") else left_std
            parameters[f"{name}.left"] = parameter((terms, inputs // terms, rank), std=left_std)
            parameters[f"{name}.right"] = parameter((terms, rank, outputs // terms), std=right_std)
        return parameters

    def module_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        matrices = {
            name: _sum_kronecker_products(weights[_RULES], weights[f"{name}.left"] @ weights[f"{name}.right"])
            for name in self._matrix_names
        }
        return {**weights, **matrices}

    def trains(self, name: str) -> bool:
        return name == _RULES or super().trains(name)


def _sum_kronecker_products(rules_NxNxN: Any, parts_NxIxO: Any) -> Any:
    """Returns Σᵢ rules[i] ⊗ parts[i], which is an N × N grid of I × O tiles."""
    terms, tile_rows, _ = parts_NxIxO.shape
    tiles = rules_NxNxN.reshape(terms, -1).T @ parts_NxIxO.reshape(terms, -1)
    tiles_NxNxIxO = tiles.reshape(terms, terms, tile_rows, -1)
    return tiles_NxNxIxO.swapaxes(1, 2).reshape(terms * tile_rows, -1)
