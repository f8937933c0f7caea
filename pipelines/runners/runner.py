"""Runs a Beam pipeline on the runner that the options name."""

import contextlib
import io
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.fn_runner import RunnerResult
from upath import UPath

from pipelines.dataset import DataError
from pipelines.runners import dataflow
from pipelines.runners.local_workers import LocalProcessEnvironment, private_sockets

_LOCAL_RUNNER_NAMES = {"direct", "switchingdirect", "fnapi"}
# The last line of a traceback. The groups are the error's class, its errno and its message.
_STORAGE_FAILURE = re.compile(
    r"^(?:RuntimeError: )?((?:OS|FileNotFound|Permission|Timeout|Connection\w*)Error|(?:gcsfs|aiohttp|fsspec)\.[\w.]+)"
    r"(?:: (?:\[Errno (\d+)\] )?(.*?))?(?: \[while running .*)?$",
    re.MULTILINE,
)
_WORKER_STARTUP_BYTES = 8 << 20  # about what a worker could have prepared in the time that it takes to start


class _ProcessRunner(FnApiRunner):
    """Beam's local runner, with its workers in processes that it reaches through private sockets."""

    def __init__(self) -> None:
        super().__init__(default_environment=LocalProcessEnvironment())

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> RunnerResult:
        with private_sockets():
            return super().run_pipeline(pipeline, options)


def make_pipeline(
    beam_options: Sequence[str], out: UPath | None = None, inputs: Sequence[UPath] = (), work_bytes: int = 0
) -> beam.Pipeline:
    """Returns an empty pipeline for the runner that `beam_options` name. Nothing runs yet.

    Options that Beam would ignore or exit on are refused. `out` and `inputs` are the paths that the workers write and
    read. `work_bytes` is the job's size, which sets the default number of local workers.
    """
    unknown_options: list[str] = []
    command_line = " ".join(beam_options)
    beam_stderr = io.StringIO()
    try:
        with contextlib.redirect_stderr(beam_stderr), _silence_beam():
            options = PipelineOptions(list(beam_options))
            runner_name = options.view_as(StandardOptions).runner or "DirectRunner"
            _refuse_dask(runner_name)
            # The local runner is made here, since DirectRunner would first try Prism, which downloads a binary.
            if runner_name.lower().removesuffix("runner") in _LOCAL_RUNNER_NAMES:
                unknown_options = _find_unknown_options(options)
                uses_memory_paths = any(path.protocol == "memory" for path in [*inputs, out] if path)
                runner = _make_local_runner(options, command_line, work_bytes, uses_memory_paths)
                pipeline = beam.Pipeline(runner, options)
            else:
                dataflow.complete_options(options, out, inputs)
                pipeline = beam.Pipeline(runner_name, options)
    except DataError:
        raise
    except SystemExit:
        problem = beam_stderr.getvalue().rpartition("error: ")[2].strip()
        raise DataError(f"A Beam option after `--` is wrong: {problem}. Correct it.") from None
    except (ValueError, ImportError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"Beam refuses the options after `--`: {problem}. Correct them.") from None
    finally:
        # Beam sets up logging if nobody has, and its handler would go on writing to the stand-in for stderr.
        root = logging.getLogger()
        root.handlers[:] = [handler for handler in root.handlers if getattr(handler, "stream", None) is not beam_stderr]
    if unknown_options:
        flag = unknown_options[0]
        if f"--{flag}" not in command_line:  # Beam has turned its hyphens into underscores
            flag = flag.replace("_", "-")
        raise DataError(f"Beam has no option --{flag}. Options of usertune go before the `--`.")
    return pipeline


def _refuse_dask(runner_name: str) -> None:
    """Raises DataError for Beam's Dask runner, in any spelling.

    With Beam 2.78, Dask 2026.11 and three worker processes, it gets these wrong without an error:

    - Every output of a step gets the elements of all its outputs. Of 1 to 4 with the odd numbers tagged, the main
      output holds all four.
    - A side input is computed again and can repeat its elements. `Create([1]) | Map(lambda n: n)`, given to a step as
      both its input and an `AsList` side input, arrives as [1, 1].
    - Only the last branch of a pipeline runs. Of two final steps that each write a file, one does.
    """
    if runner_name.rpartition(".")[2].lower().removesuffix("runner") == "dask":
        raise DataError(
            "Beam's Dask runner mixes up the outputs of a step and repeats some of them, so the dataset could be "
            "wrong. Leave out --runner and the --dask options to run on this machine, or use --runner=DataflowRunner."
        )


def _find_unknown_options(options: PipelineOptions) -> list[str]:
    known = PipelineOptions([]).get_all_options()
    return sorted(options.get_all_options(retain_unknown_options=True).keys() - known.keys())


def _make_local_runner(
    options: PipelineOptions, command_line: str, work_bytes: int, uses_memory_paths: bool
) -> FnApiRunner:
    """Returns a local runner, and sets the number of workers and where they run, unless the `command_line` does."""
    direct = options.view_as(DirectOptions)
    if direct.direct_num_workers < 0:
        raise DataError(
            f"--direct_num_workers is {direct.direct_num_workers}. Set it to 1 or more, or 0 for all cores."
        )
    if "direct_num_workers" not in command_line:
        direct.direct_num_workers = 1 if uses_memory_paths else default_workers(work_bytes)
    if not direct.direct_num_workers:
        direct.direct_num_workers = _count_cores()
    if "direct_running_mode" not in command_line and direct.direct_num_workers > 1 and not uses_memory_paths:
        direct.direct_running_mode = "multi_processing"
    if direct.direct_running_mode != "multi_processing":
        return FnApiRunner()
    if uses_memory_paths:
        raise DataError("Other processes cannot reach a memory:// path. Leave out --direct_running_mode.")
    direct.direct_running_mode = "in_memory"  # the one mode in which Beam keeps the runner's environment
    return _ProcessRunner()


def default_workers(work_bytes: int) -> int:
    """Returns the number of local workers for a job of this size, at most one for each core.

    Each worker costs start-up time and memory, so the number grows as a square root: 2 from 32 MiB, 8 from 512 MiB.
    """
    worthwhile_workers = math.isqrt(work_bytes // _WORKER_STARTUP_BYTES)
    return max(1, min(_count_cores(), worthwhile_workers))


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run(pipeline: beam.Pipeline, build: Callable[[], object]) -> None:
    """Calls `build`, which applies the job's transforms to the pipeline, then runs the pipeline to its end."""
    runs_locally = isinstance(pipeline.runner, FnApiRunner)
    with _silence_beam() if runs_locally else contextlib.nullcontext():
        build()
        try:
            if dataflow.is_dataflow(pipeline.options):
                from pipelines.runners import dataflow_job  # it needs the extra usertune[gcp]

                dataflow_job.run_job(pipeline)
            else:
                pipeline.run().wait_until_finish()
        except RuntimeError as error:
            # Beam wraps whatever a step raises, Ctrl-C included.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            if failure := _storage_failure_in(error):
                raise failure from None
            raise


def _storage_failure_in(error: RuntimeError) -> OSError | None:
    """Returns the error of a disk or a bucket, if that is why a step failed. A worker sends only its traceback."""
    failures = _STORAGE_FAILURE.findall(str(error))
    if not failures:
        return None
    kind, code, problem = failures[-1]
    return OSError(int(code), problem) if code else ConnectionError(problem or kind)


@contextlib.contextmanager
def _silence_beam() -> Iterator[None]:
    """Hides Beam's log, which repeats each raised failure with its traceback and warns of unused cloud packages."""
    log = logging.getLogger("apache_beam")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
