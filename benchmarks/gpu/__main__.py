"""Checks the private step on this machine's GPU, and times it against the step without privacy.

It prints each result as a line of JSON as soon as it has it, and exits with status 1 if a check fails. If its time
runs out, it stops there, with status 3 unless a check has failed.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax

from benchmarks.gpu import checks, generated, speed
from benchmarks.gpu.checks import Check, StepChecks
from benchmarks.gpu.generated import Scale
from benchmarks.gpu.speed import Case
from trainer.models.storage import Model
from trainer.training.loop import Loop

Result = dict[str, Any]

# Enough to fill several microbatches.
_UNITS_BESIDE_THE_CHECKED_ONE = 70
_CHECK_FAILED = 1
_OUT_OF_TIME = 3


class Workload(NamedTuple):
    architecture: str
    mixed_lengths: bool = False
    checks_resume: bool = False


# Mixed lengths come last, since they have the most shapes to compile.
WORKLOADS = {
    "gpt2": Workload("gpt2", checks_resume=True),
    "llama": Workload("llama"),
    "gpt2-mixed": Workload("gpt2", mixed_lengths=True),
}


def results(
    scale: Scale, models: Sequence[str], tunings: Sequence[str], overrides: Sequence[str], folder: Path
) -> Iterator[Result]:
    """Yields the device, and then each model's checks and speeds. It keeps its files in `folder`."""
    peak = speed.peak_operations_per_second(scale.matrix_side)
    yield {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "peak_teraflops": peak / 1e12}
    for name in dict.fromkeys(models):
        workload = WORKLOADS[name]
        base = generated.random_model(scale.architectures[workload.architecture], folder / name)
        for result in _step_results(base, scale, tunings, overrides, workload.mixed_lengths, peak):
            yield {"model": name, **result}
        if workload.checks_resume:
            yield {"model": name, **_result_of(checks.resume(base, scale.sequence_length, folder / name, overrides))}


def _step_results(
    base: Model, scale: Scale, tunings: Sequence[str], overrides: Sequence[str], mixed_lengths: bool, peak: float
) -> Iterator[Result]:
    choices = itertools.product(tunings, speed.EXAMPLES_PER_UNIT)
    # They compile side by side, and all have finished before any is timed.
    with ThreadPoolExecutor() as pool:
        cases = list(
            pool.map(lambda choice: Case(base, choice[0], choice[1], scale, overrides, mixed_lengths), choices)
        )
    rates_without_privacy = {}
    for case in cases:
        names = {"tuning": case.tuning, "method": case.method}
        measured, step_checks = _time_and_check(case)
        if case.method == "none":
            rates_without_privacy[case.tuning] = measured.tokens_per_second
        yield names | {
            "tokens_per_second": round(measured.tokens_per_second),
            "over_no_privacy": round(measured.tokens_per_second / rates_without_privacy[case.tuning], 3),
            "share_of_peak": round(measured.operations_per_second / peak, 3),
            "gigabytes": round(measured.gigabytes, 1),
            "padding": round(measured.padding, 3),
        }
        yield from (names | _result_of(check) for check in step_checks)


def _time_and_check(case: Case) -> tuple[speed.StepSpeed, list[Check]]:
    """Only this function holds the case's weights on the device, so they are gone before the next case's arrive."""
    loop = Loop(case.setup, case.step)
    measured = case.time(loop)
    if case.method == "none":
        return measured, []
    step_checks = StepChecks(case.step, loop.weights)
    sensitivity = step_checks.sensitivity(case.units[: 1 + _UNITS_BESIDE_THE_CHECKED_ONE])
    return measured, [sensitivity, *step_checks.noise(speed.NOISE_MULTIPLIER)]


def _result_of(check: Check) -> Result:
    return check._asdict() | {"passed": check.passed}


class _Report:
    """Prints the results, and keeps the exit status."""

    def __init__(self) -> None:
        self.status = 0
        self._began = time.monotonic()

    def add(self, result: Result) -> None:
        if not result.get("passed", True):
            self.status = _CHECK_FAILED
        sys.stdout.write(json.dumps(result | {"seconds_so_far": round(time.monotonic() - self._began)}) + "\n")
        sys.stdout.flush()

    def stop(self, folder: str) -> NoReturn:
        """Ends the process from another thread, since nothing can interrupt the compiler."""
        self.add({"stopped": "The time ran out. Raise --minutes, or give the rest as --models."})
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(self.status or _OUT_OF_TIME)


def main(arguments: Sequence[str] | None = None) -> int:
    models, tunings = list(WORKLOADS), list(speed.OPERATIONS_PER_WEIGHT)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as execution.microbatch_size=64")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--tunings", nargs="+", choices=tunings, default=tunings)
    parser.add_argument("--minutes", type=float, default=8.5, help="stop after this long; default %(default)s")
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models, which needs no GPU")
    args = parser.parse_args(arguments)
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX sees no GPU. Install the cuda extra (pip install '.[cuda]'), or rehearse with --tiny.")
    scale, report = generated.TINY if args.tiny else generated.REAL, _Report()
    with tempfile.TemporaryDirectory() as folder:
        deadline = threading.Timer(60 * args.minutes, report.stop, [folder])
        deadline.start()
        try:
            for result in results(scale, args.models, args.tunings, args.overrides, Path(folder)):
                report.add(result)
        finally:
            deadline.cancel()
    return report.status


if __name__ == "__main__":
    sys.exit(main())
