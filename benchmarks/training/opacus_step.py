"""DP-SGD in Opacus, on transformers' GPT-2 and PEFT's LoRA. Its ghost mode refuses tied embeddings, so hooks it is."""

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
    def __init__(self, config: Config, microbatch_size: int, by_length: bool) -> None:
        warnings.simplefilter("ignore")
        transformers.logging.disable_progress_bar()
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model: Any = transformers.GPT2LMHeadModel.from_pretrained(str(config.model.name), **no_dropout)
        if config.tuning.method == "lora":
            lora = peft.LoraConfig(r=config.tuning.in_effect["rank"], target_modules=["c_attn"], fan_in_fan_out=True)
            model = peft.get_peft_model(model, lora)
        self._model = opacus.GradSampleModule(model.train(), loss_reduction="sum")
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = opacus.optimizers.DPOptimizer(
            torch.optim.Adam(trainable, config.training.learning_rate),
            noise_multiplier=1.0,
            max_grad_norm=config.privacy.clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        self._size, self._by_length = microbatch_size, by_length

    def prepare(self, units: Sequence[Unit]) -> None:
        self([units[0][:1]])

    def __call__(self, units: Sequence[Unit]) -> float:
        microbatches, total = padded(units, self._size, self._by_length), 0.0
        for rows in microbatches:
            total += self._backward(rows)
            # What BatchMemoryManager does: clip and add up, and only noise and update after the last one.
            self._optimizer.signal_skip_step(rows is not microbatches[-1])
            self._optimizer.step()
            self._optimizer.zero_grad(set_to_none=True)
        return total / sum(map(len, units))

    def _backward(self, rows: Padded) -> float:
        tokens, targets, weights = map(torch.from_numpy, rows)
        positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        logits = self._model(input_ids=tokens, position_ids=positions, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        loss = losses @ weights.flatten()
        loss.backward()
        return loss.item()
