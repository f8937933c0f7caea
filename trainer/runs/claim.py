"""Lets one job own a run. A killed job's claim lapses by itself."""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from upath import UPath

from trainer.errors import TrainingError
from trainer.files import files_under, is_local

log = logging.getLogger("usertune")

LEASE_SECONDS = 20.0
_BEATS_PER_LEASE = 5
_RELEASED = b"released"

# Raises if the claim has passed to another job. Call it before each write that matters.
Confirm = Callable[[], None]


def claim(private: UPath) -> contextlib.AbstractContextManager[Confirm]:
    return _lock(private) if is_local(private) else _lease(private)


def _taken(private: UPath) -> TrainingError:
    return TrainingError(f"Another job is training {private.parent}. Wait for it, or stop it first.")


@contextlib.contextmanager
def _lock(private: UPath) -> Iterator[Confirm]:
    path = (private / "claim").path
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(private) from None

        def confirm() -> None:
            if not (os.path.exists(path) and os.path.samestat(os.fstat(file.fileno()), os.stat(path))):
                raise TrainingError(
                    f"{private.parent} was moved or deleted during training, so this job stopped. "
                    "If it was moved, resume it with its new place as --out."
                )

        yield confirm


@contextlib.contextmanager
def _lease(private: UPath) -> Iterator[Confirm]:
    """A bucket has no locks. The owner of the highest numbered claim keeps rewriting it, and a newcomer
    who sees it stand still creates the next, which only one can do. No clocks are compared."""
    claims = private / "claim"

    def newest() -> int:
        return max((int(name) for name in files_under(claims) if name.isdigit()), default=0)

    previous = newest()
    if previous:
        _wait_out(claims / str(previous), private)
    own = claims / str(previous + 1)
    try:
        own.fs.pipe_file(own.path, b"0", mode="create")
    except FileExistsError:
        raise _taken(private) from None

    def confirm() -> None:
        if newest() != previous + 1:
            raise _taken(private)

    stop = threading.Event()
    heart = threading.Thread(target=_beat, args=(own, stop), daemon=True)
    heart.start()
    try:
        yield confirm
    finally:
        stop.set()
        heart.join()
        own.fs.pipe_file(own.path, _RELEASED)


def _wait_out(other: UPath, private: UPath) -> None:
    seen = other.fs.cat_file(other.path)
    if seen != _RELEASED:
        log.info("Waiting up to %d seconds to see whether the run's last job is alive.", LEASE_SECONDS)
    for _ in range(_BEATS_PER_LEASE):
        if seen == _RELEASED:
            return
        time.sleep(LEASE_SECONDS / _BEATS_PER_LEASE)
        before, seen = seen, other.fs.cat_file(other.path)
        if seen not in (before, _RELEASED):
            raise _taken(private)


def _beat(own: UPath, stop: threading.Event) -> None:
    beats = 0
    while not stop.wait(LEASE_SECONDS / _BEATS_PER_LEASE):
        beats += 1
        with contextlib.suppress(Exception):  # Each store has errors of its own. The next beat tries again.
            own.fs.pipe_file(own.path, str(beats).encode())
