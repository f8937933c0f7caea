"""The sources: the kinds of input that `prepare` reads.

A source turns input files into records, each of which is a text with the user who owns it. The privacy guarantee is
per user, so a text that is given to the wrong user loses its author's protection. A source also names its privacy
unit, which is what one user is, and lists in `not_covered` the limits that a release must disclose.

To add a source, write a subclass of `records.record.Source` and a function `open_<name>`, and list their module here.
"""

import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.paths import PathLike
from pipelines.records.record import Source

# Each source's module, which has the function open_<name>. It is imported only when that source is asked for.
SOURCES = {
    "table": "pipelines.sources.table.source",
    "stackexchange": "pipelines.sources.stackexchange.source",
    "tff": "pipelines.sources.tff",
    "news": "pipelines.sources.news",
    "email": "pipelines.sources.email.source",
    "tfds": "pipelines.sources.tfds",
    "grouper": "pipelines.sources.grouper",
    "task": "pipelines.sources.task.source",
}
_ROLE_OPTIONS = ("customer_role", "agent_role")


def options_that_are_set(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are neither None nor False, and any role that is False, as in a column of booleans."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and (value is not False or name in _ROLE_OPTIONS)
    }


def open_source(name: str, inputs: Sequence[PathLike], out: UPath, options: dict[str, Any]) -> Source:
    """Returns the source called `name`, opened on the input files or folders.

    `options` holds the command-line flags as keywords, of which only the `options_that_are_set` count.
    """
    if name not in SOURCES:
        raise DataError(f"There is no source {name!r}. Choose one of {', '.join(SOURCES)}.")
    opener = getattr(importlib.import_module(SOURCES[name]), f"open_{name}")
    set_options = options_that_are_set(options)
    unsupported = sorted(set_options.keys() - inspect.signature(opener).parameters.keys())
    if unsupported:
        raise DataError(f"--{unsupported[0].replace('_', '-')} does not apply to {name}. Leave it out.")
    privacy_unit = " ".join(set_options.get("unit", "").lower().split())
    if privacy_unit == EXAMPLE_UNIT:
        raise DataError(
            f"--unit {EXAMPLE_UNIT!r} is kept for data without users. Say what one user is, or use "
            "`prepare table --example-level`."
        )
    return opener(inputs, out, **set_options)
