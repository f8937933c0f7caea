"""The largest sizes that a config may ask for. They are checked at once, before any model is built."""

import os

from trainer.config import Config, CoreConfig
from trainer.errors import TrainingError

_LARGEST_VALUES = {
    "model.sequence_length": 2**20,
    "model.layers": 2**10,
    "model.width": 2**16,
    "model.vocabulary_size": 2**24,
    "tuning.rank": 2**16,
    "tuning.bottleneck": 2**16,
    "tuning.factors": 2**16,
}
_MAX_MICROBATCH_TOKENS = 2**24
_MAX_GROUP_TOKENS = 2**30
_MAX_SEQUENCES_WITHOUT_PRIVACY = 2**24


def check_limits(config: CoreConfig) -> None:
    """Refuses a config with a size that no machine could train, and names the key."""
    for key, largest in _LARGEST_VALUES.items():
        section, name = key.split(".")
        _check(key, getattr(getattr(config, section), name), largest)
    length = config.model.sequence_length
    at_length = f" at a sequence length of {length:,}"
    _check("execution.microbatch_size", config.execution.microbatch_size, _MAX_MICROBATCH_TOKENS // length, at_length)
    if not isinstance(config, Config):
        return
    privacy = config.privacy
    if isinstance(privacy.group_size, int):
        _check("privacy.group_size", privacy.group_size, _MAX_GROUP_TOKENS // length, at_length)
    if not privacy.sampling:
        _check("privacy.batch_size", privacy.expected_units, _MAX_SEQUENCES_WITHOUT_PRIVACY)


def check_fits_host(parameters: int, keys: str) -> None:
    """Refuses a model whose float32 weights alone are larger than this machine's memory. `keys` set its size."""
    if 4 * parameters > host_memory():
        raise TrainingError(
            f"A model of {parameters:,} parameters needs {4 * parameters / 2**30:,.0f} GiB for its weights alone, and "
            f"this machine has {host_memory() / 2**30:,.0f}. Lower {keys}."
        )


def host_memory() -> int:
    """Returns this machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _check(key: str, value: int | None, largest: int, condition: str = "") -> None:
    if value is not None and value > largest:
        raise TrainingError(f"`{key}` is {value:,}, and the limit{condition} is {largest:,}. Lower it.")
