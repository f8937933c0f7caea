"""Protects the output folder, and moves a finished dataset into it.

A job writes into a hidden subfolder, so a failure leaves earlier output untouched. The manifest is moved in last.
"""

import contextlib
import itertools
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.claim import DATASET_CLAIM
from pipelines.dataset.disclosures import is_same_dataset, may_lack_tool_calls
from pipelines.dataset.errors import JobNotStopped, quoted
from pipelines.dataset.file_operations import make_folder, move_file, remove_tree
from pipelines.dataset.ledger.ties import TIE_FILE
from pipelines.dataset.manifest import MANIFEST_FILE, WORK_PREFIX, JobSpec, Manifest, read_manifest, write_manifest
from pipelines.dataset.storage import CONCURRENT_REQUESTS, check_files, is_local

OVERWRITE_REMEDY = "Choose another --out, or pass --overwrite to replace it."
_DATASET_FILE = re.compile(r"(manifest|features)\.json|(train|validation|test)\.(tfrecord|index)-\d+-of-\d+")
# File browsers leave the first three behind. The last must outlast any one dataset in the folder.
_IGNORED_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", TIE_FILE}


def _list_names(out: UPath) -> list[str]:
    """Returns the sorted names in the folder, which need not exist, except for those of _IGNORED_FILES."""
    out.fs.invalidate_cache()
    if not out.exists():
        return []
    return sorted(child.name for child in out.iterdir() if child.name not in _IGNORED_FILES)


def _foreign_names(names: list[str]) -> list[str]:
    """Returns those of a folder's names that no job of ours wrote."""
    foreign = [name for name in names if not _DATASET_FILE.fullmatch(name) and not name.startswith(WORK_PREFIX)]
    if foreign:
        return foreign
    # Other tools use some of the same file names, but write no index and no work folder.
    written_by_us = any(".index-" in name or name.startswith(WORK_PREFIX) for name in names)
    return [] if written_by_us else names


def _other_dataset_error(out: UPath) -> DataError:
    return DataError(f"{out} already holds a dataset made from other inputs or settings. {OVERWRITE_REMEDY}")


def check_output(out: UPath, job: JobSpec, overwrite: bool) -> Manifest | None:
    """Raises DataError if the job may not write to `out`.

    Returns the manifest of the dataset that the same job wrote there earlier, or None if there is none or `overwrite`
    is set. A folder that holds other files is refused even with `overwrite`.
    """
    if out.exists() and not out.is_dir():
        raise DataError(f"{out} is a file. Choose a new or empty folder for --out.")
    names = _list_names(out)
    if foreign := _foreign_names(names):
        raise DataError(f"{out} holds something else ({quoted(foreign[0])}). Choose a new or empty folder for --out.")
    if overwrite or MANIFEST_FILE not in names:
        return None
    try:
        earlier = read_manifest(out)
    except DataError:
        raise DataError(f"{out} holds a dataset whose manifest cannot be read. {OVERWRITE_REMEDY}") from None
    if earlier.job != job:
        raise _other_dataset_error(out)
    return earlier


@contextlib.contextmanager
def work_folder(out: UPath) -> Iterator[UPath]:
    """Creates a hidden folder in `out` for this job alone, and removes it on exit, unless the job may still run.

    `out` is removed too, if this call created it and it is still empty.
    """
    out_existed = out.exists()
    work = out / f"{WORK_PREFIX}{uuid.uuid4().hex}"
    try:
        make_folder(work)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error.strerror or error}. Choose another --out.") from None
    is_still_in_use = False
    try:
        yield work
    except JobNotStopped:
        is_still_in_use = True
        raise
    finally:
        if not is_still_in_use:
            remove_tree(work)
        if not out_existed and out.exists() and not any(out.iterdir()):
            remove_tree(out)


def publish(out: UPath, work: UPath, manifest: Manifest, overwrite: bool) -> Manifest:
    """Moves the finished files from `work` into `out`, unless the same dataset is there already and intact.

    Either way, it removes the work folders that other jobs left in `out`, and returns the manifest that is now there.
    """
    earlier = check_output(out, manifest.job, overwrite)  # again, since the job may have taken hours
    if earlier:
        if not is_same_dataset(earlier, manifest):
            if may_lack_tool_calls(earlier) and manifest.has_tool_use and not earlier.has_tool_use:
                raise DataError(
                    f"{out} holds this data as an earlier version of usertune read it, without its tool calls and "
                    f"definitions. {OVERWRITE_REMEDY}"
                )
            if earlier.readers_version < manifest.readers_version:
                raise DataError(
                    f"{out} holds these files as an earlier version of usertune read them. Unless one was edited, a "
                    f"corrected reader is why they differ now. {OVERWRITE_REMEDY}"
                )
            raise _other_dataset_error(out)
        # It keeps its fingerprint, so that the runs that were trained on it still recognise it.
        manifest = manifest.model_copy(update={"not_covered": earlier.not_covered})
    up_to_date = earlier == manifest and _is_intact(out, manifest)
    write_manifest(work, manifest)

    stale_names = [name for name in _list_names(out) if name not in (work.name, DATASET_CLAIM)]
    if up_to_date:
        stale_names = [name for name in stale_names if name.startswith(WORK_PREFIX)]
    stale_names.sort(key=_publishing_stage, reverse=True)
    _apply_in_stages(out, stale_names, lambda name: remove_tree(out / name))
    if not up_to_date:
        new_names = sorted([*(file.name for file in manifest.files), MANIFEST_FILE], key=_publishing_stage)
        _apply_in_stages(out, new_names, lambda name: move_file(work / name, out / name))
    return manifest


def _publishing_stage(name: str) -> int:
    """Returns when a file is moved in: indexes first and the manifest last. Old files are removed in reverse.

    If the job is stopped midway, the folder then has no manifest, so it does not look finished. If it has any of the
    dataset's files it has an index, so `check_output` still recognises it as ours.
    """
    if name == MANIFEST_FILE:
        return 2
    return 0 if ".index-" in name else 1


def _apply_in_stages(out: UPath, names: list[str], action: Callable[[str], object]) -> None:
    """Calls `action` on each name, finishing one `_publishing_stage` before it starts the next.

    In a remote store the calls of one stage run concurrently, since a large corpus has tens of thousands of files.
    """
    for _, names_in_stage in itertools.groupby(names, _publishing_stage):
        if is_local(out):
            for name in names_in_stage:
                action(name)
        else:
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                list(pool.map(action, names_in_stage))


def _is_intact(out: UPath, manifest: Manifest) -> bool:
    try:
        check_files(out, manifest.files)
    except DataError:
        return False
    return True
