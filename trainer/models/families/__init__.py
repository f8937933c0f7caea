"""One module for each model family, and the choice among them."""

from typing import Any

from pydantic import ValidationError

from trainer.errors import TrainingError
from trainer.models.families.bert import BertArchitecture
from trainer.models.families.gemma3 import Gemma3Architecture
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.families.mistral import MistralArchitecture
from trainer.models.families.modernbert import ModernBertArchitecture
from trainer.models.families.qwen import Qwen2Architecture, Qwen3Architecture
from trainer.models.families.roberta import RobertaArchitecture, XlmRobertaArchitecture
from trainer.models.families.smollm3 import SmolLm3Architecture
from trainer.models.family import Architecture

# The supported families, by the `model_type` in their config.json.
DECODERS: dict[str, type[Architecture]] = {
    "gpt2": Gpt2Architecture,
    "llama": LlamaArchitecture,
    "qwen2": Qwen2Architecture,
    "qwen3": Qwen3Architecture,
    "mistral": MistralArchitecture,
    "smollm3": SmolLm3Architecture,
    "gemma3_text": Gemma3Architecture,
}
ENCODERS: dict[str, type[Architecture]] = {
    "bert": BertArchitecture,
    "roberta": RobertaArchitecture,
    "xlm-roberta": XlmRobertaArchitecture,
    "modernbert": ModernBertArchitecture,
}
FAMILIES = DECODERS | ENCODERS


def parse_architecture(config: dict[str, Any], path: str) -> Architecture:
    """Returns the architecture in the config.json at `path`. It refuses one that we would compute differently."""
    family = config["model_type"]
    if family not in FAMILIES:
        raise TrainingError(
            f"{path}: the architecture {family!r} is not supported. For text and chat, use {_listed(DECODERS)}. "
            f"For classification, use {_listed(ENCODERS)}."
        )
    if "quantization_config" in config:
        raise TrainingError(f"{path}: quantised weights are not supported. Use the model that they were made from.")
    try:
        return FAMILIES[family].model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        # A check that compares several sizes has no key of its own.
        key = ".".join(map(str, problem["loc"])) or "its shape"
        raise TrainingError(
            f"{path}: {key} is not supported ({problem['msg']}). Use a plain {family} model, such as "
            f"{FAMILIES[family].EXAMPLE}."
        ) from None


def _listed(families: dict[str, type[Architecture]]) -> str:
    *others, last = (f"{name} (such as {family.EXAMPLE})" for name, family in families.items())
    return f"{', '.join(others)} or {last}"
