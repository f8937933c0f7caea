"""Small file operations that work the same on a disk and in a bucket."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from upath import UPath

from trainer.errors import TrainingError

PathLike = str | os.PathLike[str] | UPath
Schema = TypeVar("Schema", bound=BaseModel)

_TRANSFERS_AT_ONCE = 16


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def sha256_of(path: UPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def files_under(folder: UPath) -> dict[str, UPath]:
    """Every file below a folder, by its relative name."""
    root = folder if not is_local(folder) else folder.absolute()
    root.fs.invalidate_cache()
    prefix = root.path.rstrip("/") + "/"
    names = sorted(name.removeprefix(prefix) for name in root.fs.find(root.path))
    return {name: folder / name for name in names}


def read_json(path: UPath) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TrainingError(f"{path} is missing. Restore it, or point to a complete folder.") from None
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"{path} is not valid JSON ({error}). Restore it from a good copy.") from None
    if not isinstance(content, dict):
        raise TrainingError(f"{path} does not hold a JSON object. Restore it from a good copy.")
    return content


def read_versioned(path: UPath, schema: type[Schema], newest: int) -> Schema:
    content = read_json(path)
    version = content.get("format_version")
    if not isinstance(version, int):
        raise TrainingError(f"{path} has no format_version, so usertune did not write it. Restore it.")
    if version > newest:
        raise TrainingError(f"{path} has format version {version}, which is newer. Upgrade usertune.")
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise TrainingError(f"{path} is damaged ({place}: {problem['msg']}). Restore it.") from None


def write_whole(path: UPath, content: bytes, mode: int = 0o666, beside: UPath | None = None) -> None:
    """After a crash the file is either as before or complete. It is made in its own folder, or in `beside`."""
    if not is_local(path):
        path.write_bytes(content)
        return
    partial = Path((beside or path.parent).path, f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path.path)


def write_json(path: UPath, content: Any, mode: int = 0o666) -> None:
    write_whole(path, (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode(), mode)


def remove(folder: UPath) -> None:
    if folder.exists():
        folder.fs.rm(folder.path, recursive=True)


def copy_folder(source: UPath, target: UPath) -> None:
    """Between a local folder and any other."""

    def copy(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        transfer = target.fs.put_file if is_local(source) else source.fs.get_file
        transfer((source / name).path, (target / name).path)

    with ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
        list(pool.map(copy, files_under(source)))
