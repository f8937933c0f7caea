"""Checkpoints of whole arrays, so that a run can resume on any mesh. They never hold the key or any noise.

A checkpoint is a folder named after its step, with the arrays in NumPy's .npz format, and a progress file whose hash
covers both. Version 1 stored the arrays with Orbax and had no hash. It is still read.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from pydantic import BaseModel
from upath import UPath

from pipelines.dataset.file_operations import make_folder, remove_tree
from trainer.errors import TrainingError
from trainer.files import copy_folder, files_under, is_local, read_versioned, sha256_of, write_json

FORMAT_VERSION = 2
_ARRAYS_FILE = "state.npz"
# It is written last, so a checkpoint without it was interrupted.
_PROGRESS_FILE = "progress.json"
_TRIAL_FOLDER = "trial"


class Progress(BaseModel):
    """How far a run had come at a checkpoint."""

    format_version: int = FORMAT_VERSION
    # The id of the run's own charge.
    run: str
    # The number of steps done.
    step: int = 0
    # For a packed corpus, where each row goes on (see `shuffling.packed_batches`).
    cursors: list[tuple[int, int]] = []
    # Of the arrays' file and the fields above.
    sha256: str | None = None


def latest(folder: UPath, run_id: str) -> Progress:
    """Returns the progress at the last complete checkpoint, or step 0 if there is none."""
    paths = [name.split("/") for name in files_under(folder)]
    steps = [int(parts[0]) for parts in paths if parts[1:] == [_PROGRESS_FILE] and parts[0].isdigit()]
    if not steps:
        return Progress(run=run_id)
    checkpoint = folder / str(max(steps))
    progress = _read_progress(checkpoint)
    if progress.run != run_id or progress.step != max(steps):
        raise TrainingError(f"{checkpoint} belongs to another run or step. Move it out.")
    return progress


def save(folder: UPath, progress: Progress, state: Any) -> None:
    """Writes a checkpoint, and only then removes the older ones."""
    target = folder / str(progress.step)
    _write(target, progress, _leaves_by_name(state))
    for older in folder.iterdir():
        if older.name != target.name and older.name.isdigit():
            remove_tree(older)


def check_round_trip(folder: UPath) -> None:
    """Writes a tiny checkpoint, reads it back and deletes it. It raises if that fails, before any work is at stake."""
    trial = folder / _TRIAL_FOLDER
    try:
        _write(trial, Progress(run=_TRIAL_FOLDER), {"numbers": np.arange(4)})
        _read_arrays(trial, ["numbers"])
        remove_tree(trial)
    except (TrainingError, OSError) as error:
        raise TrainingError(
            f"A trial checkpoint in {folder} could not be written and read back, so no step was taken. "
            f"Check its free space and permissions, or choose another --out. The cause: {error}"
        ) from None


def restore(folder: UPath, step: int, abstract_state: Any) -> Any:
    """Returns the state after `step`, in host memory, with the structure of `abstract_state`."""
    arrays = _read_arrays(folder / str(step), _leaves_by_name(abstract_state))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), arrays)


def restore_weights(folder: UPath, step: int, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the named weights after `step`."""
    arrays = _read_arrays(folder / str(step), [f"weights.{name}" for name in names])
    return dict(zip(names, arrays, strict=True))


def _write(checkpoint: UPath, progress: Progress, arrays: dict[str, Any]) -> None:
    remove_tree(checkpoint)
    with _local_stand_in(checkpoint) as local:
        make_folder(local)
        try:
            with open((local / _ARRAYS_FILE).path, "wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            remove_tree(local)  # A part of a checkpoint is of no use, and the disk may be full.
            raise OSError(error.errno, error.strerror, local.path) from None
        digest = _digest(local, progress)
        if not is_local(checkpoint):
            copy_folder(local, checkpoint)
    write_json(checkpoint / _PROGRESS_FILE, progress.model_dump() | {"sha256": digest})


def _read_progress(checkpoint: UPath) -> Progress:
    return read_versioned(checkpoint / _PROGRESS_FILE, Progress, FORMAT_VERSION)


def _read_arrays(checkpoint: UPath, names: Iterable[str]) -> list[np.ndarray]:
    progress = _read_progress(checkpoint)
    with _local_stand_in(checkpoint) as local:
        if not is_local(checkpoint):
            copy_folder(checkpoint, local)
        if progress.format_version == 1:
            return _read_version_1(checkpoint, local, names)
        if not (local / _ARRAYS_FILE).is_file() or _digest(local, progress) != progress.sha256:
            raise _damaged_error(checkpoint, "it does not match its hash")
        with np.load((local / _ARRAYS_FILE).path) as arrays:
            return [arrays[name] for name in names]


def _read_version_1(checkpoint: UPath, local: UPath, names: Iterable[str]) -> list[np.ndarray]:
    import orbax.checkpoint as ocp

    # This checkpointer works for this host alone, and waits for no other.
    host = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    # Orbax takes a `[` in a path for a pattern, so it gets the folder under a plain name.
    with tempfile.TemporaryDirectory(prefix="usertune-") as plain_folder:
        os.symlink(local.path, f"{plain_folder}/checkpoint")
        try:
            checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)
            arrays = checkpointer.restore(f"{plain_folder}/checkpoint/state")
            return [np.asarray(arrays[name]) for name in names]
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise _damaged_error(checkpoint, type(error).__name__) from error


def _digest(local: UPath, progress: Progress) -> str:
    content = progress.model_dump_json(exclude={"sha256"}) + sha256_of(local / _ARRAYS_FILE)
    return hashlib.sha256(content.encode()).hexdigest()


def _damaged_error(checkpoint: UPath, evidence: str) -> TrainingError:
    return TrainingError(f"{checkpoint} is damaged ({evidence}). Delete it, and the run replays from its start.")


def _leaves_by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _local_stand_in(folder: UPath) -> Iterator[UPath]:
    """Gives a local folder itself, or a temporary one in place of a bucket's."""
    if is_local(folder):
        yield folder.absolute()
    else:
        with tempfile.TemporaryDirectory(prefix="usertune-") as staging:
            yield UPath(staging)
