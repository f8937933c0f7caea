"""Stores each step's exact figures under private/, as JSON lines and as TensorBoard events."""

import json
import struct
import time
from typing import Any

from pipelines.dataset import field_header, tfrecord
from pipelines.dataset.file_operations import make_folder
from trainer.errors import TrainingError
from trainer.files import files_under, write_atomically
from trainer.run_paths import RunPaths

# One step's figures by name, with its number under "step". A figure that the step lacks is None.
StepMetrics = dict[str, Any]


def write_metrics(run: RunPaths, steps: list[StepMetrics]) -> None:
    """Writes the steps since the last checkpoint. The files are named by the first, so a replay overwrites them."""
    name = f"{steps[0]['step']:09}"
    lines = "".join(json.dumps(metrics) + "\n" for metrics in steps)
    files = {
        run.metrics / f"{name}.jsonl": lines.encode(),
        run.tensorboard / f"events.out.tfevents.{name}.usertune": _tensorboard_events(steps),
    }
    for path, content in files.items():
        make_folder(path.parent)
        # It is written in another folder and then moved, because TensorBoard would read a half-written file.
        write_atomically(path, content, staging_folder=run.metrics)


def read_metrics(run: RunPaths) -> list[StepMetrics]:
    """Returns the figures of every saved step, in order. A step that was replayed counts once."""
    by_step: dict[int, StepMetrics] = {}
    for name, file in files_under(run.metrics).items():
        if name.endswith(".jsonl"):
            try:
                by_step |= {metrics["step"]: metrics for metrics in map(json.loads, file.read_bytes().splitlines())}
            except (ValueError, KeyError, TypeError):
                raise TrainingError(
                    f"{file} is truncated or damaged. Restore it, or delete it to go on without those steps' figures."
                ) from None
    return [by_step[step] for step in sorted(by_step)]


def _tensorboard_events(steps: list[StepMetrics]) -> bytes:
    """Encodes the protobuf by hand, since TensorBoard's own writer imports TensorFlow wherever that is installed."""
    wall_time = time.time() - sum(metrics["seconds"] for metrics in steps)
    file_version = _field(3, b"brain.Event:2")
    events = [_event(wall_time, 0, file_version)]
    for metrics in steps:
        wall_time += metrics["seconds"]
        scalars = [_scalar(name, value) for name, value in metrics.items() if name != "step" and value is not None]
        summary = _field(5, b"".join(scalars))
        events.append(_event(wall_time, metrics["step"], summary))
    return b"".join(map(tfrecord, events))


def _scalar(name: str, value: float) -> bytes:
    """Returns a `Summary.Value` with its `tag` and `simple_value`."""
    return _field(1, _field(1, name.encode()) + struct.pack("<Bf", 0x15, value))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    """Returns an `Event` with its `wall_time` and `step`, and then the fields in `content`."""
    step_as_varint = field_header(0, step)[1:]
    return struct.pack("<BdB", 0x09, wall_time, 0x10) + step_as_varint + content


def _field(number: int, payload: bytes) -> bytes:
    return field_header(number, len(payload)) + payload
