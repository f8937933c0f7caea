"""Adapters (Houlsby et al. 2019), and Compacter (Karimi Mahabadi et al. 2021), which builds them from factors."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import Architecture, Transformer
from trainer.models.layers import Adapter, LayerNorm, RmsNorm, parameter
from trainer.models.tuning.method import Method, Weights, modules_of, projections

_RULES = "compacter.rules"


def add_adapters(model: Transformer, architecture: Architecture, bottleneck: int) -> None:
    for linear in projections(model, architecture.BLOCK_OUTPUTS).values():
        linear.adapter = nnx.data(Adapter(linear.outputs, bottleneck))


class Adapters(Method):
    """A model that has adapters already goes on training them."""

    def attach(self, model: Transformer) -> None:
        bottleneck, present = self.settings["bottleneck"], self.architecture.adapter_bottleneck
        if present not in (None, bottleneck):
            raise TrainingError(f"This model has adapters already. Set tuning.bottleneck={present} to train them.")
        add_adapters(model, self.architecture, bottleneck)
        self._norms = set(modules_of(model, LayerNorm | RmsNorm) if self.settings["layer_norms"] else ())

    def trains(self, name: str) -> bool:
        return ".adapter." in name or name.rpartition(".")[0] in self._norms

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        adapted = self.architecture.model_copy(update={"adapter_bottleneck": self.settings["bottleneck"]})
        return adapted, dict(self.fill(weights))


class Compacter(Adapters):
    """Each of an adapter's matrices is Σᵢ Aᵢ ⊗ (SᵢTᵢ). One set of rules Aᵢ serves them all."""

    def attach(self, model: Transformer) -> None:
        if self.architecture.adapter_bottleneck:
            raise TrainingError("This model has adapters already, so tune it with another method than compacter.")
        width, bottleneck, factors = (
            self.architecture.sizes.width,
            self.settings["bottleneck"],
            self.settings["factors"],
        )
        if width % factors or bottleneck % factors:
            raise TrainingError(f"`tuning.factors` must divide the width, {width}, and the bottleneck, {bottleneck}.")
        super().attach(model)

    def parameters(self, slots: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        count, rank = self.settings["factors"], self.settings["rank"]
        self._matrices = [name for name in slots if ".adapter." in name]
        parameters = slots | {_RULES: parameter((count, count, count), deviation=count**-0.5)}
        for name in self._matrices:
            inputs, outputs = parameters.pop(name).get_value().shape
            # The product then has the spread of a plain adapter's first matrix.
            deviation = (3 * inputs * rank) ** -0.25
            parameters[f"{name}.left"] = parameter((count, inputs // count, rank), deviation=deviation)
            right_deviation = 0.0 if name.endswith(".up") else deviation
            parameters[f"{name}.right"] = parameter((count, rank, outputs // count), deviation=right_deviation)
        return parameters

    def fill(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        rules_NxNxN = weights[_RULES]

        def matrix(name: str) -> Any:
            parts_NxIxO = weights[f"{name}.left"] @ weights[f"{name}.right"]
            count, inputs, _ = parts_NxIxO.shape
            blocks = rules_NxNxN.reshape(count, -1).T @ parts_NxIxO.reshape(count, -1)
            return blocks.reshape(count, count, inputs, -1).swapaxes(1, 2).reshape(count * inputs, -1)

        return {**weights, **{name: matrix(name) for name in self._matrices}}

    def trains(self, name: str) -> bool:
        return name == _RULES or super().trains(name)
