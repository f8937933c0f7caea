"""File operations that mean the same on a disk and in a bucket.

The plain ones do not. In a bucket, fsspec reads `[` and `*` in a path to remove or move as a pattern, may create the
bucket in place of a folder, and answers "no such file" when it was refused.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from upath import UPath

from pipelines.dataset.bucket import is_in_bucket
from pipelines.dataset.storage import CONCURRENT_REQUESTS


def is_file(path: UPath) -> bool:
    """Returns whether there is a file at the path. If the store cannot say, its error is raised."""
    if not is_in_bucket(path):
        return path.is_file()
    try:
        return path.fs.info(path.path)["type"] == "file"
    except FileNotFoundError:
        return False


def make_folder(folder: UPath) -> None:
    """Makes a folder and those above it, unless it exists. A bucket needs none."""
    if not is_in_bucket(folder):
        folder.mkdir(parents=True, exist_ok=True)


def move_file(source: UPath, target: UPath) -> None:
    """Moves a file within one store."""
    move = source.fs.mv_file if is_in_bucket(source) else source.fs.mv
    move(source.path, target.path)


def remove_file(file: UPath) -> None:
    """Deletes a file, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        file.fs.rm_file(file.path)


def remove_tree(path: UPath) -> None:
    """Deletes a file, or a folder with everything in it, if it exists."""
    if not is_in_bucket(path):
        with contextlib.suppress(FileNotFoundError):
            path.fs.rm(path.path, recursive=True)
        return
    path.fs.invalidate_cache()
    files = [path.with_segments(name) for name in path.fs.find(path.path)]
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        list(pool.map(remove_file, files))
