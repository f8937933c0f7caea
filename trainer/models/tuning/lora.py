"""LoRA (Hu et al. 2021): attaching it, merging it into the weights, and writing it as the PEFT library does."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from trainer.errors import TrainingError
from trainer.models.family import CLASSIFIER_PREFIX, Architecture, Transformer, Weights
from trainer.models.layers import Lora
from trainer.models.tuning.method import TuningMethod, find_projections


class LoraTuning(TuningMethod):
    """Trains a low-rank update to each target projection. The release has the updates merged into the matrices."""

    def attach(self, model: Transformer) -> None:
        self._rank = self.settings["rank"]
        self._alpha = self.settings["alpha"] or self._rank
        self._scale = self._alpha / self._rank
        self._targets = self.settings["targets"] or self.architecture.LORA_TARGETS
        self._projections = find_projections(model, self._targets, self._rank)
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
        merged, factors = dict(weights), self.module_weights(weights)
        for name, linear in self._projections.items():
            update = self._scale * (factors[f"{name}.lora.down"] @ factors[f"{name}.lora.up"])
            merged[f"{name}.weight"] = weights[f"{name}.weight"] + linear.reorient(update)
        return self.architecture, merged

    def for_peft(self, trained: Weights, base_name: str | None) -> tuple[dict[str, Any], Weights]:
        """Returns the contents of PEFT's adapter_config.json and adapter_model.safetensors.

        A classifier's head is included, since it was trained too.
        """
        tensors = {name: weight for name, weight in trained.items() if name.startswith(CLASSIFIER_PREFIX)}
        factors = self.module_weights(trained)
        for name in self._projections:
            tensors[f"{name}.lora_A.weight"] = factors[f"{name}.lora.down"].T
            tensors[f"{name}.lora_B.weight"] = factors[f"{name}.lora.up"].T
        is_classifier = self.architecture.is_classifier
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
            "modules_to_save": ["classifier"] if is_classifier else None,
            "base_model_name_or_path": base_name,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "lora_dropout": 0.0,
            "target_modules": list(self._targets),
            "fan_in_fan_out": any(linear.inputs_first for linear in self._projections.values()),
            "bias": "none",
        }
        stored_name = self.architecture.stored_name
        return config, {f"base_model.model.{stored_name(name)}": tensor for name, tensor in tensors.items()}
