"""What the trainer's benchmarks share: a process for each contender, its peak memory, and the verdicts."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

MODEL = "distilbert/distilgpt2"


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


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
