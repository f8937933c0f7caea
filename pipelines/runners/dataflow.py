"""Completes the options of a job on Google Cloud Dataflow, and sees the job through."""

import atexit
import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineState
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.storage import is_local

SETUP_FILE = Path(__file__).resolve().parents[2] / "setup.py"
TEMP_FOLDER = "usertune-temp"
_WORKER_PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_GCP_MODULES = ("gcsfs", "google.cloud.dataflow", "google.cloud.storage")
_log = logging.getLogger("usertune.dataflow")


def is_dataflow(options: PipelineOptions) -> bool:
    name = options.view_as(StandardOptions).runner or ""
    return name.rpartition(".")[2].lower().removesuffix("runner") == "dataflow"


def complete_options(options: PipelineOptions, out: UPath | None = None, inputs: Sequence[UPath] = ()) -> None:
    """Fills in what Dataflow needs and can be derived, and refuses what would fail once the workers are up.

    `out` and `inputs` are the places that the workers write and read. Other runners' options are left alone.
    """
    if not is_dataflow(options):
        return
    if not all(map(_is_installed, _GCP_MODULES)):
        raise DataError("Dataflow needs Google's client libraries. Install the extra usertune[gcp].")
    for path in [*inputs, *([out] if out else [])]:
        if is_local(path):
            raise DataError(f"Dataflow's workers cannot reach {path}, which is on this machine. Use a gs:// path.")
    cloud = options.view_as(GoogleCloudOptions)
    _complete_places(cloud, out)
    if not (cloud.no_auth or options.view_as(TestOptions).dry_run):
        _check_credentials()
    setup = options.view_as(SetupOptions)
    # Beam would upload every variable of the calling script or notebook. The workers need none.
    setup.save_main_session = bool(setup.save_main_session)
    if not options.view_as(WorkerOptions).sdk_container_image:  # an image of one's own brings its packages
        _complete_packages(setup)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _complete_places(cloud: GoogleCloudOptions, out: UPath | None) -> None:
    # Left to itself Beam would create a bucket. The output's own bucket is already trusted with the data.
    if not cloud.temp_location and out and out.protocol in ("gs", "gcs"):
        cloud.temp_location = f"gs://{out.drive}/{TEMP_FOLDER}"
    needed = {"project": "PROJECT", "region": "REGION", "temp_location": "gs://BUCKET/FOLDER"}
    if missing := [f"--{name}={example}" for name, example in needed.items() if not getattr(cloud, name)]:
        raise DataError(f"Dataflow needs more options. Add {' '.join(missing)} after the `--`.")
    for name in ("temp_location", "staging_location"):
        if (place := getattr(cloud, name)) and not (place.startswith("gs://") and "/" in place.removeprefix("gs://")):
            raise DataError(f"Dataflow cannot use --{name}={place}. Name a folder in a bucket, as in gs://BUCKET/temp.")


def _check_credentials() -> None:
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError

    try:
        google.auth.default()
    except DefaultCredentialsError:
        raise DataError("Found no Google Cloud credentials. Run `gcloud auth application-default login`.") from None


def _complete_packages(setup: SetupOptions) -> None:
    if not setup.setup_file and not SETUP_FILE.is_file():
        raise DataError(
            "Dataflow's workers install usertune from its setup.py, which this installation lacks. "
            "Run from a checkout, or add --setup_file=PATH after the `--`."
        )
    setup.setup_file = os.path.abspath(setup.setup_file or SETUP_FILE)
    for name in ("setup_file", "requirements_file"):
        if (file := getattr(setup, name)) and not os.path.isfile(file):
            raise DataError(f"--{name}={file} does not exist. Correct it, or leave it out for the default.")
    if not setup.requirements_file:
        descriptor, setup.requirements_file = tempfile.mkstemp(prefix="usertune-requirements-", suffix=".txt")
        atexit.register(Path(setup.requirements_file).unlink, missing_ok=True)
        with open(descriptor, "w", encoding="utf-8") as stream:
            stream.writelines(f"{pin}\n" for pin in worker_requirements())
        # The workers fetch the packages themselves; staging them would upload every wheel for every job.
        setup.requirements_cache = setup.requirements_cache or "skip"


def worker_requirements() -> list[str]:
    """Everything that usertune[gcp] needs, at the version installed here.

    Parsers and the public suffix list decide the output's bytes, so the workers may not take newer ones.
    """
    versions: dict[str, str] = {}
    # The tfds source reads ArrayRecord files where that library is installed.
    pending, seen = [("usertune", ""), ("usertune", "gcp"), ("array-record", "")], set()
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue  # optional, or needed on Linux only
        versions[name] = package.version.partition("+")[0]  # an index holds no local versions
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or needed.marker.evaluate(_WORKER_PLATFORM | {"extra": extra}):
                pending += [(canonicalize_name(needed.name), option) for option in ("", *needed.extras)]
    if not versions.pop("usertune", None):
        raise DataError("usertune is not installed, so its workers' packages are unknown. Run `make install`.")
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def run_job(pipeline: beam.Pipeline) -> None:
    """Submits the job and waits. Ctrl-C cancels it, since a job left running is billed and never published."""
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
    from google.api_core.exceptions import GoogleAPIError

    cloud = pipeline.options.view_as(GoogleCloudOptions)
    try:
        result = pipeline.run()
    except GoogleAPIError as error:
        raise DataError(
            f"Google Cloud refused the job: {str(error).rstrip('.')}. "
            f"Check that project {cloud.project} has the Dataflow API enabled, and that you may use it and the bucket."
        ) from None
    if pipeline.options.view_as(TestOptions).dry_run or cloud.template_location:
        flag = "--template_location" if cloud.template_location else "--dry_run"
        raise DataError(f"The job graph was built, but {flag} kept it from running. Leave that out to run it.")

    job_id = result.job_id()  # type: ignore[attr-defined]
    page = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{job_id}?project={cloud.project}"
    _log.info("Running on Dataflow: %s\nKeep this command running: it publishes the result.", page)
    try:
        with contextlib.suppress(DataflowRuntimeException):
            result.wait_until_finish()
    except KeyboardInterrupt:
        _log.info("Cancelling the Dataflow job")
        result.cancel()
        raise
    if result.state != PipelineState.DONE:
        said = (getattr(pipeline.runner, "last_error_msg", None) or "").strip().splitlines()
        raise DataError(
            f"The Dataflow job ended as {result.state}{f' ({said[-1]})' if said else ''}. Its logs are at {page}"
        )
