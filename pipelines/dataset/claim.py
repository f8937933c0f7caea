"""Makes sure that only one job at a time writes to a folder.

On a disk, a job's *claim* is a file lock. A bucket has no locks, so there it is a *lease*: a file that the job must
keep rewriting. Either lapses by itself when the job is killed, and so does not block a resume.
"""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from upath import UPath

from pipelines.dataset.errors import DataError
from pipelines.dataset.file_operations import remove_tree
from pipelines.dataset.manifest import WORK_PREFIX
from pipelines.dataset.storage import is_local

log = logging.getLogger("usertune")

DATASET_CLAIM = f"{WORK_PREFIX}claim"
# A lease lapses when its file has not changed for this long.
LEASE_SECONDS = 20.0
_HEARTBEATS_PER_LEASE = 5
# What a lease file holds once its job has ended. Until then it holds the number of heartbeats so far.
_RELEASED = b"released"

# A function that raises if this job has lost its claim. Call it before each write that matters.
ConfirmClaim = Callable[[], None]


def hold_claim(
    path: UPath, if_taken: Exception, if_moved: Exception
) -> contextlib.AbstractContextManager[ConfirmClaim]:
    """Returns a context that holds the claim kept at `path`, and gives a function that confirms it.

    `if_taken` is raised if another live job has the claim, and `if_moved` if its folder is no longer where it was.
    """
    return _hold_lock(path.path, if_taken, if_moved) if is_local(path) else _hold_lease(path, if_taken)


@contextlib.contextmanager
def _hold_lock(lock_path: str, if_taken: Exception, if_moved: Exception) -> Iterator[ConfirmClaim]:
    """Holds a lock on a local file. The operating system releases it when the process ends, however that happens."""
    with open(lock_path, "a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise if_taken from None

        def confirm() -> None:
            # The lock stays with the open file, so check that the path still leads to that file.
            if not (os.path.exists(lock_path) and os.path.samestat(os.fstat(lock_file.fileno()), os.stat(lock_path))):
                raise if_moved

        yield confirm


@contextlib.contextmanager
def _hold_lease(lease_folder: UPath, if_taken: Exception) -> Iterator[ConfirmClaim]:
    """Holds a lease in a bucket.

    Lease files are numbered, and the job that created the highest has the claim. It keeps rewriting that file. A new
    job that sees the file stop changing creates the next one, which the bucket lets only one job do. The clocks of
    different machines are never compared.
    """

    def highest_number() -> int:
        lease_folder.fs.invalidate_cache()
        names = map(os.path.basename, lease_folder.fs.find(lease_folder.path))
        return max((int(name) for name in names if name.isdigit()), default=0)

    previous_number = highest_number()
    if previous_number:
        with contextlib.suppress(FileNotFoundError):  # its job has ended, and removed it
            _wait_for_lease_to_end(lease_folder / str(previous_number), if_taken)
    number = previous_number + 1
    lease = lease_folder / str(number)
    try:
        lease.fs.pipe_file(lease.path, b"0", mode="create")
    except FileExistsError:
        raise if_taken from None

    def confirm() -> None:
        if highest_number() != number:
            raise if_taken

    stop = threading.Event()
    heartbeat_thread = threading.Thread(target=_send_heartbeats, args=(lease, stop), daemon=True)
    heartbeat_thread.start()
    try:
        yield confirm
    finally:
        stop.set()
        heartbeat_thread.join()
        lease.fs.pipe_file(lease.path, _RELEASED)


def _wait_for_lease_to_end(lease: UPath, if_taken: Exception) -> None:
    """Waits until another job's lease is released or has lapsed. Raises if a heartbeat shows that the job is alive."""
    content = lease.fs.cat_file(lease.path)
    if content != _RELEASED:
        log.info("Waiting up to %d seconds to see whether the last job in this folder is alive.", LEASE_SECONDS)
    for _ in range(_HEARTBEATS_PER_LEASE):
        if content == _RELEASED:
            return
        time.sleep(LEASE_SECONDS / _HEARTBEATS_PER_LEASE)
        previous_content = content
        content = lease.fs.cat_file(lease.path)
        if content not in (previous_content, _RELEASED):
            raise if_taken


def _send_heartbeats(lease: UPath, stop: threading.Event) -> None:
    """Rewrites the lease file with a rising count, until `stop` is set."""
    heartbeats = 0
    while not stop.wait(LEASE_SECONDS / _HEARTBEATS_PER_LEASE):
        heartbeats += 1
        # Each kind of store raises errors of its own. After a failed write, the next heartbeat tries again.
        with contextlib.suppress(Exception):
            lease.fs.pipe_file(lease.path, str(heartbeats).encode())


@contextlib.contextmanager
def claim_output(out: UPath) -> Iterator[ConfirmClaim]:
    """Keeps other jobs from writing to a dataset's folder, which must exist, and gives a function to confirm that."""
    claim = hold_claim(
        out / DATASET_CLAIM,
        if_taken=DataError(f"Another job is writing to {out}. Wait for it, or choose another --out."),
        if_moved=DataError(f"{out} was moved or deleted during the job. Repeat the command."),
    )
    is_ours = False
    try:
        with claim as confirm:
            try:
                yield confirm
            finally:
                with contextlib.suppress(DataError):  # another job has taken it over, and still needs it
                    confirm()
                    is_ours = True
    finally:
        if is_ours:
            remove_tree(out / DATASET_CLAIM)
