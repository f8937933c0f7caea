"""Orbax checkpoints of whole arrays, so that a run can resume on any mesh. They never hold the key or any noise."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from pydantic import BaseModel
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import copy_folder, files_under, is_local, read_versioned, remove_folder, write_json

FORMAT_VERSION = 1
# It is written last, so a checkpoint without it was interrupted.
_PROGRESS_FILE = "progress.json"


class Progress(BaseModel):
    """How far a run had come at a checkpoint."""

    format_version: int = FORMAT_VERSION
    # The id of the run's own charge.
    run: str
    # The number of steps done.
    step: int = 0
    # For a packed corpus, where each row goes on (see `shuffling.packed_batches`).
    cursors: list[tuple[int, int]] = []


def latest(folder: UPath, run_id: str) -> Progress:
    """Returns the progress at the last complete checkpoint, or step 0 if there is none."""
    paths = [name.split("/") for name in files_under(folder)]
    steps = [int(parts[0]) for parts in paths if parts[1:] == [_PROGRESS_FILE] and parts[0].isdigit()]
    if not steps:
        return Progress(run=run_id)
    path = folder / str(max(steps)) / _PROGRESS_FILE
    progress = read_versioned(path, Progress, FORMAT_VERSION)
    if progress.run != run_id or progress.step != max(steps):
        raise TrainingError(f"{path.parent} belongs to another run or step. Move it out.")
    return progress


def save(folder: UPath, progress: Progress, state: Any) -> None:
    """Writes a checkpoint, and only then removes the older ones."""
    target = folder / str(progress.step)
    remove_folder(target)
    arrays = {name: np.asarray(leaf) for name, leaf in _leaves_by_name(state).items()}
    with _local_stand_in(target) as local:
        _checkpointer().save(f"{local.path}/state", arrays)
        if not is_local(target):
            copy_folder(local, target)
    write_json(target / _PROGRESS_FILE, progress.model_dump())
    for older in folder.iterdir():
        if older.name != target.name and older.name.isdigit():
            remove_folder(older)


def restore(folder: UPath, step: int, abstract_state: Any) -> Any:
    """Returns the state after `step`, in host memory, with the structure of `abstract_state`."""
    arrays = _read_arrays(folder / str(step), _leaves_by_name(abstract_state))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), arrays)


def restore_weights(folder: UPath, step: int, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the named weights after `step`."""
    arrays = _read_arrays(folder / str(step), [f"weights.{name}" for name in names])
    return dict(zip(names, arrays, strict=True))


def _read_arrays(checkpoint: UPath, names: Iterable[str]) -> list[np.ndarray]:
    with _local_stand_in(checkpoint) as local:
        if not is_local(checkpoint):
            copy_folder(checkpoint, local)
        try:
            arrays = _checkpointer().restore(f"{local.path}/state")
            return [np.asarray(arrays[name]) for name in names]
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise TrainingError(
                f"{checkpoint} is damaged ({type(error).__name__}). Delete it, and the run replays from its start."
            ) from error


def _checkpointer() -> ocp.Checkpointer:
    """Returns a checkpointer that works for this host alone, and waits for no other."""
    host = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _leaves_by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _local_stand_in(folder: UPath) -> Iterator[UPath]:
    """Gives a local folder, or a temporary one for a bucket, which Orbax would reach through TensorFlow."""
    if is_local(folder):
        yield folder.absolute()
    else:
        with tempfile.TemporaryDirectory(prefix="usertune-") as staging:
            yield UPath(staging)
