"""LoRA (Hu et al. 2021): attaching it, merging it into the weights, and writing it as PEFT does."""

from typing import Any

from flax import nnx

from trainer.models.family import CLASSIFIER, Architecture, Transformer
from trainer.models.layers import Lora
from trainer.models.tuning.method import Method, Weights, projections


class LowRank(Method):
    def attach(self, model: Transformer) -> None:
        self._rank = self.settings["rank"]
        self._alpha = self.settings["alpha"] or self._rank
        self._targets = self.settings["targets"] or self.architecture.LORA_TARGETS
        self._linears = projections(model, self._targets, self._rank)
        for linear in self._linears.values():
            linear.lora = nnx.data(Lora(linear.inputs, linear.outputs, self._rank, self._alpha / self._rank))

    def trains(self, name: str) -> bool:
        return ".lora." in name

    def released(self, weights: Weights) -> tuple[Architecture, Weights]:
        merged = dict(weights)
        for name, linear in self._linears.items():
            update = self._alpha / self._rank * (weights[f"{name}.lora.down"] @ weights[f"{name}.lora.up"])
            merged[f"{name}.weight"] = weights[f"{name}.weight"] + linear.reoriented(update)
        return self.architecture, merged

    def for_peft(self, trained: Weights, base_name: str | None) -> tuple[dict[str, Any], Weights]:
        """The contents of adapter_config.json and adapter_model.safetensors."""
        tensors = {name: weight for name, weight in trained.items() if name.startswith(CLASSIFIER)}
        for name in self._linears:
            tensors[f"{name}.lora_A.weight"] = trained[f"{name}.lora.down"].T
            tensors[f"{name}.lora_B.weight"] = trained[f"{name}.lora.up"].T
        classifies = bool(self.architecture.labels)
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if classifies else "CAUSAL_LM",
            "modules_to_save": ["classifier"] if classifies else None,
            "base_model_name_or_path": base_name,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "lora_dropout": 0.0,
            "target_modules": list(self._targets),
            "fan_in_fan_out": any(linear.inputs_first for linear in self._linears.values()),
            "bias": "none",
        }
        stored_name = self.architecture.stored_name
        return config, {f"base_model.model.{stored_name(name)}": tensor for name, tensor in tensors.items()}
