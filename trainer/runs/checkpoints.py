"""Orbax checkpoints of whole arrays, so that a run can resume on any mesh. They never hold the key."""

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
from trainer.files import copy_folder, files_under, is_local, read_versioned, remove, write_json

FORMAT_VERSION = 1
# Written last: a checkpoint without it was interrupted.
_MARKER = "progress.json"


class Progress(BaseModel):
    format_version: int = FORMAT_VERSION
    run: str
    step: int = 0
    cursors: list[tuple[int, int]] = []


def latest(folder: UPath, run: str) -> Progress:
    markers = [name.split("/") for name in files_under(folder)]
    steps = [int(parts[0]) for parts in markers if parts[1:] == [_MARKER] and parts[0].isdigit()]
    if not steps:
        return Progress(run=run)
    path = folder / str(max(steps)) / _MARKER
    progress = read_versioned(path, Progress, FORMAT_VERSION)
    if progress.run != run or progress.step != max(steps):
        raise TrainingError(f"{path.parent} belongs to another run or step. Move it out.")
    return progress


def save(folder: UPath, progress: Progress, state: Any) -> None:
    target = folder / str(progress.step)
    remove(target)
    with _on_disk(target) as local:
        _checkpointer().save(f"{local.path}/state", {name: np.asarray(leaf) for name, leaf in _named(state).items()})
        if not is_local(target):
            copy_folder(local, target)
    write_json(target / _MARKER, progress.model_dump())
    for older in folder.iterdir():
        if older.name != target.name and older.name.isdigit():
            remove(older)


def restore(folder: UPath, step: int, abstract_state: Any) -> Any:
    """The state, in host memory."""
    arrays = _read(folder / str(step), _named(abstract_state))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), arrays)


def restore_weights(folder: UPath, step: int, names: Sequence[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, _read(folder / str(step), [f"weights.{name}" for name in names]), strict=True))


def _read(source: UPath, names: Iterable[str]) -> list[np.ndarray]:
    with _on_disk(source) as local:
        if not is_local(source):
            copy_folder(source, local)
        try:
            arrays = _checkpointer().restore(f"{local.path}/state")
            return [np.asarray(arrays[name]) for name in names]
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise TrainingError(
                f"{source} is damaged ({type(error).__name__}). Delete it, and the run replays from its start."
            ) from error


def _checkpointer() -> ocp.Checkpointer:
    """It works for this host alone, and waits for no other."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _on_disk(folder: UPath) -> Iterator[UPath]:
    """Orbax would reach a bucket through TensorFlow, so it is only ever given a local folder."""
    if is_local(folder):
        yield folder.absolute()
    else:
        with tempfile.TemporaryDirectory(prefix="usertune-") as staging:
            yield UPath(staging)
