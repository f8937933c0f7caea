"""Finds a dataset's ledger: the one that its manifest is tied to, or else the one that lies beside it."""

import contextlib
import logging
import os
import uuid

from pydantic import ValidationError
from upath import UPath

from pipelines.dataset.claim import claim_output
from pipelines.dataset.errors import DataError
from pipelines.dataset.file_operations import is_file, make_folder, move_file, remove_tree
from pipelines.dataset.ledger.events import History, LedgerError, Spend
from pipelines.dataset.ledger.log import LedgerLog
from pipelines.dataset.manifest import MANIFEST_FILE, WORK_PREFIX, LedgerTie, Manifest, read_manifest, write_manifest
from pipelines.dataset.storage import is_local

log = logging.getLogger("usertune")

# A second copy of a dataset's tie, from which `prepare` ties the next dataset in the same folder.
TIE_FILE = ".ledger-tie.json"
_SUFFIX = ".ledger"


def ledger_beside(dataset: UPath) -> UPath | None:
    """Returns the place of a dataset's own ledger, as data/chats.ledger is for data/chats.

    A dataset that is reached through a link has the same one. One that fills a whole bucket has no such place.
    """
    folder = UPath(os.path.realpath(dataset.path)) if is_local(dataset) else dataset
    return folder.with_name(folder.name + _SUFFIX) if len(folder.parts) > 1 else None


def dataset_beside(ledger: UPath) -> UPath | None:
    """Returns the dataset whose own ledger this is, if there is such a dataset."""
    if not ledger.name.endswith(_SUFFIX):
        return None
    folder = ledger.parent / ledger.name.removesuffix(_SUFFIX)
    return folder if is_file(folder / MANIFEST_FILE) else None


def ledger_of(dataset: UPath, manifest: Manifest) -> UPath | None:
    """Returns the place of a dataset's ledger. A public corpus has none."""
    if manifest.public:
        return None
    return UPath(manifest.ledger.path) if manifest.ledger else ledger_beside(dataset)


def describe_ledger_place(dataset: UPath, manifest: Manifest) -> str | None:
    """Returns the same as text, for a command's result."""
    ledger = ledger_of(dataset, manifest)
    return None if ledger is None else str(ledger)


def check_is_tied_ledger(history: History | None, tie: LedgerTie, dataset: UPath) -> None:
    """Raises LedgerError unless the history is that of the very ledger that the dataset was tied to."""
    if history and history.id == tie.id:
        return
    problem = "has been replaced by another" if history else "is missing"
    raise LedgerError(
        f"The ledger of {dataset}, {tie.path}, {problem}, so what has been spent is not known. Restore it. If it has "
        f"moved, or was made anew, run `usertune ledger PATH --tie {dataset}`."
    )


def warn_of_unrecorded(dataset: UPath, cause: Exception | str) -> None:
    """Warns that the ledger beside a dataset cannot be written."""
    log.warning(
        "Warning: no ledger can be written beside %s (%s), so nothing keeps a total of what this data has cost. "
        "To keep one elsewhere, prepare the data with --ledger.",
        dataset,
        getattr(cause, "strerror", None) or cause,
    )


def tie(dataset: UPath, new_tie: LedgerTie) -> None:
    """Ties a finished dataset to a ledger. Its fingerprint stays the same."""
    if read_manifest(dataset).ledger == remembered_tie(dataset) == new_tie:
        return
    work = dataset / f"{WORK_PREFIX}{uuid.uuid4().hex}"
    with claim_output(dataset):
        manifest = read_manifest(dataset)
        warn_of_spends_left_behind(ledger_of(dataset, manifest), UPath(new_tie.path))
        make_folder(work)
        try:
            remember_tie(dataset, work, new_tie)
            write_manifest(work, manifest.model_copy(update={"ledger": new_tie}))
            move_file(work / MANIFEST_FILE, dataset / MANIFEST_FILE)
        finally:
            remove_tree(work)


def remember_tie(dataset: UPath, work: UPath, new_tie: LedgerTie) -> None:
    """Stores a tie in the dataset's TIE_FILE, by way of a work folder."""
    (work / TIE_FILE).write_bytes(new_tie.model_dump_json().encode())
    move_file(work / TIE_FILE, dataset / TIE_FILE)


def remembered_tie(dataset: UPath) -> LedgerTie | None:
    """Returns the tie of the dataset in a folder, even if its manifest is damaged or a killed job has removed it."""
    if is_file(dataset / TIE_FILE):
        with contextlib.suppress(ValidationError):
            return LedgerTie.model_validate_json((dataset / TIE_FILE).read_bytes())
    with contextlib.suppress(DataError):
        return read_manifest(dataset).ledger
    return None


def warn_of_spends_left_behind(old: UPath | None, new: UPath) -> None:
    """Warns if a dataset leaves a ledger that has entries or a cap."""
    if old is None or str(old) == str(new):
        return
    try:
        history = LedgerLog(old).read()
    except (LedgerError, OSError):  # Leaving such a ledger is how one recovers from it.
        return
    if history and (history.events(Spend) or history.cap):
        log.warning(
            "Warning: this data had the ledger %s, whose entries and cap do not apply to this dataset. If those are "
            "the same people, run `usertune ledger %s --import %s`, and set any cap there too.",
            *(old, new, old),
        )
