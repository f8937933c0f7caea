"""LoRA (Hu et al. 2021): attaching it, and merging its updates into the weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import Architecture, Transformer, Weights
from trainer.models.layers import Lora
from trainer.models.lazy_tensor import Tensor, plus
from trainer.models.tuning.method import TuningMethod, find_projections


class LowRankUpdate(NamedTuple):
    """What LoRA adds to a matrix with I inputs and O outputs: the product of two factors of rank R, times a scale."""

    down_IxR: np.ndarray
    up_RxO: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return len(self.up_RxO)

    @property
    def shape(self) -> tuple[int, int]:
        """The inputs and the outputs."""
        return len(self.down_IxR), self.up_RxO.shape[1]

    def added_to(self, matrix: Tensor, inputs_first: bool) -> Tensor:
        """Returns the updated matrix, in float32."""

        def product() -> np.ndarray:
            update_IxO = self.scale * (self.down_IxR @ self.up_RxO)
            return update_IxO if inputs_first else update_IxO.T

        return plus(matrix, product)


def joined(*adapters: Mapping[str, LowRankUpdate]) -> dict[str, LowRankUpdate]:
    """Returns, by module, one update that is the sum of the adapters'. All have a scale of 1, and the same rank."""
    parts: dict[str, list[LowRankUpdate]] = {}
    for adapter in adapters:
        for module, update in adapter.items():
            parts.setdefault(module, []).append(update)
    rank = max(sum(update.rank for update in updates) for updates in parts.values())

    def join(updates: list[LowRankUpdate]) -> LowRankUpdate:
        down_IxR = np.hstack([update.down_IxR for update in updates])
        up_RxO = np.vstack([update.scale * update.up_RxO for update in updates])
        padding = (0, rank - len(up_RxO))
        return LowRankUpdate(np.pad(down_IxR, [(0, 0), padding]), np.pad(up_RxO, [padding, (0, 0)]), 1.0)

    return {module: join(updates) for module, updates in parts.items()}


class LoraTuning(TuningMethod):
    """Trains a low-rank update to each target projection. The release has the updates merged into the matrices."""

    def attach(self, model: Transformer) -> None:
        self._rank = self.settings["rank"]
        self._scale = (self.settings["alpha"] or self._rank) / self._rank
        self.targets = self.settings["targets"] or self.architecture.LORA_TARGETS
        self._projections = find_projections(model, self.targets, self._rank)
        for linear in self._projections.values():
            linear.lora = nnx.data(Lora(linear.inputs, linear.outputs, self._rank, self._scale))
        self._own_scales: Mapping[str, float] = self.settings["scales"] or {}
        if self._own_scales and (unmatched := sorted(self._own_scales.keys() ^ self._projections.keys())):
            raise TrainingError(
                f"`tuning.scales` and the projections that LoRA tunes differ in {unmatched[0]}. The scales fit one "
                "model and one `tuning.targets`: plan again with yours, or set tuning.scales=null."
            )

    def module_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the weights with each projection's own scale in its `up` factor.

        The modules stay alike that way, so that the blocks can still be compiled once for all.
        """
        scaled = {f"{name}.lora.up": scale * weights[f"{name}.lora.up"] for name, scale in self._own_scales.items()}
        return {**weights, **scaled}

    def trains(self, name: str) -> bool:
        return ".lora." in name

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        merged = dict(weights)
        for name, update in self.updates(weights).items():
            merged[f"{name}.weight"] = update.added_to(weights[f"{name}.weight"], self._projections[name].inputs_first)
        return self.architecture, merged

    def updates(self, trained: Weights) -> dict[str, LowRankUpdate]:
        """Returns each tuned projection's update."""
        factors = self.module_weights(trained)
        return {
            name: LowRankUpdate(factors[f"{name}.lora.down"], factors[f"{name}.lora.up"], self._scale)
            for name in self._projections
        }
