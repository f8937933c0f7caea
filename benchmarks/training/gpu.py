"""Real tokens a second of a private step on an accelerator, against our own step without privacy.

The model has GPT-2's shape and random weights, which take the same time as trained ones. Compiling is not timed.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks.training.measuring import MODEL
from benchmarks.training.our_step import OurStep
from benchmarks.training.speed import CASES, draw
from trainer.config import Config
from trainer.config_file import load_config
from trainer.privacy.batching import Unit, input_count

PRIVACY = {
    "els": {"method": "els", "noise_multiplier": 1, "batch_size": 1024},
    "uls": {"method": "uls", "noise_multiplier": 1, "cohort_size": 1024, "group_size": 8},
}
REPEATS = 5

Contender = tuple[Config, list[Unit]]


def contenders(case: str, data: str, tokenizer: str, overrides: Sequence[str]) -> list[Contender]:
    """A private step, and one without privacy on the same examples."""
    tuning, method = case.split("-")
    settings = {
        "data": data,
        "model": {"tokenizer": tokenizer, "layers": 12, "width": 768, "heads": 12, "sequence_length": 128},
        "tuning": {"method": tuning},
        "privacy": PRIVACY[method],
        "training": {"steps": 1, "learning_rate": 1e-12},
    }
    private = load_config(settings, overrides)
    units = draw(private)
    examples: list[Unit] = [(example,) for unit in units for example in unit]
    plain = load_config(settings, [*overrides, f"privacy={{method: none, batch_size: {len(examples)}}}"])
    return [(private, units), (plain, examples)]


def rates(entries: Sequence[Contender]) -> list[float]:
    """They compile side by side, and are then timed in turns."""

    def prepared(entry: Contender) -> OurStep:
        step = OurStep(entry[0])
        step.prepare(entry[1])
        return step

    def rate(step: OurStep, units: list[Unit]) -> float:
        began = time.perf_counter()
        step(units)
        return sum(map(input_count, units)) / (time.perf_counter() - began)

    with ThreadPoolExecutor(len(entries)) as pool:
        steps = list(pool.map(prepared, entries))
    rounds = [[rate(step, units) for step, (_, units) in zip(steps, entries, strict=True)] for _ in range(REPEATS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared Stack Exchange dataset")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as execution.dtype=bfloat16")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    found = rates([one for case in args.cases for one in contenders(case, args.data, args.tokenizer, args.overrides)])
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {' '.join(args.overrides)}\n")
    print("| | Private | Without privacy | Ratio |\n|---|---|---|---|")
    for case, private, plain in zip(args.cases, found[::2], found[1::2], strict=True):
        print(f"| {CASES[case]} | {private:,.0f} | {plain:,.0f} | {private / plain:.2f} |")


if __name__ == "__main__":
    main()
