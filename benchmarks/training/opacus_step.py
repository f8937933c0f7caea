"""DP-SGD in Opacus, on transformers' model and PEFT's LoRA. It uses hooks: ghost mode refuses tied embeddings."""

import warnings
from collections.abc import Sequence
from typing import Any

import opacus
import peft
import torch
import transformers

from benchmarks.training.padding import Padded, padded
from trainer.config import Config
from trainer.privacy.batching import Unit


class OpacusStep:
    def __init__(self, config: Config, microbatch_size: int = 1) -> None:
        warnings.simplefilter("ignore")
        transformers.logging.disable_progress_bar()
        settings = transformers.AutoConfig.from_pretrained(str(config.model.name))
        settings.update({key: 0.0 for key in settings.to_dict() if key.endswith("pdrop")})
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            str(config.model.name), config=settings, dtype=torch.float32
        )
        if config.tuning.method == "lora":
            # PEFT's default targets are ours too.
            model = peft.get_peft_model(model, peft.LoraConfig(r=config.tuning.in_effect["rank"]))
        self._model = opacus.GradSampleModule(model.train(), loss_reduction="sum")
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = opacus.optimizers.DPOptimizer(
            torch.optim.Adam(trainable, config.training.learning_rate),
            noise_multiplier=1.0,
            max_grad_norm=config.privacy.clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        self.microbatch_size = microbatch_size

    def __call__(self, units: Sequence[Unit]) -> float:
        microbatches, total = self.microbatches(units), 0.0
        for rows in microbatches:
            total += self._backward(rows)
            # What BatchMemoryManager does: clip and add up, and only noise and update after the last one.
            self._optimizer.signal_skip_step(rows is not microbatches[-1])
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
        return total / sum(map(len, units))

    def microbatches(self, units: Sequence[Unit]) -> list[Padded]:
        return padded(units, self.microbatch_size)

    def _backward(self, rows: Padded) -> float:
        tokens, targets, weights = map(torch.from_numpy, rows)
        positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        logits = self._model(input_ids=tokens, position_ids=positions, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        loss = losses @ weights.flatten()
        loss.backward()
        return loss.item()
