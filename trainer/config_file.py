"""Reads a config from YAML with `key=value` overrides, and words its mistakes."""

import copy
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from upath import UPath

from trainer.config import Config, PlanningConfig
from trainer.errors import TrainingError

MAX_CONFIG_BYTES = 64 * 1024
# A folder may be called 2024, or hold a colon or a #.
_VERBATIM_KEYS = ("data", "model.name", "model.tokenizer")
_GRID_COMMANDS = {"sweep": "sweep", "scaling": "scaling run"}

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    try:
        config = Config.model_validate(read_settings(source, overrides))
    except ValidationError as error:
        raise TrainingError(f"{'config' if isinstance(source, Mapping) else source}: {_explain(error)}") from None
    if overrides and (kept := config.privacy.planning).joined(planning_in(source)) != kept:
        raise TrainingError(
            "An override removes `privacy.planning`, which is what choosing these settings has cost. "
            "Override single keys, as in privacy.epsilon=4."
        )
    return config


def planning_in(source: ConfigSource) -> PlanningConfig:
    privacy = read_settings(source).get("privacy")
    try:
        return PlanningConfig.model_validate(privacy.get("planning", {}) if isinstance(privacy, dict) else {})
    except ValidationError:
        raise TrainingError("`privacy.planning` is not as `usertune plan` wrote it. Restore it.") from None


def read_settings(source: ConfigSource, overrides: Sequence[str] = (), more_keys: Sequence[str] = ()) -> dict[str, Any]:
    """As they were written: not yet checked, and with no defaults. An override may also set one of `more_keys`."""
    settings = _plain(source) if isinstance(source, Mapping) else _read(UPath(source))
    for override in overrides:
        _apply(settings, override, more_keys)
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in settings.items() if value is not None}


def keys_of(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every valid dotted key, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if get_origin(field.annotation) is tuple:
            continue
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind, f"{prefix}{name}.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, os.PathLike | UPath) else copy.copy(value)


def _parse(text: str | bytes, origin: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise TrainingError(f"{origin}{line}: not valid YAML ({problem}).") from None


def _read(path: UPath) -> dict[str, Any]:
    if not path.is_file():
        raise TrainingError(f"{path}: no such config file. The folder configs/ has some to start from.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise TrainingError(f"{path}: a config is a YAML file of at most {MAX_CONFIG_BYTES:,} bytes.")
    settings = _parse(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise TrainingError(f"{path}: a config maps `data`, `model`, `privacy` and `training` to settings.")
    return settings


def _apply(settings: dict[str, Any], override: str, more_keys: Sequence[str]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise TrainingError(f"`{override}` is not an override. Write key=value, as in training.steps=100.")
    if key not in {*keys_of(), *more_keys}:
        raise TrainingError(_unknown(key, more_keys))
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    verbatim = key in _VERBATIM_KEYS and text != "null"
    settings[last] = text if verbatim else _parse(text, f"`{override}`")


def _unknown(key: str, more_keys: Sequence[str] = ()) -> str:
    def likeness(valid: str) -> float:
        whole = difflib.SequenceMatcher(None, key, valid).ratio()
        return whole + difflib.SequenceMatcher(None, key.split(".")[-1], valid.split(".")[-1]).ratio()

    return f"unknown key `{key}`. The nearest valid one is `{max([*keys_of(), *more_keys], key=likeness)}`."


def _explain(error: ValidationError) -> str:
    # A misspelt key also shows up as a missing one, so it is reported first.
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    # Pydantic also names the member of a union that it tried.
    key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("function-"))
    if problem["type"] == "extra_forbidden":
        if key in _GRID_COMMANDS:
            return f"`{key}` describes many runs. Give this config to `usertune {_GRID_COMMANDS[key]}`."
        return _unknown(key)
    if problem["type"] == "missing":
        return f"`{key}` is missing. Add it to the config, or pass {key}=VALUE."
    key = max((valid for valid in keys_of() if f"{key}.".startswith(f"{valid}.")), key=len, default=key)
    reason = problem["msg"].removeprefix("Value error, ")
    given = problem["input"]
    shown = f" is {given!r}" if isinstance(given, str | int | float | None) else ""
    return f"`{key}`{shown}: {reason[0].lower()}{reason[1:]}."
