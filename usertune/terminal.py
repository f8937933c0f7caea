"""Writes to a terminal that may lack Greek letters, and to a stdout that may be closed or full."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterator

_ERROR_HANDLER = "usertune-spell-out"
_SPELLINGS = {"ε": "epsilon", "δ": "delta", "σ": "sigma", "→": "->", "≤": "<=", "≥": ">=", "√": "sqrt ", "±": "+/-"}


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
