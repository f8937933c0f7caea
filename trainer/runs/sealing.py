"""Finishes the folder of a release, so that a crash leaves a complete one or none."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import make_folder, remove_tree
from trainer.description import Description
from trainer.files import files_under, is_local, write_json
from trainer.privacy.charges import Charge, total_cost
from trainer.run_paths import CARD_FILE, STATEMENT_FILE, RunPaths
from trainer.runs.description_file import write_description
from trainer.runs.statement import Statement
from trainer.runs.verification import DESCRIPTION_FILES, hash_as_released
from trainer.version import installed_version


@contextlib.contextmanager
def new_release(paths: RunPaths) -> Iterator[UPath]:
    """Yields an empty folder, which becomes the release if all goes well."""
    # A bucket cannot rename a folder. There privacy.json, which is written last, marks the release as complete.
    folder = paths.unfinished_release if is_local(paths.root) else paths.release
    remove_tree(folder)
    make_folder(folder)
    yield folder
    if folder != paths.release:
        os.rename(folder.path, paths.release.path)


def statement_of(charges: Sequence[Charge], began: datetime.date | None, **fields: Any) -> Statement:
    """Returns the statement of a release with these charges. Its `files` need only be the hashes known already."""
    cost = total_cost(charges)
    return Statement(
        **cost.model_dump(),
        date=began,
        usertune_version=installed_version(),
        adjacency=cost.neighbours,
        charges=list(charges),
        **fields,
    )


def seal(folder: UPath, statement: Statement, card: str, description: Description) -> None:
    """Writes the card and the owner's description, and last privacy.json, which lists the folder's other files."""
    (folder / CARD_FILE).write_bytes(card.encode())
    if description.by_title:
        write_description(folder, statement, description)
    names = [name for name in files_under(folder) if name not in DESCRIPTION_FILES]
    files = {name: statement.files.get(name) or hash_as_released(folder, statement, name) for name in names}
    write_json(folder / STATEMENT_FILE, statement.model_copy(update={"files": files}).model_dump(mode="json"))
