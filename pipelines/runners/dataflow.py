"""Checks and fills in the options of a job on Google Cloud Dataflow.

Unless the options say otherwise, `temp_location` is TEMP_FOLDER in the output's bucket, `setup_file` is the checkout's
setup.py, which ships no data, and `requirements_file` pins what is installed here. `requirements_cache` is `skip`, so
the workers download those packages. With `sdk_container_image`, only the first of these defaults applies.
"""

import atexit
import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.storage import is_local

SETUP_FILE = Path(__file__).resolve().parents[2] / "setup.py"
TEMP_FOLDER = "usertune-temp"
_WORKER_PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_GCP_MODULES = ("gcsfs", "google.cloud.dataflow", "google.cloud.storage")


def is_dataflow(options: PipelineOptions) -> bool:
    """Returns whether the options name Dataflow's runner, in any of the spellings that Beam accepts."""
    runner_name = options.view_as(StandardOptions).runner or ""
    class_name = runner_name.rpartition(".")[2]
    return class_name.lower().removesuffix("runner") == "dataflow"


def complete_options(options: PipelineOptions, out: UPath | None = None, inputs: Sequence[UPath] = ()) -> None:
    """Fills in what Dataflow needs and can be derived, and refuses what would fail once the workers are up.

    `out` and `inputs` are the paths that the workers write and read. Other runners' options are left alone.
    """
    if not is_dataflow(options):
        return
    if not all(map(_is_installed, _GCP_MODULES)):
        raise DataError("Dataflow needs Google's client libraries. Install the extra usertune[gcp].")
    for path in [*inputs, out]:
        if path and is_local(path):
            raise DataError(f"Dataflow's workers cannot reach {path}, which is on this machine. Use a gs:// path.")
    cloud = options.view_as(GoogleCloudOptions)
    _complete_cloud_options(cloud, out)
    if not (cloud.no_auth or options.view_as(TestOptions).dry_run):
        _check_credentials()
    setup = options.view_as(SetupOptions)
    # Beam would upload every variable of the calling script or notebook. The workers need none.
    setup.save_main_session = bool(setup.save_main_session)
    if not options.view_as(WorkerOptions).sdk_container_image:  # a custom image brings its own packages
        _complete_packages(setup)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _complete_cloud_options(cloud: GoogleCloudOptions, out: UPath | None) -> None:
    """Chooses a temporary folder if none is named, and checks the project, the region and the folders."""
    # Left to itself Beam would create a bucket. The output's own bucket is already trusted with the data.
    if not cloud.temp_location and out and out.protocol in ("gs", "gcs"):
        cloud.temp_location = f"gs://{out.drive}/{TEMP_FOLDER}"
    placeholders = {"project": "PROJECT", "region": "REGION", "temp_location": "gs://BUCKET/FOLDER"}
    missing = [f"--{name}={placeholder}" for name, placeholder in placeholders.items() if not getattr(cloud, name)]
    if missing:
        raise DataError(f"Dataflow needs more options. Add {' '.join(missing)} after the `--`.")
    for name in ("temp_location", "staging_location"):
        path = getattr(cloud, name)
        if path and not _is_folder_in_bucket(path):
            raise DataError(f"Dataflow cannot use --{name}={path}. Name a folder in a bucket, as in gs://BUCKET/temp.")


def _is_folder_in_bucket(path: str) -> bool:
    return path.startswith("gs://") and "/" in path.removeprefix("gs://")


def _check_credentials() -> None:
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError

    try:
        google.auth.default()
    except DefaultCredentialsError:
        raise DataError("Found no Google Cloud credentials. Run `gcloud auth application-default login`.") from None


def _complete_packages(setup: SetupOptions) -> None:
    """Has the workers install this checkout and the package versions installed here, unless the options name others."""
    if not setup.setup_file and not SETUP_FILE.is_file():
        raise DataError(
            "Dataflow's workers install usertune from its setup.py, which this installation lacks. "
            "Run from a checkout, or add --setup_file=PATH after the `--`."
        )
    setup.setup_file = os.path.abspath(setup.setup_file or SETUP_FILE)
    for name in ("setup_file", "requirements_file"):
        file = getattr(setup, name)
        if file and not os.path.isfile(file):
            raise DataError(f"--{name}={file} does not exist. Correct it, or leave it out for the default.")
    if not setup.requirements_file:
        setup.requirements_file = _write_requirements_file()
        # The workers fetch the packages themselves; staging them would upload every wheel for every job.
        setup.requirements_cache = setup.requirements_cache or "skip"


def _write_requirements_file() -> str:
    """Writes the workers' requirements to a file that lasts until this process exits, and returns its path."""
    descriptor, path = tempfile.mkstemp(prefix="usertune-requirements-", suffix=".txt")
    atexit.register(Path(path).unlink, missing_ok=True)
    with open(descriptor, "w", encoding="utf-8") as stream:
        stream.writelines(f"{pin}\n" for pin in worker_requirements())
    return path


def worker_requirements() -> list[str]:
    """Returns `name==version` for every package that usertune[gcp] needs, at the version installed here.

    Parsers and the public suffix list decide the output's bytes, so the workers may not take newer ones.
    """
    versions: dict[str, str] = {}
    # Pairs of a package and one of its extras. The tfds source reads ArrayRecord files if that library is installed.
    pending = [("usertune", ""), ("usertune", "gcp"), ("array-record", "")]
    visited = set()
    while pending:
        name, extra = pending.pop()
        if (name, extra) in visited:
            continue
        visited.add((name, extra))
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue  # optional, or needed on Linux only
        versions[name] = package.version.partition("+")[0]  # PyPI has no local versions, such as 1.0+cpu
        pending += _direct_dependencies(package, extra)
    if not versions.pop("usertune", None):
        raise DataError("usertune is not installed, so its workers' packages are unknown. Run `make install`.")
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def _direct_dependencies(package: importlib.metadata.Distribution, extra: str) -> Iterator[tuple[str, str]]:
    """Yields each pair of a package and an extra that `package[extra]` needs on a worker. "" stands for no extra."""
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate(_WORKER_PLATFORM | {"extra": extra}):
            for required_extra in ("", *requirement.extras):
                yield canonicalize_name(requirement.name), required_extra
