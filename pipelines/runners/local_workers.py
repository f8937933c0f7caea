"""Starts worker processes for Beam's local runner, and reaches them through Unix sockets in a private folder.

Beam's own `multi_processing` mode listens on every network interface without authentication, which would expose the
data, and waits for ever if a worker is killed.

The workers are registered with Beam as a new kind of environment. The servers that they connect to have no such hook:
the runner creates `worker_handlers.GrpcServer` itself, and that binds four servers to "[::]:0", with no option for
the address. So `private_sockets` replaces `grpc.server` while a job runs. This relies on Beam's internals, which is
why setup.py allows only the minor version of Beam that is tested.
"""

import contextlib
import contextvars
import itertools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.transforms.environments import Environment, python_sdk_capabilities
from google.protobuf import json_format, text_format

from pipelines.dataset import DataError

_URN = "usertune:env:local_process:v1"
_MAX_PARENT_BYTES = 70  # a socket's whole path may have about 100 bytes
# A worker ends when its standard input closes, so it cannot outlive a launcher that was killed.
_WORKER_SCRIPT = """
import logging, os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
logging.disable(logging.CRITICAL)  # a step's failure reaches the launcher in the step's result
from apache_beam.runners.worker import sdk_worker_main
sdk_worker_main.main(sys.argv)
"""


@dataclass
class _LocalJob:
    """What the servers and the workers of one running pipeline share."""

    socket_folder: str
    crash_codes: list[int] = field(default_factory=list)  # the exit codes of workers that ended before they were closed

    def socket_address(self, port: int) -> str:
        """Returns the address of the socket that stands in for a port number."""
        return f"unix:{self.socket_folder}/{port}"


_current_job = contextvars.ContextVar[_LocalJob]("current_job")
_one_job_at_a_time = threading.Lock()


class LocalProcessEnvironment(Environment):
    """The Beam environment whose workers this module starts. Its pipelines must run inside `private_sockets()`."""

    def __init__(self) -> None:
        super().__init__(capabilities=python_sdk_capabilities())

    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        """Returns the name and the empty payload by which a pipeline's graph refers to this environment."""
        return _URN, b""


Environment.register_urn(_URN, bytes, lambda *_: LocalProcessEnvironment())


@contextlib.contextmanager
def private_sockets() -> Iterator[None]:
    """Makes a pipeline run in this block listen on private sockets, and reports a worker's crash as a `DataError`."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_PARENT_BYTES:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(dir=parent) as folder:  # only this user may enter it
        job = _LocalJob(folder)
        token = _current_job.set(job)
        try:
            with _one_job_at_a_time, _redirect_grpc_servers(job):
                yield
        except Exception:
            if job.crash_codes:
                raise DataError(
                    f"A worker process ended with code {job.crash_codes[0]}, "
                    "which most often means that memory ran out. "
                    "Use fewer workers, with `-- --direct_num_workers=1`, or run the job on Dataflow."
                ) from None
            raise
        finally:
            _current_job.reset(token)


@contextlib.contextmanager
def _redirect_grpc_servers(job: _LocalJob) -> Iterator[None]:
    """Replaces `grpc.server`, so that a server of this job listens on a socket whatever address it is given."""
    original = grpc.server
    port_numbers = itertools.count(1)

    def create_server(*args: Any, **kwargs: Any) -> grpc.Server:
        server = original(*args, **kwargs)
        listen = server.add_insecure_port

        def listen_on_socket(ignored_address: str) -> int:
            port = next(port_numbers)
            listen(job.socket_address(port))
            return port

        if _current_job.get(None) is job:  # servers that other threads create are left alone
            server.add_insecure_port = listen_on_socket
        return server

    grpc.server = create_server
    try:
        yield
    finally:
        grpc.server = original


@WorkerHandler.register_environment(_URN, bytes)
class _WorkerProcess(GrpcWorkerHandler):
    """Beam's handle on one worker process."""

    def __init__(self, payload: bytes, state: Any, provision_info: Any, grpc_server: Any) -> None:
        self._job = _current_job.get()
        self._closing = threading.Event()
        super().__init__(state, provision_info, grpc_server)

    def port_from_worker(self, port: int) -> str:
        return self._job.socket_address(port)

    def start_worker(self) -> None:
        variables = {
            "CONTROL_API_SERVICE_DESCRIPTOR": text_format.MessageToString(self.control_api_service_descriptor()),
            "PIPELINE_OPTIONS": json_format.MessageToJson(self.provision_info.provision_info.pipeline_options),
            "WORKER_ID": self.worker_id,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # a notebook may have added to it
            "GRPC_VERBOSITY": "NONE",
        }
        # In a session of its own, so that Ctrl-C reaches the launcher alone, which then ends the workers.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_SCRIPT],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._watch_for_crash, daemon=True).start()

    def _watch_for_crash(self) -> None:
        """Fails the runner's requests if the process ends early, so that the runner does not wait for it."""
        code = self._process.wait()
        if not self._closing.is_set():
            self._job.crash_codes.append(code)
        while not self._closing.wait(0.1):  # also fails the requests that are yet to be sent
            self.control_conn.abort(RuntimeError(f"A worker ended with code {code}"))

    def close(self) -> None:
        self._closing.set()
        super().close()

    def stop_worker(self) -> None:
        self._process.kill()
        self._process.communicate()
