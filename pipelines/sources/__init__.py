"""The kinds of input that `prepare` reads. To add one, write a `records.Source` and list it here."""

import importlib
import inspect
from collections.abc import Sequence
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


def open_source(name: str, inputs: Sequence[PathLike], out: UPath, options: dict[str, Any]) -> Source:
    """An option that is None or False was not given."""
    if name not in SOURCES:
        raise DataError(f"There is no source {name!r}. Choose one of {', '.join(SOURCES)}.")
    opener = getattr(importlib.import_module(SOURCES[name]), f"open_{name}")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if foreign := sorted(given.keys() - inspect.signature(opener).parameters.keys()):
        raise DataError(f"--{foreign[0].replace('_', '-')} does not apply to {name}. Leave it out.")
    if " ".join(given.get("unit", "").lower().split()) == EXAMPLE_UNIT:
        raise DataError(
            f"--unit {EXAMPLE_UNIT!r} is kept for data without users. Say what one user is, or use "
            "`prepare table --example-level`."
        )
    return opener(inputs, out, **given)
