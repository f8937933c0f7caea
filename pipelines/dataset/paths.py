"""Turns a path as it was typed into a path on a local disk or in a remote store."""

import os
from collections.abc import Sequence

from upath import UPath

from pipelines.dataset.bucket import check_bucket, is_in_bucket
from pipelines.dataset.errors import DataError

PathLike = str | os.PathLike[str] | UPath


def as_path_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    """Returns one path, or several, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike | UPath) else list(paths)


def locate(path: PathLike) -> UPath:
    """Returns the path made absolute, since workers and later reads may have another working folder.

    Raises DataError if the path's store cannot be used. The path itself need not exist.
    """
    text = str(path) if isinstance(path, UPath) else os.fspath(path)
    # Without this, gcsfs contacts the cloud's metadata address, even on a laptop.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    try:
        located = UPath(text)
        _ = located.fs  # fails now, not midway through a job, if the store's package is missing
    except (ImportError, ValueError) as error:
        raise DataError(
            f"Cannot reach {text}: {error}. Check its spelling; gs:// needs the extra usertune[gcp]."
        ) from None
    if is_in_bucket(located):
        check_bucket(located)
    if not located.protocol:
        located = UPath(os.path.abspath(os.path.expanduser(text)))
    check_name_is_text(located)
    return located


def check_name_is_text(path: UPath) -> None:
    """Raises DataError if the path has bytes that are not UTF-8, since a manifest or a run could not store it."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(str(path)).decode(errors="backslashreplace")
        raise DataError(f"The name of {shown} is not valid UTF-8. Rename it.") from None
