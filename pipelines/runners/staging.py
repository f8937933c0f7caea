"""Keeps a large local job's data in files, so that its memory does not grow with its input.

Beam's local runner holds in memory all that passes from one stage to the next. So here only names pass: of a file that
holds a block, or of a folder that holds a key's values. That is safe because this runner never repeats a step, and all
its workers see one disk. On any other runner, and for a small job, these transforms leave the data to Beam.
"""

import contextlib
import contextvars
import logging
import os
import pickle
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.typehints.native_type_compatibility import convert_to_beam_type
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.storage import is_local
from pipelines.runners.progress import StepCounter, doing_piece, reporting

# The shuffles of a smaller job fit in any machine's memory.
MIN_STAGED_BYTES = 64 << 20
# The disk that a job takes at its peak, for each byte of input that is all text: the dataset, and the staged blocks.
_USUAL_DISK_PER_BYTE = 1.5
# A job is refused below this much, since much of an input may be fields that are not kept.
_LEAST_DISK_PER_BYTE = 0.25
_log = logging.getLogger("usertune.prepare")


@dataclass
class _Stage:
    """The folder of one staged job, and the steps that count their progress in it."""

    folder: Path
    steps: list[StepCounter] = field(default_factory=list)


_current_stage = contextvars.ContextVar[_Stage | None]("current_stage", default=None)


@contextlib.contextmanager
def staged(work: UPath, input_bytes: int) -> Iterator[None]:
    """Makes a local pipeline that is built and run in this block keep its data in files, if its input is large.

    They lie in a private folder inside `work` or, if that is in a bucket, inside the temporary folder.
    """
    if input_bytes < MIN_STAGED_BYTES:
        yield
        return
    _check_disk(work, input_bytes)
    with tempfile.TemporaryDirectory(prefix="staged-", dir=_staging_parent(work), ignore_cleanup_errors=True) as folder:
        stage = _Stage(Path(folder).absolute())
        token = _current_stage.set(stage)
        try:
            with reporting(stage.steps):
                yield
        finally:
            _current_stage.reset(token)


def _staging_parent(out: UPath) -> Path:
    return Path(out.path if is_local(out) else tempfile.gettempdir())


def free_disk(out: UPath) -> int:
    """Returns the free bytes on the disk that a job which writes to `out` stages its data on."""
    parent = _staging_parent(out).absolute()
    return shutil.disk_usage(next(folder for folder in (parent, *parent.parents) if folder.exists())).free


def _check_disk(work: UPath, input_bytes: int) -> None:
    free, usual = free_disk(work), _USUAL_DISK_PER_BYTE * input_bytes
    remedy = "Choose an --out" if is_local(work) else "Set TMPDIR to a folder"
    if free >= usual:
        return
    problem = f"This job may need {usual / 1e9:,.1f} GB of disk, and has {free / 1e9:,.1f} GB."
    if free < _LEAST_DISK_PER_BYTE * input_bytes:
        raise DataError(f"{problem} {remedy} on a larger disk, or free some space.")
    _log.warning("Warning: %s It fits only if much of the input is not kept.", problem)


def step_counter(title: str, pieces: int = 0) -> StepCounter | None:
    """Returns the counter for a new step of the job that is being built, or None if the job is not staged.

    `pieces` is how many pieces of work the step is known to have before the job runs.
    """
    stage = _current_stage.get()
    if stage is None:
        return None
    step = StepCounter(stage.folder / str(len(stage.steps)), title)
    step.folder.mkdir()
    step.add_waiting(pieces)
    stage.steps.append(step)
    return step


@dataclass(frozen=True)
class _BlockInFile:
    """Stands for a block while that waits on the disk."""

    path: Path
    step: StepCounter  # the step that takes it


def stash_blocks(elements: beam.PCollection) -> beam.PCollection:
    """Returns the elements with a stand-in for each block of bytes, which `take_block` turns back, once.

    In reports of progress, taking the blocks is a step of its own.
    """
    step = step_counter("Distributing the records")
    return elements if step is None else elements | "Stash blocks" >> beam.Map(_stash, step)


def _stash(element: Any, step: StepCounter) -> Any:
    if not isinstance(element, bytes):
        return element
    path = step.folder / f"{uuid.uuid4().hex}.block"
    path.write_bytes(element)
    step.add_waiting()
    return _BlockInFile(path, step)


def take_block(block: Any) -> bytes:
    """Returns the bytes of an element of `stash_blocks`, and frees their room on the disk."""
    if not isinstance(block, _BlockInFile):
        return block
    with doing_piece(block.step):
        content = block.path.read_bytes()
        block.path.unlink()
    return content


class GroupAndApply(beam.PTransform):
    """Groups the (key, value) pairs of all its inputs, and calls `function((key, values), *arguments)` on each group.

    The values come in no fixed order, and can be iterated more than once. A key is a number, or a tuple of numbers and
    plain words. The outputs are named "main" and `extra_outputs`. `title` names the step in reports of progress.
    """

    def __init__(
        self,
        function: Callable[..., Iterable[Any]],
        *arguments: Any,
        title: str,
        pair_type: Any,
        extra_outputs: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._function = function
        self._arguments = arguments
        self._title = title
        self._pair_type = pair_type
        self._extra_outputs = extra_outputs

    def expand(self, inputs: Any) -> Any:
        """Returns the outputs. In a staged job, Beam groups only the keys."""
        apply = beam.FlatMap(self._function, *self._arguments)
        if step := step_counter(self._title):
            apply = beam.FlatMap(_apply_to_files, step, self._function, *self._arguments)
            inputs = [pairs | f"Stage {n}" >> beam.FlatMap(_append_to_file, step) for n, pairs in enumerate(inputs)]
        merged = inputs | beam.Flatten()
        merged.element_type = convert_to_beam_type(tuple[str, Any] if step else self._pair_type)
        return merged | beam.GroupByKey() | "Apply" >> apply.with_outputs(*self._extra_outputs, main="main")


def _append_to_file(pair: tuple[Any, Any], step: StepCounter) -> Iterator[tuple[str, Any]]:
    """Appends the value to this worker's file for its key. The worker that meets a key first yields it, by name."""
    key, value = pair
    name = "key-" + "-".join(map(str, key if isinstance(key, tuple) else [key]))
    try:
        (step.folder / name).mkdir()
    except FileExistsError:
        pass
    else:
        step.add_waiting()
        yield name, key
    with open(step.folder / name / f"{os.getpid()}-{threading.get_ident()}", "ab") as file:
        pickle.dump(value, file)


def _apply_to_files(
    group: tuple[str, Iterable[Any]], step: StepCounter, function: Callable[..., Iterable[Any]], *arguments: Any
) -> Iterator[Any]:
    name, (key,) = group
    with doing_piece(step):
        yield from function((key, _ValuesInFiles(step.folder / name)), *arguments)
        shutil.rmtree(step.folder / name)


@dataclass(frozen=True)
class _ValuesInFiles:
    """One key's values, which are read from its folder one at a time."""

    folder: Path

    def __iter__(self) -> Iterator[Any]:
        for path in sorted(self.folder.iterdir()):
            with open(path, "rb") as file:
                while file.peek(1):
                    yield pickle.load(file)
