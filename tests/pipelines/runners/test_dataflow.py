"""Dataflow's options, and a job's fate as Beam's real client learns it from a stand-in for the service."""

import importlib.metadata
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from packaging.requirements import Requirement
from upath import UPath

from pipelines.dataset import DataError
from pipelines.prepare import prepare
from pipelines.runners import dataflow
from tests.dataflow_service import PLACE

ROOT = Path(__file__).parents[3]
# Building the package for the workers, and listing the installed ones, take seconds.
QUICK = ["--sdk_container_image=example/usertune", "--experiments=disable_logging_submission_environment"]


def completed(*flags, out="gs://bucket/out", inputs=("gs://bucket/in.csv",)):
    options = PipelineOptions(list(flags))
    dataflow.complete_options(options, out and UPath(out), [UPath(path) for path in inputs])
    return options.get_all_options(drop_default=True)


def test_derives_what_it_can():
    options = completed(*PLACE, "--dry_run=true")
    assert options["setup_file"] == str(ROOT / "setup.py")
    assert options["temp_location"] == "gs://bucket/usertune-temp"
    assert Path(options["requirements_file"]).read_text().splitlines() == dataflow.worker_requirements()


def test_keeps_what_was_given(tmp_path):
    (pins := tmp_path / "pins.txt").touch()
    options = completed(*PLACE, "--no_auth", "--temp_location=gs://other/temp", f"--requirements_file={pins}")
    assert (options["temp_location"], options["requirements_file"]) == ("gs://other/temp", str(pins))
    assert not {"setup_file", "requirements_file"} & completed(*PLACE, "--no_auth", *QUICK).keys()
    assert completed("--runner=FlinkRunner", out="/shared/out") == {"runner": "FlinkRunner"}


def test_workers_get_the_locked_version_of_all_that_they_need_and_no_more():
    lock = map(Requirement, (ROOT / "requirements/lock.txt").read_text().splitlines())
    locked = {f"{pin.name}{pin.specifier}" for pin in lock if not pin.marker or pin.marker.evaluate()}
    pins = dataflow.worker_requirements()
    assert set(pins) <= locked
    names = {pin.partition("==")[0] for pin in pins}
    assert {"apache-beam", "gcsfs", "aiohttp", "google-cloud-storage", "pyarrow", "selectolax"} <= names
    assert not {"usertune", "tensorflow", "torch", "pytest", "mypy"} & names
    assert f"pyarrow=={importlib.metadata.version('pyarrow')}" in pins


@pytest.mark.parametrize(
    ("flags", "places", "message"),
    [
        (["--runner=dataflow"], {}, "Add --project=PROJECT --region=REGION after"),
        (PLACE, {"out": None}, "Add --temp_location=gs://BUCKET/FOLDER after"),
        ([*PLACE, "--temp_location=/tmp/beam"], {}, "cannot use --temp_location=/tmp/beam"),
        ([*PLACE, "--staging_location=gs://bucket"], {}, "Name a folder in a bucket"),
        (PLACE, {"out": "/data/out"}, "cannot reach /data/out"),
        (PLACE, {"inputs": ["gs://bucket/a.csv", "/data/b.csv"]}, "cannot reach /data/b.csv"),
        (PLACE, {}, "gcloud auth application-default login"),
        ([*PLACE, "--no_auth", "--setup_file=/nowhere/setup.py"], {}, "/nowhere/setup.py does not exist"),
    ],
)
def test_says_what_is_missing(flags, places, message):
    with pytest.raises(DataError, match=message):
        completed(*flags, **places)


def test_says_what_the_installation_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(dataflow, "SETUP_FILE", tmp_path / "setup.py")
    with pytest.raises(DataError, match="Run from a checkout"):
        completed(*PLACE, "--no_auth")
    monkeypatch.setattr(dataflow, "_GCP_MODULES", ("no_such_package.storage",))
    with pytest.raises(DataError, match=r"usertune\[gcp\]"):
        completed(*PLACE, "--no_auth")


@pytest.fixture
def submit(service, store):
    UPath("gs://bucket/in.csv").write_text("user,text\nann,hello\n")
    yield lambda: prepare("table", "gs://bucket/in.csv", "gs://bucket/out", beam_options=[*service.options, *QUICK])
    assert store.names("out") == []


def test_a_refused_job_gives_the_reason(service, submit):
    service.refusal = "Dataflow API has not been used in project some-project"
    with pytest.raises(DataError, match=f"refused the job: .*{service.refusal}"):
        submit()


def test_a_failed_job_gives_its_last_words_and_its_page_and_leaves_nothing(service, submit):
    def execute(staged):
        raise RuntimeError("Traceback (most recent call last):\n  ...\nMemoryError: no more")

    service.execute = execute
    with pytest.raises(DataError, match=r"FAILED \(MemoryError: no more\).*/us-central1/0\?project=some-project"):
        submit()


def test_ctrl_c_cancels_the_job_and_waits_until_it_has_stopped(service, submit, request):
    # A shell starts a background job with Ctrl-C ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    over = threading.Event()

    def interrupt_and_run_on(staged):
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        over.wait(10)

    service.execute, service.polls_while_cancelling = interrupt_and_run_on, 5
    with pytest.raises(KeyboardInterrupt):
        submit()
    over.set()
    assert service.cancelled == {0} and service.polls_while_cancelling == 0


def test_the_job_is_followed_to_its_end_through_refused_polls(service, submit):
    def execute(staged):
        raise RuntimeError("MemoryError: no more")

    service.execute, service.poll_failures = execute, [429, 401, 403, 429]
    with pytest.raises(DataError, match=r"FAILED \(MemoryError: no more\)"):
        submit()
    assert service.poll_failures == []


def test_a_job_that_may_still_run_keeps_its_folder(service, store, monkeypatch):
    monkeypatch.setattr("pipelines.runners.dataflow_job.MAX_REFUSED_SECONDS", 0.3, raising=False)
    monkeypatch.setattr("uuid.uuid4", lambda: uuid.UUID(int=0))
    written_by_a_worker = UPath(f"gs://bucket/out/.unfinished-{'0' * 32}/shard")
    service.execute, service.poll_failures = lambda staged: written_by_a_worker.write_text("half"), [403] * 1000
    UPath("gs://bucket/in.csv").write_text("user,text\nann,hello\n")
    with pytest.raises(DataError, match=r"may still be running.*/us-central1/0\?project"):
        prepare("table", "gs://bucket/in.csv", "gs://bucket/out", beam_options=[*service.options, *QUICK])
    assert store.names("out") == [written_by_a_worker.path.removeprefix("bucket/")]
