"""Worker processes for Beam's local runner, reached through sockets in a private folder.

Beam's own `multi_processing` mode listens on every network interface without authentication, which
would expose the data, and waits for ever if a worker is killed.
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
from unittest import mock

import grpc
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.transforms.environments import Environment, python_sdk_capabilities
from google.protobuf import json_format, text_format

from pipelines.dataset import DataError

_URN = "usertune:env:local_process:v1"
_LONGEST_FOLDER = 70  # a socket's whole path may have about 100 bytes
# A worker ends when its standard input closes, so it cannot outlive a launcher that was killed.
_WORKER = """
import logging, os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
logging.disable(logging.CRITICAL)  # a step's failure reaches the launcher in the step's result
from apache_beam.runners.worker import sdk_worker_main
sdk_worker_main.main(sys.argv)
"""


@dataclass
class _Run:
    folder: str
    deaths: list[int] = field(default_factory=list)  # the exit codes of workers that ended unasked


_run = contextvars.ContextVar[_Run]("run")
_open_server = grpc.server
_one_job_at_a_time = threading.Lock()


class LocalProcess(Environment):
    """A pipeline in this environment must run inside `private_sockets()`."""

    def __init__(self) -> None:
        super().__init__(capabilities=python_sdk_capabilities())

    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, b""


Environment.register_urn(_URN, bytes, lambda *_: LocalProcess())


@contextlib.contextmanager
def private_sockets() -> Iterator[None]:
    """Moves the runner's servers from network ports to sockets, for which Beam has no option."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(dir=parent if len(os.fsencode(parent)) <= _LONGEST_FOLDER else "/tmp") as folder:
        run, ports = _Run(folder), itertools.count(1)

        def server(*args: Any, **kwargs: Any) -> grpc.Server:
            made = _open_server(*args, **kwargs)
            listen = made.add_insecure_port

            def listen_privately(address: str) -> int:
                listen(_address(run, port := next(ports)))
                return port

            if _run.get(None) is run:  # not a server of another thread
                made.add_insecure_port = listen_privately
            return made

        token = _run.set(run)
        try:
            with _one_job_at_a_time, mock.patch.object(grpc, "server", server):
                yield
        except Exception:
            if run.deaths:
                raise DataError(
                    f"A worker process ended with code {run.deaths[0]}, which most often means that memory ran out. "
                    "Use fewer workers, with `-- --direct_num_workers=1`, or run the job on Dataflow."
                ) from None
            raise
        finally:
            _run.reset(token)


def _address(run: _Run, port: int) -> str:
    return f"unix:{run.folder}/{port}"


@WorkerHandler.register_environment(_URN, bytes)
class _Worker(GrpcWorkerHandler):
    def __init__(self, payload: bytes, state: Any, provision_info: Any, grpc_server: Any) -> None:
        self._run, self._closing = _run.get(), threading.Event()
        super().__init__(state, provision_info, grpc_server)

    def port_from_worker(self, port: int) -> str:
        return _address(self._run, port)

    def start_worker(self) -> None:
        settings = {
            "CONTROL_API_SERVICE_DESCRIPTOR": text_format.MessageToString(self.control_api_service_descriptor()),
            "PIPELINE_OPTIONS": json_format.MessageToJson(self.provision_info.provision_info.pipeline_options),
            "WORKER_ID": self.worker_id,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # a notebook may have added to it
            "GRPC_VERBOSITY": "NONE",
        }
        # In a session of its own, so that Ctrl-C reaches the launcher alone, which then ends the workers.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        code = self._process.wait()
        if not self._closing.is_set():
            self._run.deaths.append(code)
        while not self._closing.wait(0.1):  # also fails the requests that are yet to be sent
            self.control_conn.abort(RuntimeError(f"A worker ended with code {code}"))

    def close(self) -> None:
        self._closing.set()
        super().close()

    def stop_worker(self) -> None:
        self._process.kill()
        self._process.communicate()
