"""`usertune describe`: changes the owner's own words in a finished release, and nothing else."""

from collections.abc import Mapping
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.run_paths import ADAPTER_FOLDER, CARD_FILE, STATEMENT_FILE
from trainer.runs.description_file import check_description, description_path, read_description, write_description
from trainer.runs.statement import Statement, read_statement
from trainer.runs.verification import hash_as_released, release_folder


def describe(run: PathLike, changes: Mapping[str, str | None]) -> dict[str, Any]:
    """Applies the changes that are not None to the release and its adapter, and returns the whole description."""
    release = release_folder(run)
    statement = read_statement(release)
    given = {name: text for name, text in changes.items() if text is not None}
    description = check_description(read_description(release, statement).model_dump() | given)
    folders = [(release, statement)]
    if f"{ADAPTER_FOLDER}/{STATEMENT_FILE}" in statement.files:
        folders.append((release / ADAPTER_FOLDER, read_statement(release / ADAPTER_FOLDER)))
    for folder, its_statement in folders:
        _check_card(folder, its_statement)
    for folder, its_statement in folders:
        write_description(folder, its_statement, description)
    return description.model_dump() | {
        "file": str(description_path(release, statement)),
        "card": str(release / CARD_FILE) if statement.has_owners_part else None,
    }


def _check_card(release: UPath, statement: Statement) -> None:
    """Refuses a card that was changed outside its owner's part, where that part could no longer be found for sure."""
    card = release / CARD_FILE
    if not statement.has_owners_part:
        return
    if not is_file(card) or hash_as_released(release, statement, CARD_FILE) != statement.files.get(CARD_FILE):
        raise TrainingError(f"{card} is missing or has changed since its release. Restore it from a good copy.")
