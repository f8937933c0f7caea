"""The names by which runs go in a comparison: those of their folders, made distinct."""

import collections
import os
from collections.abc import Sequence

from upath import UPath

from pipelines.dataset.errors import printable
from trainer.files import PathLike, as_path, is_local
from trainer.run_paths import ADAPTER_FOLDER, STATEMENT_FILE, RunPaths


def names_of(paths: Sequence[PathLike], summaries: Sequence[str], public: bool) -> list[str]:
    """Returns a distinct name for each run. Equal names get the runs' `summaries`, and if those are equal, numbers.

    A private page first tells them apart by the folders above them. A public page never shows those.
    """
    parts = [_named_folder(path).parts or ("model",) for path in paths]
    names = [printable(own[-1]) for own in parts]
    for depth in range(2, 0 if public else max(map(len, parts)) + 1):
        names = _where_it_helps(names, [printable("/".join(own[-depth:])) for own in parts])
    names = _where_it_helps(names, [f"{name} ({summary})" for name, summary in zip(names, summaries, strict=True)])
    while len(set(names)) < len(names):
        names = _where_it_helps(names, [f"{name} ({names[: at + 1].count(name)})" for at, name in enumerate(names)])
    return names


def _where_it_helps(names: Sequence[str], longer_names: Sequence[str]) -> list[str]:
    """Returns the longer name of each run that shares its name with a run whose longer name is another."""
    choices = collections.defaultdict(set)
    for name, longer in zip(names, longer_names, strict=True):
        choices[name].add(longer)
    return [longer if len(choices[name]) > 1 else name for name, longer in zip(names, longer_names, strict=True)]


def _named_folder(path: PathLike) -> UPath:
    """Returns the folder that the user named, for a path that may end in folders that usertune named."""
    folder = as_path(path)
    if is_local(folder):
        folder = UPath(os.path.abspath(folder.path))
    if folder.name == ADAPTER_FOLDER and (folder.parent / STATEMENT_FILE).is_file():
        folder = folder.parent
    run = RunPaths(folder.parent)
    if folder == run.release and run.private.is_dir():
        folder = run.root
    is_made_by_fit = folder.name == "run" and (folder.parent / "private" / "fit.json").is_file()
    return folder.parent if is_made_by_fit else folder
