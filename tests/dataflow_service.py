"""A stand-in for the Dataflow service on loopback. Beam's real DataflowRunner stages, submits and polls against it.

It shows that what is submitted is enough to run the job elsewhere. It shows nothing of Dataflow's own shuffle,
scaling or limits.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from tests import loopback

PLACE = ["--runner=DataflowRunner", "--project=some-project", "--region=us-central1"]
# Runs in the workers' environment. As may happen on Dataflow, every bundle runs twice, and a group's values are
# fetched as they are read.
_RUN_STAGED_GRAPH = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import StateServicer

# Rolling the state back between a bundle's two runs would empty the groups kept there. No step has state of its own.
StateServicer.checkpoint = StateServicer.restore = lambda self: None
graph = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in graph.components.environments.values():
    environment.urn = python_urns.SUBPROCESS_SDK
    environment.payload = f"{sys.executable} -m apache_beam.runners.worker.sdk_worker_main".encode()
    del environment.dependencies[:]
runner = FnApiRunner(bundle_repeat=1, use_state_iterables=True)
runner._num_workers = 2  # the option is read only for a pipeline object, and this is its graph
runner.run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()
"""


class DataflowService(loopback.Server):
    """`execute(staged)` runs a job, given its staged files by name, and raises if it fails."""

    def __init__(self, store, execute):
        super().__init__()
        # Beam speaks plain HTTP only to the name "localhost".
        self.stand_in = ["--no_auth", f"--dataflow_endpoint=http://localhost:{self.port}"]
        self.options = [*PLACE, *self.stand_in]
        self.execute = execute
        self.refusal = None  # a message to refuse jobs with
        self.poll_failures = []  # the HTTP status of each of the next answers about a running job
        self.polls_while_cancelling = 0
        self.jobs = []
        self.cancelled = set()
        self._store, self._runs, self._pool = store, [], ThreadPoolExecutor(1)

    def answer(self, request):
        _, _, rest = urlsplit(request.path).path.partition("/jobs")
        if self.refusal:
            return request.reply(403, {"error": {"code": 403, "message": self.refusal}})
        if request.command == "POST":
            self.jobs.append(json.loads(request.body))
            self._runs.append(self._pool.submit(self.execute, self._staged(self.jobs[-1])))
            return request.reply(200, {"id": str(len(self.jobs) - 1), "currentState": "JOB_STATE_PENDING"})
        if self.poll_failures:
            status = self.poll_failures.pop(0)
            return request.reply(status, {"error": {"code": status, "message": "Not now"}})
        number = int(rest.split("/")[1])
        run = self._runs[number]
        error = run.exception() if run.done() else None
        if rest.endswith("/messages"):
            message = {"messageText": str(error), "messageImportance": "JOB_MESSAGE_ERROR"}
            return request.reply(200, {"jobMessages": [message | {"time": "2026-01-01T00:00:00Z"}] if error else []})
        if request.command == "PUT":
            self.cancelled.add(number)
        state = "CANCELLED" if number in self.cancelled else "FAILED" if error else "DONE" if run.done() else "RUNNING"
        if state == "CANCELLED" and self.polls_while_cancelling:
            self.polls_while_cancelling -= 1
            state = "CANCELLING"
        return request.reply(200, {"id": str(number), "currentState": f"JOB_STATE_{state}"})

    def _staged(self, job):
        bucket, folder = job["environment"]["sdkPipelineOptions"]["options"]["staging_location"][5:].split("/", 1)
        names = self._store.names(f"{folder}/", bucket)
        return {name.rpartition("/")[2]: self._store.objects[bucket, name].data for name in names}


class Workers:
    """Runs jobs in an environment that holds only what the first of them staged. Installing uses the package index."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "environment/bin/python"

    def __call__(self, staged):
        if not self.python.exists():
            self._install(staged)
        self._call(self.python, "-c", _RUN_STAGED_GRAPH, input=staged["pipeline.pb"])

    def _install(self, staged):
        for name in ("requirements.txt", "workflow.tar.gz"):
            (self.folder / name).write_bytes(staged[name])
        uv = Path(sys.executable).with_name("uv")
        self._call(uv, "venv", "--python", sys.executable, "environment")
        install = [uv, "pip", "install", "--python", self.python, "--constraints", "requirements.txt"]
        self._call(*install, "usertune[gcp] @ ./workflow.tar.gz")

    def _call(self, *command, input=None):
        done = subprocess.run(command, input=input, cwd=self.folder, capture_output=True)
        if done.returncode:
            print(done.stderr.decode(), file=sys.stderr)
            raise RuntimeError(done.stderr.decode())
