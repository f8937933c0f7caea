"""Lists the interface of the code as it is now, in the form that compatibility.py compares."""

import argparse
import inspect
import subprocess
import tempfile
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import pipelines.dataset
import pipelines.dataset.writer
import usertune

# The only internal names that the tests in this folder use. Follow them when they are renamed.
# isort: split
from trainer.config import Config
from usertune.cli import _parsers as build_parsers
from usertune.scaling.grid import ScalingConfig as ScalingSection
from usertune.sweeps.grid import SweepConfig as SweepSection

REPOSITORY = Path(__file__).parents[2]
SOURCES = ("table", "stackexchange", "tff", "news", "email", "tfds", "grouper", "task")
DOCUMENTED_METHODS = {"Dataset": ["split"], "Split": ["read", "read_flat", "user_id"]}


def current_interface():
    _, commands = build_parsers()
    return {
        **{f"command {name}": _arguments_of_command(parser) for name, parser in commands.items()},
        **_config_sections(Config, "config"),
        **_config_sections(SweepSection, "config.sweep"),
        **_config_sections(ScalingSection, "config.scaling"),
        **{f"usertune.{name}": _arguments_of_function(getattr(usertune, name)) for name in usertune.__all__},
        **_keywords_of_sources(commands["prepare"]),
        **_dataset_package(),
        "make": {target: {} for target in _make_targets()},
    }


def _arguments_of_command(parser):
    """Positional arguments go by their place, since a user never types their names."""
    positionals = [action for action in parser._actions if not action.option_strings]
    arguments = {f"argument {place}": action for place, action in enumerate(positionals, start=1)}
    arguments |= {flag: action for action in parser._actions for flag in action.option_strings}
    return {name: _facts_of_action(action) for name, action in arguments.items() if name not in ("-h", "--help")}


def _facts_of_action(action):
    counts = {None: "one", 0: "none", "?": "one or none", "*": "any number", "+": "one or more"}
    facts = {"takes": "one, repeatable" if isinstance(action, argparse._AppendAction) else counts[action.nargs]}
    if action.nargs != 0:
        facts["accepts"] = list(action.choices or [_any(action.type if action.type in (int, float) else str)])
    # Python 3.11 marks a positional argument that takes any number as required.
    if action.required and action.nargs != "*":
        return facts | {"required": True}
    return facts | {"default": to_jsonable_python(action.default or None if action.nargs == "*" else action.default)}


def _config_sections(section, name):
    """Returns a group for the section, and one for each section within it."""
    groups = {name: {}}
    for key, field in section.model_fields.items():
        facts = groups[name][key] = {"accepts": []}
        for alternative in _alternatives(field.annotation):
            if isinstance(alternative, str):
                facts["accepts"].append(alternative)
            elif issubclass(alternative, BaseModel):
                groups |= _config_sections(alternative, f"{name}.{key}")
            elif alternative in (bool, int, float, str, type(None)):
                facts["accepts"].append(_any(alternative))
        facts["accepts"] = sorted(set(facts["accepts"]))
        default = field.get_default(call_default_factory=True)
        if field.is_required():
            facts["required"] = True
        elif not isinstance(default, BaseModel):  # Its own keys give a section's defaults.
            facts["default"] = to_jsonable_python(default)
    return groups


def _alternatives(annotation):
    """Yields the classes and the literal strings in a type, at any depth."""
    if typing.get_origin(annotation):
        for argument in typing.get_args(annotation):
            yield from _alternatives(argument)
    elif isinstance(annotation, type | str):
        yield annotation


def _any(kind):
    return "<null>" if kind is type(None) else f"<{kind.__name__}>"


def _arguments_of_function(function):
    arguments = {}
    parameters = [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments["*"] = {"position": position}
        elif parameter.kind is not parameter.VAR_KEYWORD:
            arguments[parameter.name] = _facts_of_parameter(parameter, position)
    return arguments


def _facts_of_parameter(parameter, position):
    facts = {
        parameter.POSITIONAL_ONLY: {"passed_by": ["position"], "position": position},
        parameter.POSITIONAL_OR_KEYWORD: {"passed_by": ["position", "keyword"], "position": position},
        parameter.KEYWORD_ONLY: {"passed_by": ["keyword"]},
    }[parameter.kind]
    if parameter.default is parameter.empty:
        return facts | {"required": True}
    return facts | {"default": to_jsonable_python(parameter.default)}


def _keywords_of_sources(prepare_command):
    """Returns the keywords that `prepare` takes through `**` for each source.

    No public signature shows them, so each is tried on an input that does not exist. Every try fails, and a name is
    unknown if it fails as a made-up name does.
    """
    shared = {"help", "json", *inspect.signature(usertune.prepare).parameters}
    values = {
        action.dest: True if action.nargs == 0 else (action.type or str)("1000")
        for action in prepare_command._actions
        if action.dest not in shared
    }
    groups = {}
    with tempfile.TemporaryDirectory() as folder:

        def complaint(about, source, **keywords):
            try:
                usertune.prepare(source, f"{folder}/absent", f"{folder}/out", **keywords)
            except (ValueError, TypeError) as error:
                return str(error).replace(about.replace("_", "-"), about).replace(about, "NAME", 1)
            raise AssertionError("`prepare` accepted an input that does not exist")

        for source in SOURCES:
            if complaint(source, source) != complaint("invented", "invented"):
                unknown = complaint("invented", source, invented=True)
                known = [name for name, value in values.items() if complaint(name, source, **{name: value}) != unknown]
                groups[f"usertune.prepare({source!r})"] = {name: {} for name in known}
    return groups


def _dataset_package():
    exported = {name: getattr(pipelines.dataset, name) for name in pipelines.dataset.__all__}
    functions = {name: item for name, item in exported.items() if inspect.isfunction(item)}
    functions |= {name: exported[name] for name in ("Example", "Message")}
    for owner, methods in DOCUMENTED_METHODS.items():
        functions |= {f"{owner}.{name}": getattr(exported[owner], name) for name in methods}
    for name in ("write_dataset", "write_corpus"):
        functions[f"writer.{name}"] = getattr(pipelines.dataset.writer, name)
    return {
        "pipelines.dataset": {name: {} if callable(item) else {"value": item} for name, item in exported.items()},
        **{f"pipelines.dataset.{name}": _arguments_of_function(function) for name, function in functions.items()},
    }


def _make_targets():
    listing = subprocess.check_output(["make", "--no-print-directory", "help"], cwd=REPOSITORY, text=True)
    return sorted(line.split()[0] for line in listing.splitlines())
