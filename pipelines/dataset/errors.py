"""The error that bad input raises, and safe ways to show that input in its message."""


class DataError(ValueError):
    """An error caused by bad input. Its message names the file, line or key, and the remedy."""


class JobNotStopped(DataError):
    """A remote job may still be running, so the folder that it writes to must be left alone."""


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that a terminal shows them and does not act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: str, limit: int = 60) -> str:
    """Returns the value escaped and in quotes, for a message. It is cut short after `limit` characters."""
    if len(value) > limit:
        value = value[:limit] + "..."
    return repr(value)


def altered_dataset_error(path: object, problem: str) -> DataError:
    """Returns the error for a dataset that fails a check. `problem` follows the path, as in "is missing"."""
    return DataError(
        f"{path} {problem}: the dataset was altered or copied in part. Copy it again, or prepare it again."
    )
