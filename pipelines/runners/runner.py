"""Runs a Beam pipeline on the runner that the options name."""

import contextlib
import io
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.fn_runner import RunnerResult
from upath import UPath

from pipelines.dataset import DataError
from pipelines.runners import dataflow
from pipelines.runners.local_workers import LocalProcess, private_sockets

_LOCAL = {"direct", "switchingdirect", "fnapi"}
_BYTES_PER_START = 8 << 20  # about what a worker could have prepared in the time that it takes to start


class _ProcessRunner(FnApiRunner):
    def __init__(self) -> None:
        super().__init__(default_environment=LocalProcess())

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> RunnerResult:
        with private_sockets():
            return super().run_pipeline(pipeline, options)


def make_pipeline(
    beam_options: Sequence[str], out: UPath | None = None, inputs: Sequence[UPath] = (), work_bytes: int = 0
) -> beam.Pipeline:
    """Refuses options that Beam would ignore or exit on. Starts nothing.

    `out` and `inputs` are what the workers write and read. `work_bytes` sizes a local run.
    """
    unknown: list[str] = []
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint), _quiet():
            options = PipelineOptions(list(beam_options))
            name = options.view_as(StandardOptions).runner or "DirectRunner"
            # DirectRunner would first try Prism, which downloads a binary.
            if name.lower().removesuffix("runner") in _LOCAL:
                known = PipelineOptions([]).get_all_options()
                unknown = sorted(options.get_all_options(retain_unknown_options=True).keys() - known.keys())
                in_this_process = any(path.protocol == "memory" for path in [*inputs, *([out] if out else [])])
                runner = _local_runner(options, " ".join(beam_options), work_bytes, in_this_process)
                pipeline = beam.Pipeline(runner, options)
            else:
                dataflow.complete_options(options, out, inputs)
                pipeline = beam.Pipeline(name, options)
    except DataError:
        raise
    except SystemExit:
        problem = complaint.getvalue().rpartition("error: ")[2].strip()
        raise DataError(f"A Beam option after `--` is wrong: {problem}. Correct it.") from None
    except (ValueError, ImportError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"Beam refuses the options after `--`: {problem}. Correct them.") from None
    if unknown:
        flag = unknown[0] if f"--{unknown[0]}" in " ".join(beam_options) else unknown[0].replace("_", "-")
        raise DataError(f"Beam has no option --{flag}. Options of usertune go before the `--`.")
    return pipeline


def _local_runner(options: PipelineOptions, typed: str, work_bytes: int, in_this_process: bool) -> FnApiRunner:
    """Settles the number of workers and where they run, unless the options that were `typed` do."""
    direct = options.view_as(DirectOptions)
    if direct.direct_num_workers < 0:
        raise DataError(
            f"--direct_num_workers is {direct.direct_num_workers}. Set it to 1 or more, or 0 for all cores."
        )
    if "direct_num_workers" not in typed:
        direct.direct_num_workers = 1 if in_this_process else default_workers(work_bytes)
    direct.direct_num_workers = direct.direct_num_workers or _cores()
    if "direct_running_mode" not in typed and direct.direct_num_workers > 1 and not in_this_process:
        direct.direct_running_mode = "multi_processing"
    if direct.direct_running_mode != "multi_processing":
        return FnApiRunner()
    if in_this_process:
        raise DataError("Other processes cannot reach a memory:// path. Leave out --direct_running_mode.")
    direct.direct_running_mode = "in_memory"  # the one mode in which Beam keeps the runner's environment
    return _ProcessRunner()


def default_workers(work_bytes: int) -> int:
    """Every core, but no more workers than repay their start and their memory: 2 from 32 MiB, 8 from 512 MiB."""
    return max(1, min(_cores(), math.isqrt(work_bytes // _BYTES_PER_START)))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(pipeline: beam.Pipeline, build: Callable[[], object]) -> None:
    """`build` applies the job's transforms to the pipeline."""
    with _quiet() if isinstance(pipeline.runner, FnApiRunner) else contextlib.nullcontext():
        build()
        try:
            if dataflow.is_dataflow(pipeline.options):
                dataflow.run_job(pipeline)
            else:
                pipeline.run().wait_until_finish()
        except RuntimeError as error:
            # Beam wraps whatever a step raises, Ctrl-C included.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Beam logs a failure with its traceback before raising it, and warns of unused cloud packages."""
    log = logging.getLogger("apache_beam")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
