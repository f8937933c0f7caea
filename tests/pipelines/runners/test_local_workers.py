"""Local workers rely on Beam's internals, so these must pass before setup.py allows another version of Beam."""

import json
import os
import signal
import stat
from pathlib import Path

import apache_beam as beam
import grpc
import psutil
import pytest

from pipelines.dataset import DataError
from pipelines.runners import runner


def run_in_a_worker(step):
    pipeline = runner.make_pipeline(["--direct_num_workers=1", "--direct_running_mode=multi_processing"])
    runner.run(pipeline, lambda: pipeline | beam.Create([0]) | beam.Map(step))


@pytest.mark.skipif(not psutil.LINUX, reason="lists another process's sockets")
def test_a_job_listens_on_sockets_in_a_private_folder_and_on_no_port(tmp_path):
    launcher, report, create_server = os.getpid(), str(tmp_path / "report.json"), grpc.server
    ports_before = {connection.laddr.port for connection in psutil.Process().net_connections("inet")}

    def look_around(_):
        processes = psutil.Process(launcher), psutil.Process()
        ports = [connection.laddr.port for process in processes for connection in process.net_connections("inet")]
        sockets = {connection.laddr for connection in processes[0].net_connections("unix") if connection.laddr}
        modes = [stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) for path in sockets]
        Path(report).write_text(json.dumps([os.getpid(), ports, sorted(sockets), modes]))

    run_in_a_worker(look_around)
    worker, ports, sockets, modes = json.loads(Path(report).read_text())
    assert worker != launcher and set(ports) <= ports_before
    assert sockets and set(modes) == {0o700}
    assert not any(map(os.path.exists, sockets)) and grpc.server is create_server


# Beam's threads that read from the worker raise when its connection is lost.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_killed_worker_ends_the_job_with_a_message():
    create_server = grpc.server
    with pytest.raises(DataError, match=r"ended with code -9, which most often means that memory ran out\. Use fewer"):
        run_in_a_worker(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert grpc.server is create_server
