"""Reads PEFT's adapter_config.json, and refuses by name whatever would make PEFT compute something that we do not."""

import math
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import read_json
from trainer.models.locate import ADAPTER_CONFIG

MERGING_REMEDY = "Merge the adapter with PEFT's merge_and_unload, save the result with its tokenizer, and give that."

# Keys that have no effect on a loaded adapter beyond what its tensors show, or none unless another key is set.
_HARMLESS_KEYS = {
    *("base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # PEFT corrects it to suit each layer.
}


class LoraSettings(BaseModel):
    """The keys that decide what a LoRA adapter computes, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    # The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    # PEFT keeps whatever is in this key when it saves an adapter again, so usertune's notes go here.
    auto_mapping: dict[str, Any] | None = None

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_regular_expressions(cls, patterns: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            _look_up(patterns, "", None)
        except re.error as error:
            raise ValueError(str(error)) from None
        return patterns

    def rank_of(self, stored_module: str) -> int:
        """Returns the rank of a module's update."""
        return _look_up(self.rank_pattern, stored_module, self.r)

    def scale_of(self, stored_module: str) -> float:
        """Returns the factor on a module's update."""
        rank = self.rank_of(stored_module)
        alpha = _look_up(self.alpha_pattern, stored_module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_settings(folder: UPath) -> LoraSettings:
    """Returns the settings of the adapter in a folder. Any other key that is switched on is refused, even a new one."""
    path = folder / ADAPTER_CONFIG
    config = read_json(path)
    try:
        settings = LoraSettings.model_validate(config)
        unsupported = [
            key for key in config if config[key] and key not in {*_HARMLESS_KEYS, *LoraSettings.model_fields}
        ]
    except ValidationError as error:
        unsupported = [str(error.errors()[0]["loc"][0])]
    if unsupported:
        key = unsupported[0]
        raise TrainingError(
            f"{path}: {key} = {config.get(key)!r} is not supported, since usertune computes only plain LoRA. "
            f"{MERGING_REMEDY}"
        )
    return settings


def _look_up(patterns: dict[str, Any] | None, stored_module: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches the end of a module's name, as PEFT does."""
    matches = [value for pattern, value in (patterns or {}).items() if re.match(rf"(.*\.)?({pattern})$", stored_module)]
    return matches[0] if matches else default
