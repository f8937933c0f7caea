"""The record of why each document went. It tells what the private data holds, so it lies apart from the corpus."""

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
from pipelines.dataset.manifest import read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import CONCURRENT_REQUESTS, is_local
from pipelines.partitioning.output import work_folder

EXCLUDED_DOMAIN = "excluded_domain"
EXAMPLE_URL = "url_of_example"
NEAR_EXAMPLE = "near_duplicate_of_example"
PASSAGE = "passage_of_example"
NEAR_DUPLICATE = "near_duplicate"

SUMMARY_FILE = "summary.json"
_OUR_FILE = re.compile(r"summary\.json|removed-\d+-of-\d+\.jsonl|\.unfinished-.*|\.DS_Store")

Removal = dict[str, Any]


def record_folder(given: PathLike | None, out: UPath, overwrite: bool) -> UPath:
    """Refuses a folder that the record may not go to."""
    if given is None and not out.name:
        raise DataError(f"There is no room beside {out} for the record of removals. Name a folder with --record.")
    folder = _beside(out) if given is None else locate(given)
    remedy = "Name a new or empty folder with --record."
    if lies_in(folder, out) or lies_in(out, folder):
        raise DataError(f"The record of removals is private, and {folder} would put it with the corpus. {remedy}")
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file, so the record of removals cannot go there. {remedy}")
    for name in _names(folder):
        if not _OUR_FILE.fullmatch(name):
            raise DataError(f"{folder} holds something other than a record of removals ({quoted(name)}). {remedy}")
    if given is not None and not overwrite and _summary(folder).get("corpus", str(out)) != str(out):
        raise DataError(f"{folder} holds the record of another corpus. Name another --record, or pass --overwrite.")
    return folder


def _beside(corpus: UPath) -> UPath:
    return corpus.with_name(f"{corpus.name}.private")


def lies_in(path: UPath, folder: UPath) -> bool:
    """Whatever the links and the stores. A folder lies in itself."""
    inner, outer = (os.path.realpath(one.path) if is_local(one) else str(one) for one in (path, folder))
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def _names(folder: UPath) -> list[str]:
    folder.fs.invalidate_cache()
    return sorted(child.name for child in folder.iterdir()) if folder.exists() else []


def _summary(folder: UPath) -> dict[str, Any]:
    """Empty if the record is missing or unfinished."""
    try:
        summary = json.loads((folder / SUMMARY_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def filtered_against(corpus: UPath) -> set[str] | None:
    """The fingerprints of the --against datasets, if the corpus has its own record beside it."""
    summary = _summary(_beside(corpus))
    return set(summary["against"].values()) if summary.get("fingerprint") == read_manifest(corpus).fingerprint else None


@contextlib.contextmanager
def private_work_folder(folder: UPath) -> Iterator[UPath]:
    with work_folder(folder) as work:
        if is_local(folder):
            os.chmod(folder.path, 0o700)
        yield work


def write_removals(work: str, number: int, count: int, removals: Sequence[Removal]) -> None:
    lines = sorted(json.dumps(removal) + "\n" for removal in removals)
    (UPath(work) / f"removed-{number:05d}-of-{count:05d}.jsonl").write_bytes("".join(lines).encode())


def publish_record(folder: UPath, work: UPath, corpus: dict[str, Any], against: dict[str, str]) -> None:
    """The summary goes first and comes back last, so no mix of two records looks finished."""
    (folder / SUMMARY_FILE).unlink(missing_ok=True)
    stale, store = [name for name in _names(folder) if name != work.name], folder.fs
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:  # C4's record has thousands of files
        list(pool.map(lambda name: store.rm((folder / name).path, recursive=True), stale))
        list(pool.map(lambda name: store.mv((work / name).path, (folder / name).path), _names(work)))
    summary = {"corpus": corpus["path"], "against": against}
    summary |= {key: corpus[key] for key in ("fingerprint", "read", "kept", "dropped")}
    (folder / SUMMARY_FILE).write_bytes(json.dumps(summary, indent=2).encode() + b"\n")
