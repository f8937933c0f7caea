"""Writes to a terminal that may lack Greek letters or show a bar, and to a stdout that may be closed or full."""

import codecs
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator

_ERROR_HANDLER = "usertune-spell-out"
_SPELLINGS = {"ε": "epsilon", "δ": "delta", "σ": "sigma", "→": "->", "≤": "<=", "≥": ">=", "√": "sqrt ", "±": "+/-"}


class ProgressMessages(logging.StreamHandler):
    """Logs to stderr, above any progress bar. A progress message that repeats the last one is left out."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._last_message: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = record.getMessage()
        if record.levelno == logging.INFO and message == self._last_message:
            return
        self._last_message = message
        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)


def spell_out_what_it_cannot_show() -> None:
    """Makes stdout and stderr write `epsilon` for an ε that their encoding lacks, and an escape for any other."""
    codecs.register_error(_ERROR_HANDLER, _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end]
    return "".join(_SPELLINGS.get(character, ascii(character)[1:-1]) for character in characters), error.end


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Sends whatever is written to stdout to stderr instead.

    Native libraries print to stdout, as Gloo does when hosts connect, and would spoil the JSON.
    """
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)


def print_result(text: str) -> bool:
    """Prints to stdout. If that fails, it says so on stderr and returns False."""
    try:
        print(text, flush=True)
    except OSError as error:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # as in `usertune inspect DIR | head`, which is no failure
            print(
                f"usertune: the command ran, but its result could not be printed ({error.strerror}).", file=sys.stderr
            )
            return False
    return True
