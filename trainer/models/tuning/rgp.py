"""Reparametrised gradient perturbation (Yu et al. 2021, arXiv 2106.09352).

A matrix W is written as LR plus a residual, and only the gradients of L and R are clipped and noised. They are
those of dL and dR in W + dL·R + L·dR at zero, which is a LoRA of twice the rank. L and R come from the noised
change W − W₀ and public randomness, so they cost no privacy.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.models.family import Architecture, Transformer
from trainer.models.layers import Lora, parameter
from trainer.models.tuning.method import Method, Weights, projections


class Rgp(Method):
    def attach(self, model: Transformer) -> None:
        self._rank = self.settings["rank"]
        self._linears = projections(model, self.settings["targets"], self._rank)
        for linear in self._linears.values():
            linear.lora = nnx.data(Lora(linear.inputs, linear.outputs, 2 * self._rank, scale=1.0))

    def parameters(self, slots: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        parameters = {name: slot for name, slot in slots.items() if ".lora." not in name}
        for name, linear in self._linears.items():
            left, right = (linear.inputs, self._rank), (self._rank, linear.outputs)
            shapes = {"L": left, "R": right, "dL": left, "dR": right, "change": (linear.inputs, linear.outputs)}
            parameters |= {f"{name}.rgp.{part}": parameter(shape) for part, shape in shapes.items()}
        return parameters

    def fill(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        filled = dict(weights)
        for name in self._linears:
            filled[f"{name}.lora.down"] = jnp.hstack([weights[f"{name}.rgp.dL"], weights[f"{name}.rgp.L"]])
            filled[f"{name}.lora.up"] = jnp.vstack([weights[f"{name}.rgp.R"], weights[f"{name}.rgp.dR"]])
        return filled

    def trains(self, name: str) -> bool:
        return name.endswith((".rgp.dL", ".rgp.dR"))

    def kept(self, trained: Iterable[str]) -> tuple[str, ...]:
        return *(name for name in trained if not self.trains(name)), *(f"{name}.rgp.change" for name in self._linears)

    def for_step(self, weights: Weights, step: jax.Array) -> Weights:
        fresh = {}
        for name, linear in self._linears.items():
            start, change = weights[f"{name}.weight"], weights[f"{name}.rgp.change"]
            left, right = _carriers(jnp.where(step == 0, linear.reoriented(start), change), self._rank, step)
            fresh[f"{name}.weight"] = (start + linear.reoriented(change)).astype(start.dtype)
            fresh |= {f"{name}.rgp.L": left.astype(start.dtype), f"{name}.rgp.dL": jnp.zeros_like(left)}
            fresh |= {f"{name}.rgp.R": right.astype(start.dtype), f"{name}.rgp.dR": jnp.zeros_like(right)}
        return fresh

    def kept_gradients(self, gradients: Weights, of_step: Weights) -> Weights:
        kept = dict(gradients)
        for name in self._linears:
            left, right = (of_step[f"{name}.rgp.{part}"].astype(jnp.float32) for part in "LR")
            by_left, by_right = kept.pop(f"{name}.rgp.dL"), kept.pop(f"{name}.rgp.dR")
            kept[f"{name}.rgp.change"] = (by_left - left @ (left.T @ by_left)) @ right + left @ by_right
        return kept

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        changed = {
            f"{name}.weight": weights[f"{name}.weight"] + linear.reoriented(weights[f"{name}.rgp.change"])
            for name, linear in self._linears.items()
        }
        return self.architecture, weights | changed


def _carriers(matrix: jax.Array, rank: int, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One round of power iteration, as in the paper. Its start is public."""
    start = jax.random.normal(jax.random.key(step), (matrix.shape[1], rank))
    left = jnp.linalg.qr(matrix @ start)[0]
    return left, jnp.linalg.qr(matrix.T @ left)[0].T
