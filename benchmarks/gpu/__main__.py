"""Checks the private step on this machine's GPU, and times it against the step without privacy.

It prints each result as a line of JSON as soon as it has it, and exits with status 1 if a check fails.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpu import checks, generated, speed
from benchmarks.gpu.checks import Check, StepChecks
from benchmarks.gpu.generated import Scale
from benchmarks.gpu.speed import Case
from trainer.hardware import allocator
from trainer.models.storage import Model
from trainer.training.loop import Loop

Result = dict[str, Any]

# Enough to fill several microbatches.
_UNITS_BESIDE_THE_CHECKED_ONE = 70


def results(scale: Scale, models: Sequence[str], tunings: Sequence[str], overrides: Sequence[str]) -> Iterator[Result]:
    """Yields the device, and then each model's checks and speeds. A resume is checked on GPT-2 alone."""
    peak = speed.peak_operations_per_second(scale.matrix_side)
    yield {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "peak_teraflops": peak / 1e12}
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            base = generated.random_model(scale.architectures[name], Path(folder))
            for result in _step_results(base, scale, tunings, overrides, peak * jax.device_count()):
                yield {"model": name, **result}
            if name == "gpt2":
                yield {"model": name, **_result_of(checks.resume(base, scale.sequence_length, Path(folder), overrides))}


def _step_results(
    base: Model, scale: Scale, tunings: Sequence[str], overrides: Sequence[str], peak: float
) -> Iterator[Result]:
    choices = itertools.product(tunings, speed.EXAMPLES_PER_UNIT)
    # They compile side by side, and all have finished before any is timed.
    with ThreadPoolExecutor() as pool:
        cases = list(pool.map(lambda choice: Case(base, *choice, scale, overrides), choices))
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


def main(arguments: Sequence[str] | None = None) -> int:
    models, tunings = list(generated.REAL.architectures), list(speed.OPERATIONS_PER_WEIGHT)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as execution.microbatch_size=64")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--tunings", nargs="+", choices=tunings, default=tunings)
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models, which needs no GPU")
    args = parser.parse_args(arguments)
    if jax.default_backend() == "cpu" and not args.tiny:
        parser.error("JAX sees no GPU. Install the cuda extra (pip install '.[cuda]'), or rehearse with --tiny.")
    allocator.keep_freed_memory()
    began, all_passed = time.monotonic(), True
    for result in results(generated.TINY if args.tiny else generated.REAL, args.models, args.tunings, args.overrides):
        print(json.dumps(result | {"seconds_so_far": round(time.monotonic() - began)}), flush=True)
        all_passed &= result.get("passed", True)
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
