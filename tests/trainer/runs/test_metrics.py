import pytest
from tensorflow.core.util.event_pb2 import Event
from tensorflow.python.lib.io.tf_record import tf_record_iterator

from trainer.runs.metrics import read_metrics, write_metrics
from trainer.runs.run_folder import RunFolder


def test_tensorflow_reads_every_step_once_after_a_replay(tmp_path):
    records = [{"step": step, "loss": step / 7 if step % 2 else None, "seconds": 0.5} for step in (1, 2, 300, 70001)]
    for some in (records[:2], records[2:3], records[2:]):
        write_metrics(RunFolder(tmp_path), some)
    files = sorted((tmp_path / "private" / "tensorboard").iterdir())
    events = [Event.FromString(record) for file in files for record in tf_record_iterator(str(file))]
    assert all("tfevents" in file.name for file in files) and events[0].file_version == "brain.Event:2"
    found = {(event.step, value.tag): value.simple_value for event in events for value in event.summary.value}
    expected = {(one["step"], tag): one[tag] for one in records for tag in ("loss", "seconds") if one[tag]}
    assert found == pytest.approx(expected) and len(events) == len(records) + len(files)
    assert read_metrics(RunFolder(tmp_path)) == records
