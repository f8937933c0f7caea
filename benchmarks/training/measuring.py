"""What the trainer's benchmarks share: a process for each contender, its peak memory, and the verdicts."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

MODEL = "distilbert/distilgpt2"


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def time_process(*arguments: str, variables: Mapping[str, str] | None = None) -> tuple[float, str]:
    """Returns the seconds that a new Python process takes with an empty compilation cache, and what it prints."""
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = {**os.environ, **(variables or {}), "JAX_COMPILATION_CACHE_DIR": empty_cache}
        began = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(f"A timed process failed:\n{done.stderr}")
    return seconds, done.stdout.strip()


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


class Verdict(NamedTuple):
    what: str
    measured: float
    bound: Literal["at least", "at most"]
    target: float
    # If `measured` is a median, the values that it is the median of.
    repeats: Sequence[float] = ()

    @property
    def met(self) -> bool:
        return self.measured >= self.target if self.bound == "at least" else self.measured <= self.target


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Returns a ratio for each round, so that each compares two figures that were taken side by side."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def median_at_least(what: str, repeats: Sequence[float], target: float) -> Verdict:
    return Verdict(what, statistics.median(repeats), "at least", target, repeats)


def report(verdicts: list[Verdict]) -> int:
    """Prints a table, and gives the exit status."""
    print("\n| | Measured | Target | |\n|---|---|---|---|")
    for verdict in verdicts:
        outcome = "met" if verdict.met else "missed"
        spread = f" ({min(verdict.repeats):.3g} to {max(verdict.repeats):.3g})" if verdict.repeats else ""
        print(f"| {verdict.what} | {verdict.measured:.3g}{spread} | {verdict.bound} {verdict.target:g} | {outcome} |")
    return 0 if all(verdict.met for verdict in verdicts) else 1
