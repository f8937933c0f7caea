"""Each step's figures, under private/: as JSON lines, and as TensorBoard events."""

import json
import struct
import time
from typing import Any

from pipelines.dataset import field_header, tfrecord
from trainer.files import files_under, write_whole
from trainer.runs.run_folder import RunFolder

Record = dict[str, Any]


def write_records(run: RunFolder, records: list[Record]) -> None:
    """Each checkpoint gets files of the steps before it, named by the first, which a replay rewrites."""
    first, lines = f"{records[0]['step']:09}", "".join(json.dumps(record) + "\n" for record in records)
    for path, content in (
        (run.private / "metrics" / f"{first}.jsonl", lines.encode()),
        (run.private / "tensorboard" / f"events.out.tfevents.{first}.usertune", _events(records)),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        # TensorBoard would read a half-written file whose name says that it holds events.
        write_whole(path, content, beside=run.private / "metrics")


def read_records(run: RunFolder) -> list[Record]:
    files = [file for name, file in files_under(run.private / "metrics").items() if name.endswith(".jsonl")]
    by_step = {record["step"]: record for file in files for record in map(json.loads, file.read_text().splitlines())}
    return [by_step[step] for step in sorted(by_step)]


def _events(records: list[Record]) -> bytes:
    """Spelt out, since TensorBoard's own writer imports TensorFlow wherever that is installed."""
    clock = time.time() - sum(record["seconds"] for record in records)
    events = [_event(clock, 0, _field(3, b"brain.Event:2"))]
    for record in records:
        clock += record["seconds"]
        scalars = {name: value for name, value in record.items() if name != "step" and value is not None}
        values = (_field(1, name.encode()) + struct.pack("<Bf", 0x15, value) for name, value in scalars.items())
        events.append(_event(clock, record["step"], _field(5, b"".join(_field(1, value) for value in values))))
    return b"".join(map(tfrecord, events))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    step_as_varint = field_header(0, step)[1:]
    return struct.pack("<BdB", 0x09, wall_time, 0x10) + step_as_varint + content


def _field(number: int, payload: bytes) -> bytes:
    return field_header(number, len(payload)) + payload
