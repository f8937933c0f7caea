"""The `fetch` command: states a dataset's size and licence, then downloads the files that the folder lacks."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from tqdm import tqdm
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import is_local
from pipelines.fetching.publications import file_name, find_publication
from pipelines.fetching.transfer import FileStatus, Transfer, file_status

_CONCURRENT_FILES = 8
_log = logging.getLogger("usertune.fetch")

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")


def fetch(
    name: str, out: PathLike, *, files: int | None = None, mirror: str | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Downloads "c4", "stackoverflow" or "ccnews" into the folder `out`. The same call resumes.

    `files` takes only that many of the first files, `mirror` replaces the publisher's host, and `dry_run` only finds
    the sizes. A file gets its name only once it has been checked, and a checked file costs no further request.
    """
    download = Download(name, locate(out), files, mirror)
    if not dry_run:
        download.complete()
    remote_files = [status.file for status in download.statuses]
    return {
        "dataset": name,
        "path": str(download.folder),
        "licence": download.publication.licence,
        "files": [file.name for file in remote_files],
        "bytes": download.total_bytes,
        "downloaded_bytes": 0 if dry_run else download.missing_bytes,
        "missing_bytes": download.missing_bytes if dry_run else 0,
        "checks": sorted({file.algorithm or "size" for file in remote_files}),
    }


class Download:
    """The download of one dataset into a folder.

    Creating it finds out what the folder lacks, and logs that with the licence. Nothing is written until `complete`.
    """

    def __init__(self, name: str, folder: UPath, files: int | None, mirror: str | None) -> None:
        self.folder = folder
        self.publication = find_publication(name)
        urls = self.publication.urls(mirror, files)
        _check_folder(folder)
        _log.info("%s\nLicence: %s", self.publication.title, self.publication.licence)
        self.statuses = _find_statuses(urls, folder)
        self.total_bytes = sum(status.file.size for status in self.statuses)
        self.missing_bytes = sum(status.missing_bytes for status in self.statuses)
        _log.info(
            "Size: %s in %d file(s), of which %s to download",
            format_bytes(self.total_bytes),
            len(urls),
            format_bytes(self.missing_bytes),
        )

    def complete(self) -> None:
        """Downloads and checks every file that is not done, several at a time."""
        _check_space(self.folder, self.missing_bytes)
        unfinished = [status for status in self.statuses if not status.done]
        stop = threading.Event()
        hide_bar = None if self.missing_bytes else True  # to tqdm, None means "unless on a terminal"
        with tqdm(total=self.missing_bytes, unit="B", unit_scale=True, disable=hide_bar) as bar:
            try:
                _map_in_threads(Transfer(self.folder, bar.update, stop).complete, unfinished, stop)
            except OSError as error:
                raise DataError(
                    f"Cannot write to {self.folder}: {error.strerror or error}. "
                    "Correct that, and run the same command again."
                ) from None


def format_bytes(size: int) -> str:
    """Returns a size as people read it, such as "326GB"."""
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size}B"


def _check_folder(folder: UPath) -> None:
    # Writing to a bucket that does not exist would try to create it.
    if folder.drive and not is_local(folder) and not folder.fs.exists(folder.drive):
        raise DataError(f"Cannot find the bucket of {folder}. Create it, or check its name and your credentials.")
    if folder.is_file():
        raise DataError(f"{folder} is a file. Choose a folder.")


def _find_statuses(urls: Sequence[str], folder: UPath) -> list[FileStatus]:
    folder.fs.invalidate_cache()
    listing = folder.fs.ls(folder.path, detail=True) if folder.exists() else ()
    sizes = {os.path.basename(entry["name"]): entry["size"] for entry in listing}
    return _map_in_threads(lambda url: file_status(url, folder, sizes.get(file_name(url))), urls, threading.Event())


def _check_space(folder: UPath, needed_bytes: int) -> None:
    if not is_local(folder):
        return
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_bytes = shutil.disk_usage(nearest_existing.path).free
    if free_bytes < needed_bytes:
        raise DataError(
            f"{folder} has room for {format_bytes(free_bytes)}, and the download needs {format_bytes(needed_bytes)}. "
            "Choose another disk or a bucket, or take fewer --files."
        )


def _map_in_threads(
    function: Callable[[_Item], _Outcome], items: Sequence[_Item], stop: threading.Event
) -> list[_Outcome]:
    """Returns `function` of each item, in order. The first failure, or Ctrl-C, sets `stop` and is raised."""
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            stop.set()
            pool.shutdown(cancel_futures=True)
            raise
    return [future.result() for future in futures]
