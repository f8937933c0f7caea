"""The record of removals: a folder that says why each document was removed.

It reveals what the private data holds, so it is kept apart from the corpus.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.file_operations import remove_file
from pipelines.dataset.manifest import read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import CONCURRENT_REQUESTS, is_local
from pipelines.partitioning.output import work_folder

# The reasons for a removal.
EXCLUDED_DOMAIN = "excluded_domain"
URL_OF_EXAMPLE = "url_of_example"
NEAR_DUPLICATE_OF_EXAMPLE = "near_duplicate_of_example"
PASSAGE_OF_EXAMPLE = "passage_of_example"
NEAR_DUPLICATE = "near_duplicate"

SUMMARY_FILE = "summary.json"
_EXPECTED_FILE = re.compile(r"summary\.json|removed-\d+-of-\d+\.jsonl|\.unfinished-.*|\.DS_Store")

Removal = dict[str, Any]  # one line of a removed-*.jsonl file


def choose_removals_folder(requested: PathLike | None, out: UPath, overwrite: bool) -> UPath:
    """Returns the folder for the record of removals: the one `requested` with --record, or else one beside `out`.

    Raises DataError if it overlaps the corpus or holds other files. A requested folder that holds the record of another
    corpus needs `overwrite`.
    """
    if requested is None and not out.name:
        raise DataError(f"There is no room beside {out} for the record of removals. Name a folder with --record.")
    folder = _default_removals_folder(out) if requested is None else locate(requested)
    remedy = "Name a new or empty folder with --record."
    if is_within(folder, out) or is_within(out, folder):
        raise DataError(f"The record of removals is private, and {folder} would put it with the corpus. {remedy}")
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file, so the record of removals cannot go there. {remedy}")
    for name in _list_names(folder):
        if not _EXPECTED_FILE.fullmatch(name):
            raise DataError(f"{folder} holds something other than a record of removals ({quoted(name)}). {remedy}")
    if requested is not None and not overwrite:
        earlier_corpus = _read_summary(folder).get("corpus", str(out))
        if earlier_corpus != str(out):
            raise DataError(f"{folder} holds the record of another corpus. Name another --record, or pass --overwrite.")
    return folder


def _default_removals_folder(corpus: UPath) -> UPath:
    return corpus.with_name(f"{corpus.name}.private")


def is_within(path: UPath, folder: UPath) -> bool:
    """Returns whether the path is the folder or lies inside it, in any store. Local links are followed."""
    path_text = _resolve(path)
    folder_text = _resolve(folder).rstrip("/")
    return f"{path_text}/".startswith(f"{folder_text}/")


def _resolve(path: UPath) -> str:
    return os.path.realpath(path.path) if is_local(path) else str(path)


def _list_names(folder: UPath) -> list[str]:
    folder.fs.invalidate_cache()
    return sorted(child.name for child in folder.iterdir()) if folder.exists() else []


def _read_summary(folder: UPath) -> dict[str, Any]:
    """Returns the content of summary.json, or {} if the record of removals is missing, unfinished or damaged."""
    try:
        summary = json.loads((folder / SUMMARY_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def read_against_fingerprints(corpus: UPath) -> set[str] | None:
    """Returns the fingerprints of the datasets that the corpus was filtered against.

    Returns None unless the corpus's own record of removals is beside it, in the default folder.
    """
    summary = _read_summary(_default_removals_folder(corpus))
    if summary.get("fingerprint") != read_manifest(corpus).fingerprint:
        return None
    return set(summary["against"].values())


@contextlib.contextmanager
def private_work_folder(folder: UPath) -> Iterator[UPath]:
    """Creates a work folder in `folder`, as `work_folder` does. On a disk, only its owner may then open `folder`."""
    with work_folder(folder) as work:
        if is_local(folder):
            os.chmod(folder.path, 0o700)
        yield work


def write_removals(work: str, partition: int, partition_count: int, removals: Sequence[Removal]) -> None:
    """Writes one partition's removals into the work folder, as sorted JSON lines."""
    lines = sorted(json.dumps(removal) + "\n" for removal in removals)
    (UPath(work) / f"removed-{partition:05d}-of-{partition_count:05d}.jsonl").write_bytes("".join(lines).encode())


def publish_removals(folder: UPath, work: UPath, corpus: dict[str, Any], against: dict[str, str]) -> None:
    """Replaces the content of `folder` with the files in `work`, and writes the summary.

    `corpus` is the new corpus's description, and `against` maps each `--against` dataset to its fingerprint. The old
    summary is deleted first and the new one written last, so that a mix of old and new files never looks finished.
    """
    remove_file(folder / SUMMARY_FILE)
    stale_names = [name for name in _list_names(folder) if name != work.name]
    file_system = folder.fs
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:  # for C4 there are thousands of files
        list(pool.map(lambda name: file_system.rm((folder / name).path, recursive=True), stale_names))
        list(pool.map(lambda name: file_system.mv((work / name).path, (folder / name).path), _list_names(work)))
    summary = {"corpus": corpus["path"], "against": against}
    summary |= {key: corpus[key] for key in ("fingerprint", "read", "kept", "dropped")}
    (folder / SUMMARY_FILE).write_bytes(json.dumps(summary, indent=2).encode() + b"\n")
