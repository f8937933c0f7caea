"""One module for each model family, and the choice among them."""

from typing import Any

from pydantic import ValidationError

from trainer.errors import TrainingError
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.families.roberta import RobertaArchitecture
from trainer.models.family import Architecture

# Every supported family, by the `model_type` in its config.json.
FAMILIES: dict[str, type[Architecture]] = {
    "gpt2": Gpt2Architecture,
    "llama": LlamaArchitecture,
    "roberta": RobertaArchitecture,
}


def parse_architecture(config: dict[str, Any], path: str) -> Architecture:
    """Returns the architecture in the config.json at `path`. It refuses one that we would compute differently."""
    family = config["model_type"]
    if family not in FAMILIES:
        raise TrainingError(f"{path}: the architecture {family!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    if "quantization_config" in config:
        raise TrainingError(f"{path}: quantised weights are not supported. Use the model that they were made from.")
    try:
        return FAMILIES[family].model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        # A check that compares several sizes has no key of its own.
        key = ".".join(map(str, problem["loc"])) or "its shape"
        raise TrainingError(f"{path}: {key} is not supported ({problem['msg']}). Use a plain {family} model.") from None
