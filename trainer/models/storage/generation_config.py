"""The defaults that other tools generate with, which a release takes over from its starting model."""

from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.files import read_json
from trainer.models.locate import GENERATION_CONFIG

# Only these keys are copied, and only numbers and booleans, so that no path or name can reach a release.
_KEYS = (
    *("pad_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "num_beams", "length_penalty", "max_length", "max_new_tokens"),
)


def read_generation_defaults(folder: UPath) -> dict[str, Any]:
    """Returns the sampling settings in a folder's generation_config.json, and the padding token's id, if it has any."""
    settings = {}
    if is_file(folder / "config.json"):
        settings["pad_token_id"] = read_json(folder / "config.json").get("pad_token_id")
    if is_file(folder / GENERATION_CONFIG):
        settings |= {key: value for key, value in read_json(folder / GENERATION_CONFIG).items() if value is not None}
    return {key: settings[key] for key in _KEYS if isinstance(settings.get(key), int | float)}
