"""Checks that a Cloud Storage bucket can be used, before any work starts."""

import logging

from upath import UPath

from pipelines.dataset.errors import DataError, printable

# gcsfs logs each error with its traceback before it raises it. This handler keeps that off the terminal.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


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
