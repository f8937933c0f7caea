"""Reads a config from YAML with `key=value` overrides, and explains its mistakes.

*Settings* are the nested dicts that a user wrote. A *config* is the checked object that is made from them.
"""

import copy
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.config import Config, CoreConfig, ExecutionConfig, PlanningConfig, Section
from trainer.errors import TrainingError
from trainer.files import as_path
from trainer.limits import check_limits

MAX_CONFIG_BYTES = 64 * 1024
# The values of these keys are not parsed as YAML, since a folder may be called 2024, and text may hold a colon or a #.
_VERBATIM_KEYS = (
    *("data", "model.name", "model.base", "model.tokenizer"),
    *("description.data", "description.purpose", "description.licence", "description.contact"),
)
# The sections that describe many runs, and the command that takes each.
_GRID_COMMANDS = {"sweep": "sweep", "scaling": "scaling run"}

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)


class _ExecutionOnly(Section):
    execution: ExecutionConfig = ExecutionConfig()


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Returns the config in a YAML file or a mapping, with the user's `key=value` overrides applied."""
    origin = "config" if isinstance(source, Mapping) else str(source)
    config = check_settings(read_settings(source, overrides), Config, origin)
    planning = config.privacy.planning
    if overrides and planning.merged_with(planning_in(source)) != planning:
        raise TrainingError(
            "An override removes `privacy.planning`, which is what choosing these settings has cost. "
            "Override single keys, as in privacy.epsilon=4."
        )
    return config


def check_settings(settings: Mapping[str, Any], schema: type[SectionT], origin: str = "config") -> SectionT:
    """Returns the settings as a `schema`, or raises an error that names the key at fault."""
    try:
        checked = schema.model_validate(settings)
    except ValidationError as error:
        raise TrainingError(f"{origin}: {_explain(error)}") from None
    if isinstance(checked, CoreConfig):
        check_limits(checked)
    return checked


def override_execution(execution: ExecutionConfig, overrides: Sequence[str]) -> ExecutionConfig:
    """Returns `execution` with the user's `execution.key=value` overrides applied."""
    settings = read_settings({"execution": execution.model_dump()}, overrides)
    return check_settings(settings, _ExecutionOnly).execution


def planning_in(source: ConfigSource) -> PlanningConfig:
    """Returns what a config says that its planning has cost. The rest of the config need not be valid."""
    privacy = read_settings(source).get("privacy")
    planning = privacy.get("planning", {}) if isinstance(privacy, dict) else {}
    try:
        return PlanningConfig.model_validate(planning)
    except ValidationError:
        raise TrainingError("`privacy.planning` is not as `usertune plan` wrote it. Restore it.") from None


def read_settings(
    source: ConfigSource, overrides: Sequence[str] = (), extra_keys: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the settings as they were written: not yet checked, and with no defaults.

    An override may set any key of a `Config`, or one of `extra_keys`.
    """
    settings = _copy_as_plain_values(source) if isinstance(source, Mapping) else _read_yaml_file(as_path(source))
    for override in overrides:
        _apply_override(settings, override, extra_keys)
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in settings.items() if value is not None}


def set_value(settings: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Sets a key such as "training.steps" in place, and makes the sections on its way."""
    *sections, last_key = dotted_key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    settings[last_key] = value


def keys_of(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Yields every valid dotted key, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if get_origin(field.annotation) is tuple:
            continue
        for member_type in (field.annotation, *get_args(field.annotation)):
            if isinstance(member_type, type) and issubclass(member_type, BaseModel):
                yield from keys_of(member_type, f"{prefix}{name}.")


def _copy_as_plain_values(value: Any) -> Any:
    """Returns a copy that overrides can change, in which paths are strings."""
    if isinstance(value, Mapping):
        return {key: _copy_as_plain_values(item) for key, item in value.items()}
    if isinstance(value, os.PathLike | UPath):
        return str(value)
    return copy.copy(value)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except Exception as error:  # For a value such as 2024-13-45 or `!!int ten`, the parser raises Python's own errors.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise TrainingError(f"{origin}{line}: not valid YAML ({problem}).") from None


def _read_yaml_file(path: UPath) -> dict[str, Any]:
    if not is_file(path):
        raise TrainingError(f"{path}: no such config file. The folder configs/ has some to start from.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise TrainingError(f"{path}: a config is a YAML file of at most {MAX_CONFIG_BYTES:,} bytes.")
    settings = _parse_yaml(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise TrainingError(f"{path}: a config maps `data`, `model`, `privacy` and `training` to settings.")
    return settings


def _apply_override(settings: dict[str, Any], override: str, extra_keys: Sequence[str]) -> None:
    key, equals_sign, text = override.partition("=")
    if not equals_sign:
        raise TrainingError(f"`{override}` is not an override. Write key=value, as in training.steps=100.")
    if key not in {*keys_of(), *extra_keys}:
        raise TrainingError(_explain_unknown_key(key, extra_keys))
    is_verbatim = key in _VERBATIM_KEYS and text != "null"
    set_value(settings, key, text if is_verbatim else _parse_yaml(text, f"`{override}`"))


def _explain_unknown_key(key: str, extra_keys: Sequence[str] = ()) -> str:
    def similarity(valid_key: str) -> float:
        of_whole_key = difflib.SequenceMatcher(None, key, valid_key).ratio()
        of_last_part = difflib.SequenceMatcher(None, key.split(".")[-1], valid_key.split(".")[-1]).ratio()
        return of_whole_key + of_last_part

    nearest = max([*keys_of(), *extra_keys], key=similarity)
    return f"unknown key `{key}`. The nearest valid one is `{nearest}`."


def _explain(error: ValidationError) -> str:
    """Returns one sentence about the mistake that is most useful to hear of first."""
    # A misspelt key also shows up as a missing one, so it is reported first.
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    # Pydantic also names the member of a union that it tried.
    key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("function-"))
    if problem["type"] == "extra_forbidden":
        if key in _GRID_COMMANDS:
            return f"`{key}` describes many runs. Give this config to `usertune {_GRID_COMMANDS[key]}`."
        return _explain_unknown_key(key)
    if problem["type"] == "missing":
        return f"`{key}` is missing. Add it to the config, or pass {key}=VALUE."
    enclosing_keys = (valid_key for valid_key in keys_of() if f"{key}.".startswith(f"{valid_key}."))
    key = max(enclosing_keys, key=len, default=key)
    reason = problem["msg"].removeprefix("Value error, ")
    value = problem["input"]
    shown_value = f" is {value!r}" if isinstance(value, str | int | float | None) else ""
    return f"`{key}`{shown_value}: {reason[0].lower()}{reason[1:]}."
