"""Small file operations that work the same on a disk and in a bucket."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from upath import UPath

from pipelines.dataset.file_operations import make_folder
from pipelines.dataset.paths import PathLike as PathLike  # The trainer takes the same kinds of path as a dataset does.
from pipelines.dataset.paths import locate
from pipelines.dataset.storage import is_local as is_local
from trainer.errors import TrainingError

_Stored = TypeVar("_Stored", bound=BaseModel)

_MAX_PARALLEL_TRANSFERS = 16


def as_path(path: PathLike) -> UPath:
    """Returns a path as the user spelt it. If it is in a bucket, that must exist and be readable."""
    spelt = UPath(path)
    return spelt if is_local(spelt) else locate(path)


def sha256_of(path: UPath) -> str:
    """Returns the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def files_under(folder: UPath) -> dict[str, UPath]:
    """Returns every file below a folder, at any depth, keyed and sorted by its path relative to the folder."""
    root = folder.absolute() if is_local(folder) else folder
    # A bucket's listings are cached, and another job may have written since.
    root.fs.invalidate_cache()
    prefix = root.path.rstrip("/") + "/"
    names = sorted(name.removeprefix(prefix) for name in root.fs.find(root.path))
    return {name: folder / name for name in names}


def read_json(path: UPath) -> dict[str, Any]:
    """Reads a file that holds one JSON object. A missing or damaged file raises a TrainingError."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TrainingError(f"{path} is missing. Restore it, or point to a complete folder.") from None
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"{path} is not valid JSON ({error}). Restore it from a good copy.") from None
    if not isinstance(content, dict):
        raise TrainingError(f"{path} does not hold a JSON object. Restore it from a good copy.")
    return content


def read_versioned(path: UPath, schema: type[_Stored], newest_version: int) -> _Stored:
    """Reads a JSON file that usertune wrote, as an instance of `schema`.

    It refuses a file whose `format_version` is missing or above `newest_version`.
    """
    content = read_json(path)
    version = content.get("format_version")
    if not isinstance(version, int):
        raise TrainingError(f"{path} has no format_version, so usertune did not write it. Restore it.")
    if version > newest_version:
        raise TrainingError(f"{path} has format version {version}, which is newer. Upgrade usertune.")
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise TrainingError(f"{path} is damaged ({field}: {problem['msg']}). Restore it.") from None


def write_atomically(path: UPath, content: bytes, mode: int = 0o666, staging_folder: UPath | None = None) -> None:
    """Writes a file so that, after a crash, it is either complete or as it was before.

    On a disk it is written with `mode` under a temporary name, and then renamed. The temporary file is in the same
    folder, or in `staging_folder`. In a bucket a write is already all or nothing, and `mode` has no effect.
    """
    if not is_local(path):
        path.write_bytes(content)
        return
    folder = path.parent if staging_folder is None else staging_folder
    partial = Path(folder.path, f"{path.name}.partial")
    # A file left by a crash would keep its old mode, so always create a new one.
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, path.path) from None  # A failed write does not name its file.
    partial.replace(path.path)


def write_json(path: UPath, content: Any, mode: int = 0o666) -> None:
    """Writes indented JSON with `write_atomically`. NaN and infinity, which JSON lacks, raise a ValueError."""
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    write_atomically(path, text.encode(), mode)


def copy_folder(source: UPath, target: UPath) -> None:
    """Copies every file below `source` to the same place below `target`. One of the two must be local."""

    def copy_file(name: str) -> None:
        make_folder((target / name).parent)
        transfer = target.fs.put_file if is_local(source) else source.fs.get_file
        transfer((source / name).path, (target / name).path)

    with ThreadPoolExecutor(_MAX_PARALLEL_TRANSFERS) as pool:
        # Reading the results raises the error of any copy that failed.
        list(pool.map(copy_file, files_under(source)))
