"""Reparametrised gradient perturbation, or RGP (Yu et al. 2021, arXiv 2106.09352).

RGP updates whole matrices, but clips and noises only a low-rank part of their gradients. Before each step, a matrix W
is written as LR plus a residual, where the thin matrices L and R are called its *carriers*. Only the gradients of L
and R are clipped and noised, and W's update is rebuilt from them.

Those are the gradients of dL and dR in W + dL·R + L·dR at zero, which is a LoRA of twice the rank. L and R come from
public randomness and from the change W − W₀, which is already noised, so they cost no privacy.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.models.family import Architecture, Transformer, Weights
from trainer.models.layers import Lora, parameter
from trainer.models.lazy_tensor import plus
from trainer.models.tuning.method import TuningMethod, find_projections


class RgpTuning(TuningMethod):
    """Takes the gradients of each target's `dL` and `dR`, and has the optimizer update its `change`, W − W₀."""

    def attach(self, model: Transformer) -> None:
        self._rank = self.settings["rank"]
        self._projections = find_projections(model, self.settings["targets"], self._rank)
        for linear in self._projections.values():
            linear.lora = nnx.data(Lora(linear.inputs, linear.outputs, 2 * self._rank, scale=1.0))

    def reparametrise(self, module_parameters: dict[str, nnx.Param]) -> dict[str, nnx.Param]:
        parameters = {name: placeholder for name, placeholder in module_parameters.items() if ".lora." not in name}
        for name, linear in self._projections.items():
            left_shape = (linear.inputs, self._rank)
            right_shape = (self._rank, linear.outputs)
            parameters[f"{name}.rgp.L"] = parameter(left_shape)
            parameters[f"{name}.rgp.R"] = parameter(right_shape)
            parameters[f"{name}.rgp.dL"] = parameter(left_shape)
            parameters[f"{name}.rgp.dR"] = parameter(right_shape)
            parameters[f"{name}.rgp.change"] = parameter((linear.inputs, linear.outputs))
        return parameters

    def module_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        with_lora = dict(weights)
        for name in self._projections:
            with_lora[f"{name}.lora.down"] = jnp.hstack([weights[f"{name}.rgp.dL"], weights[f"{name}.rgp.L"]])
            with_lora[f"{name}.lora.up"] = jnp.vstack([weights[f"{name}.rgp.R"], weights[f"{name}.rgp.dR"]])
        return with_lora

    def trains(self, name: str) -> bool:
        return name.endswith((".rgp.dL", ".rgp.dR"))

    def optimized_names(self, trainable_names: Iterable[str]) -> tuple[str, ...]:
        head_names = [name for name in trainable_names if not self.trains(name)]
        change_names = [f"{name}.rgp.change" for name in self._projections]
        return (*head_names, *change_names)

    def step_weights(self, weights: Weights, step: jax.Array) -> Weights:
        """Returns each target's current matrix, its carriers for this step, and zeros for `dL` and `dR`."""
        step_weights = {}
        for name, linear in self._projections.items():
            base_matrix, change = weights[f"{name}.weight"], weights[f"{name}.rgp.change"]
            # Nothing has changed before the first step, so its carriers come from the base matrix.
            source = jnp.where(step == 0, linear.reorient(base_matrix), change)
            left, right = _find_carriers(source, self._rank, step)
            step_weights[f"{name}.weight"] = (base_matrix + linear.reorient(change)).astype(base_matrix.dtype)
            step_weights[f"{name}.rgp.L"] = left.astype(base_matrix.dtype)
            step_weights[f"{name}.rgp.dL"] = jnp.zeros_like(left)
            step_weights[f"{name}.rgp.R"] = right.astype(base_matrix.dtype)
            step_weights[f"{name}.rgp.dR"] = jnp.zeros_like(right)
        return step_weights

    def optimizer_gradients(self, gradients: Weights, step_weights: Weights) -> Weights:
        """Rebuilds each matrix's gradient from its carriers' gradients ∂L and ∂R, as ∂L·R + L·∂R − LLᵀ·∂L·R."""
        gradients = dict(gradients)
        for name in self._projections:
            left = step_weights[f"{name}.rgp.L"].astype(jnp.float32)
            right = step_weights[f"{name}.rgp.R"].astype(jnp.float32)
            left_gradient = gradients.pop(f"{name}.rgp.dL")
            right_gradient = gradients.pop(f"{name}.rgp.dR")
            orthogonal_to_left = left_gradient - left @ (left.T @ left_gradient)
            gradients[f"{name}.rgp.change"] = orthogonal_to_left @ right + left @ right_gradient
        return gradients

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        changed = {
            f"{name}.weight": plus(
                weights[f"{name}.weight"], functools.partial(linear.reorient, weights[f"{name}.rgp.change"])
            )
            for name, linear in self._projections.items()
        }
        return self.architecture, weights | changed


def _find_carriers(matrix: jax.Array, rank: int, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns an orthonormal L and R that roughly span the matrix's leading singular directions.

    This is one round of power iteration, as in the paper. Its random start follows from the step, and so is public.
    """
    start = jax.random.normal(jax.random.key(step), (matrix.shape[1], rank))
    left, _ = jnp.linalg.qr(matrix @ start)
    right_transposed, _ = jnp.linalg.qr(matrix.T @ left)
    return left, right_transposed.T
