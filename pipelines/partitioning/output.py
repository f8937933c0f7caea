"""Guards the output folder. A job works in a hidden subfolder, and the manifest arrives last."""

import contextlib
import itertools
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.manifest import MANIFEST_FILE, Job, Manifest, read_manifest, write_manifest
from pipelines.dataset.storage import CONCURRENT_REQUESTS, check_files, is_local

_WORK_PREFIX = ".unfinished-"
_OUR_FILE = re.compile(r"(manifest|features)\.json|(train|validation|test)\.(tfrecord|index)-\d+-of-\d+")
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def _names(out: UPath) -> list[str]:
    out.fs.invalidate_cache()
    names = (child.name for child in out.iterdir()) if out.exists() else ()
    return sorted(name for name in names if name not in _DESKTOP_LITTER)


def _differs(out: UPath) -> DataError:
    return DataError(
        f"{out} already holds a dataset made from other inputs or settings. "
        "Choose another --out, or pass --overwrite to replace it."
    )


def check_output(out: UPath, job: Job, overwrite: bool) -> Manifest | None:
    """Refuses a folder that the job may not write to. Returns the manifest of a dataset already there."""
    if out.exists() and not out.is_dir():
        raise DataError(f"{out} is a file. Choose a new or empty folder for --out.")
    names = _names(out)
    foreign = [name for name in names if not _OUR_FILE.fullmatch(name) and not name.startswith(_WORK_PREFIX)]
    # Other tools use some of the same file names, but write no index and no work folder.
    if names and not any(".index-" in name or name.startswith(_WORK_PREFIX) for name in names):
        foreign = foreign or names
    if foreign:
        raise DataError(f"{out} holds something else ({quoted(foreign[0])}). Choose a new or empty folder for --out.")
    if overwrite or MANIFEST_FILE not in names:
        return None
    try:
        earlier = read_manifest(out)
    except DataError:
        raise DataError(
            f"{out} holds a dataset whose manifest cannot be read. "
            "Choose another --out, or pass --overwrite to replace it."
        ) from None
    if earlier.job != job:
        raise _differs(out)
    return earlier


@contextlib.contextmanager
def work_folder(out: UPath) -> Iterator[UPath]:
    """A folder of this job's own. It goes when the job ends, as does `out` if it was made in vain."""
    existed = out.exists()
    work = out / f"{_WORK_PREFIX}{uuid.uuid4().hex}"
    try:
        work.mkdir(parents=True)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error.strerror or error}. Choose another --out.") from None
    try:
        yield work
    finally:
        _remove(work)
        if not existed and out.exists() and not any(out.iterdir()):
            _remove(out)


def _remove(path: UPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.fs.rm(path.path, recursive=True)


def publish(out: UPath, work: UPath, manifest: Manifest, overwrite: bool) -> None:
    """Moves the finished files from `work` into `out`, unless the same dataset is there already."""
    earlier = check_output(out, manifest.job, overwrite)  # again, since the job may have taken hours
    if earlier and earlier.fingerprint != manifest.fingerprint:
        raise _differs(out)
    current = earlier == manifest and _is_intact(out, manifest)
    write_manifest(work, manifest)
    # The manifest goes first and comes back last, so no mix of old and new looks finished. An index
    # goes last and comes back first, so any such mix is still recognised as ours.
    stale = [name for name in _names(out) if name != work.name and (name.startswith(_WORK_PREFIX) or not current)]
    _in_ranks(out, sorted(stale, key=_arrival, reverse=True), lambda name: _remove(out / name))
    if not current:
        fresh = sorted([*(file.name for file in manifest.files), MANIFEST_FILE], key=_arrival)
        _in_ranks(out, fresh, lambda name: out.fs.mv((work / name).path, (out / name).path))


def _in_ranks(out: UPath, names: list[str], action: Callable[[str], object]) -> None:
    """Finishes each rank of `_arrival` before the next. A large corpus in a bucket has tens of thousands of files."""
    for _, rank in itertools.groupby(names, _arrival):
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            list((map if is_local(out) else pool.map)(action, rank))


def _arrival(name: str) -> tuple[bool, bool]:
    return name == MANIFEST_FILE, ".index-" not in name


def _is_intact(out: UPath, manifest: Manifest) -> bool:
    try:
        check_files(out, manifest.files)
    except DataError:
        return False
    return True
