"""Times the calibration of σ against dp-accounting's, in several settings. Exits 1 if a target is missed.

dp-accounting gets its plain sampled Gaussian wherever that applies, a bracket within 10% of the answer, and the same
tolerance. It runs on its default grid, and on the coarsest grid that keeps its ε within 0.1% of ours. usertune is told
nothing. The contenders take turns, so that each round's ratio compares them under the same load.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import dp_accounting
from scipy import stats

import accounting
from accounting import composition
from benchmarks.training.measuring import Verdict, own_process, peak_gigabytes, report

# Relative to σ, as in `accounting.calibrate`.
TOLERANCE = 4e-4
BRACKET_FACTOR = 1.1
DEFAULT_GRID = 1e-4
COARSER_GRIDS = (1e-1, 5e-2, 2e-2, 1e-2, 5e-3, 2e-3, 1e-3, 5e-4, 2e-4)


class Setting(NamedTuple):
    method: str
    group_size: int
    rate: float
    steps: int
    epsilon: float
    delta: float

    def __str__(self) -> str:
        method = self.method.upper() + (f", G = {self.group_size:,}" if self.group_size > 1 else "")
        return f"{method}, rate {self.rate:.2g}, {self.steps:,} steps, ε = {self.epsilon:g}, δ = {self.delta:g}"


SETTINGS = [
    Setting("uls", 1, 64 / 8711, 40, 8, 4.6e-5),
    Setting("uls", 1, 0.01, 10_000, 1, 1e-6),
    Setting("els", 2, 0.01, 200, 0.25, 1e-5),
    Setting("els", 16, 0.01, 2000, 4, 1e-6),
    Setting("els", 128, 0.002, 20_000, 16, 1e-6),
]
# Each takes one argument to the end of its range. dp-accounting is not run on these.
EXTREMES = [
    Setting("els", 16, 0.01, 2000, 4, 1e-6)._replace(**change)
    for change in (
        {"group_size": 1024},
        {"steps": 10**6},
        {"epsilon": 0.05},
        {"epsilon": 100},
        {"delta": 1e-11},
        {"rate": 1},
    )
]


class Calibration(NamedTuple):
    noise: float
    seconds: float


class Comparison(NamedTuple):
    """The calibrations of one setting: for each contender, one a round."""

    setting: Setting
    tuned_grid: float
    ours: list[Calibration]
    on_default_grid: list[Calibration]
    on_tuned_grid: list[Calibration]

    def ratios(self, peer: list[Calibration]) -> list[float]:
        return [theirs.seconds / ours.seconds for theirs, ours in zip(peer, self.ours, strict=True)]


def calibrate_ours(setting: Setting) -> Calibration:
    composition._cached_epsilon.cache_clear()  # or every round after the first would be free
    began = time.perf_counter()
    return Calibration(accounting.calibrate(**setting._asdict()), time.perf_counter() - began)


def peer_event(setting: Setting, noise: float) -> dp_accounting.DpEvent:
    units = accounting.SamplingMethod(setting.method).units_per_user(setting.group_size)
    if units == 1:
        step = dp_accounting.PoissonSampledDpEvent(setting.rate, dp_accounting.GaussianDpEvent(noise))
    else:
        counts = list(range(units + 1))
        weights = stats.binom.pmf(counts, units, setting.rate).tolist()
        step = dp_accounting.dp_event.MixtureOfGaussiansDpEvent(noise, counts, weights)
    return dp_accounting.SelfComposedDpEvent(step, setting.steps)


def calibrate_peer(setting: Setting, our_noise: float, grid: float) -> Calibration:
    began = time.perf_counter()
    noise = dp_accounting.calibrate_dp_mechanism(
        functools.partial(dp_accounting.pld.PLDAccountant, value_discretization_interval=grid),
        functools.partial(peer_event, setting),
        setting.epsilon,
        setting.delta,
        dp_accounting.ExplicitBracketInterval(our_noise / BRACKET_FACTOR, our_noise * BRACKET_FACTOR),
        tol=TOLERANCE * our_noise,
    )
    return Calibration(noise, time.perf_counter() - began)


def coarsest_accurate_grid(setting: Setting, our_noise: float) -> float:
    """Returns the coarsest grid, down to the default, on which dp-accounting's ε is within 0.1% of the target."""
    for grid in COARSER_GRIDS:
        peer = dp_accounting.pld.PLDAccountant(value_discretization_interval=grid)
        if peer.compose(peer_event(setting, our_noise)).get_epsilon(setting.delta) <= 1.001 * setting.epsilon:
            return grid
    return DEFAULT_GRID


def compare(settings: Sequence[Setting], rounds: int) -> list[Comparison]:
    # This also warms both sides up.
    grids = [coarsest_accurate_grid(setting, calibrate_ours(setting).noise) for setting in settings]
    comparisons = [Comparison(setting, grid, [], [], []) for setting, grid in zip(settings, grids, strict=True)]
    for _ in range(rounds):
        for one in comparisons:
            ours = calibrate_ours(one.setting)
            one.ours.append(ours)
            one.on_tuned_grid.append(calibrate_peer(one.setting, ours.noise, one.tuned_grid))
            one.on_default_grid.append(calibrate_peer(one.setting, ours.noise, DEFAULT_GRID))
    return comparisons


def table_row(one: Comparison) -> str:
    def seconds(calibrations: list[Calibration]) -> str:
        return f"{statistics.median(calibration.seconds for calibration in calibrations):.3g} s"

    def ratio(peer: list[Calibration]) -> str:
        ratios = one.ratios(peer)
        return f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"

    ours = str(one.setting), f"{one.ours[0].noise:g}", seconds(one.ours)
    default = f"{one.on_default_grid[0].noise:.5g}", seconds(one.on_default_grid), ratio(one.on_default_grid)
    tuned = f"{one.tuned_grid:g}", seconds(one.on_tuned_grid), ratio(one.on_tuned_grid)
    return f"| {' | '.join([*ours, *default, *tuned])} |"


def run(settings: Sequence[Setting], extremes: Sequence[Setting], rounds: int) -> list[Verdict]:
    """Prints both tables, and returns the verdicts."""
    # First, because a new process starts with the peak memory of its parent.
    print("| Extreme setting | σ | Time | Peak memory so far |\n|---|---|---|---|")
    with own_process() as process:
        for setting in extremes:
            noise, seconds = process.submit(calibrate_ours, setting).result()
            gigabytes = process.submit(peak_gigabytes).result()
            print(f"| {setting} | {noise:g} | {seconds:.2f} s | {gigabytes:.2f} GB |", flush=True)

    comparisons = compare(settings, rounds)
    print("\n| Setting | σ | usertune | dp-accounting's σ | Default grid | Ratio | Tuned grid | Time | Ratio |")
    print("|---" * 9 + "|", *map(table_row, comparisons), sep="\n")
    slowest = min(statistics.median(one.ratios(one.on_default_grid)) for one in comparisons)
    excess = max(one.ours[0].noise / one.on_default_grid[0].noise - 1 for one in comparisons)
    return [
        Verdict("Speed over dp-accounting on its default grid, in the worst setting", slowest, "at least", 50),
        Verdict("σ above dp-accounting's, in %, in the worst setting", 100 * excess, "at most", 0.5),
        Verdict("Peak memory in the extreme settings, in GB", gigabytes, "at most", 1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    return report(run(SETTINGS, EXTREMES, parser.parse_args().rounds))


if __name__ == "__main__":
    sys.exit(main())
