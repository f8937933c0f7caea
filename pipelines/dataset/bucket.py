"""Checks that a Cloud Storage bucket can be used, and tells a failure of the storage from a fault in a file."""

import errno
import logging

from upath import UPath

from pipelines.dataset.errors import DataError, printable

# These log each error with its traceback before they raise it. The handlers keep that off the terminal.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())
logging.getLogger("fsspec").addHandler(logging.NullHandler())

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The packages of gcsfs's own errors, and of those that it passes on. Only some installations have them.
_CLIENT_PACKAGES = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.", "requests.", "fsspec.")


def is_in_bucket(path: UPath) -> bool:
    """Returns whether the path is in Cloud Storage."""
    return path.protocol in ("gs", "gcs")


def is_storage_failure(error: BaseException) -> bool:
    """Returns whether a disk or a bucket failed or refused, as opposed to a library finding a file's content bad."""
    if isinstance(error, OSError):
        is_of_known_kind = isinstance(error, FileNotFoundError | TimeoutError | ConnectionError)
        # gcsfs reports a 403 as a plain OSError, which is also how some decoders report damage.
        if error.errno or is_of_known_kind or str(error).startswith("Forbidden: "):
            return True
    return type(error).__module__.startswith(_CLIENT_PACKAGES)


def describe_storage_failure(error: BaseException) -> str:
    """Returns one line with what the storage said, and the remedy."""
    problem = printable(" ".join(str(error).split())).rstrip(".") or type(error).__name__
    code = getattr(error, "errno", None)
    if code in _NO_ROOM:
        return f"There is no room to write: {problem}. Free some space there, and repeat the command."
    if isinstance(error, FileNotFoundError) and not code:
        return f"{problem} was not found. Check the path."
    if code and not isinstance(error, TimeoutError | ConnectionError):
        return f"{problem}. Check the path, and who may use it."
    return f"The storage failed or refused: {problem}. Check the connection and your rights, and repeat the command."


def check_bucket(path: UPath) -> None:
    """Raises DataError unless the path's bucket exists and can be listed.

    Without this check, gcsfs would create a misspelt bucket on the first write, and would report a denied request as
    a missing file.
    """
    from gcsfs.retry import HttpError
    from google.auth.exceptions import GoogleAuthError

    bucket, prefix, _ = path.fs.split_path(path.path)
    try:
        path.fs.call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
    except FileNotFoundError:
        raise DataError(f"Cannot find the bucket of {path}. Create it, or correct its name.") from None
    except (OSError, ValueError, HttpError, GoogleAuthError) as error:
        one_line = " ".join(str(error).split())
        reason = printable(one_line).rstrip(".")
        raise DataError(
            f"Cannot reach {path}: {reason}. Check the connection, and that your credentials may list the bucket "
            "(`gcloud auth application-default login`)."
        ) from None
