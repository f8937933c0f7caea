"""Real tokens a second of a whole private step, against our own plain step, Opacus and JAX Privacy.

All get the same sampled batch. Compiling is not timed. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import itertools
import math
import pkgutil
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.training.measuring import MODEL, Verdict, own_process, peak_gigabytes, report
from trainer.config import Config
from trainer.config_file import load_config
from trainer.data import feed
from trainer.privacy.batching import Unit, input_count
from trainer.privacy.sampling import private_sampler
from trainer.privacy.secret import Secret
from trainer.training.job import open_job

UNITS = 64
OURS = "benchmarks.training.our_step:OurStep"
PEERS = {
    "Opacus": "benchmarks.training.opacus_step:OpacusStep",
    "JAX Privacy": "benchmarks.training.jax_privacy_step:JaxPrivacyStep",
}
CASES = {"lora-els": "LoRA, ELS", "lora-uls": "LoRA, ULS", "full-els": "Full, ELS", "full-uls": "Full, ULS"}
SIZES_TO_TRY = {"lora": (2, 4, 8, 16), "full": (1, 2, 4, 8)}

_contender: Any = None


class Result(NamedTuple):
    seconds: list[float]
    gigabytes: float
    loss: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _open(name: str, arguments: tuple[Any, ...], units: Sequence[Unit]) -> None:
    global _contender
    _contender = pkgutil.resolve_name(name)(*arguments)
    _contender.prepare(units)


def _time(units: Sequence[Unit]) -> Result:
    began = time.perf_counter()
    loss = _contender(units)
    return Result([time.perf_counter() - began], peak_gigabytes(), loss)


def race(entries: list[tuple[str, tuple[Any, ...], Sequence[Unit]]], repeats: int = 1) -> list[Result]:
    """Each has its own process, and they take turns, so that a slow spell of the machine falls on all."""
    with contextlib.ExitStack() as stack:
        runners = [(stack.enter_context(own_process()), entry) for entry in entries]
        for process, entry in runners:
            process.submit(_open, *entry).result()
        rounds = [[process.submit(_time, entry[-1]).result() for process, entry in runners] for _ in range(repeats)]
    return [own[-1]._replace(seconds=[one.median for one in own]) for own in zip(*rounds, strict=True)]


def config_for(data: str, tuning: str, **privacy: Any) -> Config:
    settings = {
        "data": data,
        "model": {"name": MODEL, "sequence_length": 128},
        "tuning": {"method": tuning},
        "privacy": privacy,
        # The weights stay put, so that all must report the same loss.
        "training": {"steps": 1, "learning_rate": 1e-12},
    }
    return load_config(settings)


def draw(config: Config) -> list[Unit]:
    """The first draw with enough units."""
    job, secret = open_job(config, None, fit_memory=False), Secret.from_seed(0)
    split, mechanism = job.dataset.split("train"), job.spec.charge.mechanism
    assert mechanism
    draws = next(draws for draws in map(private_sampler(split, mechanism, secret), itertools.count()) if draws[UNITS:])
    return feed.read_units(split, draws, job.task, config.model, secret, 0)


def in_own_process(function: Any, *arguments: Any) -> Any:
    with own_process() as process:
        return process.submit(function, *arguments).result()


@functools.cache
def best_microbatch_size(peer: str, data: str, tuning: str) -> int:
    """Doubles it for as long as that is faster."""
    config, sizes = config_for(data, tuning, method="els", noise_multiplier=1, batch_size=UNITS), SIZES_TO_TRY[tuning]
    some = sorted(in_own_process(draw, config), key=input_count)[-sizes[-1] :]
    best, least = sizes[0], math.inf
    for size in sizes:
        (result,) = race([(PEERS[peer], (config, size, False), some)])
        if result.median > least:
            break
        best, least = size, result.median
    return best


def run_case(case: str, data: str, repeats: int, with_peers: bool) -> list[Verdict]:
    tuning, method = case.split("-")
    sizes = {"batch_size": UNITS} if method == "els" else {"cohort_size": UNITS, "group_size": 8}
    config = config_for(data, tuning, method=method, noise_multiplier=1, **sizes)
    units = in_own_process(draw, config)
    examples: list[Unit] = [(example,) for unit in units for example in unit]
    tokens = sum(map(input_count, units))
    print(f"\n{CASES[case]}: {len(units)} units, {len(examples)} examples, {tokens:,} real tokens", flush=True)

    def show(name: str, result: Result) -> None:
        rates = ", ".join(f"{tokens / seconds:.0f}" for seconds in result.seconds)
        print(f"  {name:<36} {tokens / result.median:4.0f} tokens/s ({rates})  {result.gigabytes:.1f} GB", flush=True)

    plain_config = config_for(data, tuning, method="none", batch_size=len(examples))
    ours, plain = race([(OURS, (config,), units), (OURS, (plain_config,), examples)], repeats)
    show("usertune", ours)
    show("usertune, not private", plain)
    peers = {}
    for peer, by_length in itertools.product(PEERS if with_peers and case != "full-uls" else (), (False, True)):
        size = best_microbatch_size(peer, data, tuning)
        (result,) = race([(PEERS[peer], (config, size, by_length), examples)])
        if not math.isclose(result.loss, plain.loss, rel_tol=1e-3):
            raise RuntimeError(f"{peer} did other work: its loss is {result.loss}, and ours {plain.loss}")
        show(f"{peer}, microbatch {size}{', sorted' if by_length else ''}", result)
        if not by_length:
            peers[peer] = result.median / ours.median
    return verdicts(case, plain.median / ours.median, ours.gigabytes / plain.gigabytes, peers)


def verdicts(case: str, of_plain: float, memory: float, peers: dict[str, float]) -> list[Verdict]:
    name, target = CASES[case], {"full-els": 0.8, "full-uls": 0.85}.get(case, 0.95)
    found = [Verdict(f"{name}: speed over our non-private step's", of_plain, "at least", target)]
    if case == "full-els":
        found.append(Verdict(f"{name}: memory over our non-private step's", memory, "at most", 1.3))
        targets = {"Opacus": 3, "JAX Privacy": 1.6}
        found += [Verdict(f"{name}: speed over {peer}'s", peers[peer], "at least", targets[peer]) for peer in peers]
    elif peers:
        found.append(Verdict(f"{name}: speed over the faster peer's", min(peers.values()), "at least", 1.5))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared Stack Exchange dataset")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3, help="of our own two steps")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    return report([found for case in args.cases for found in run_case(case, args.data, args.repeats, args.peers)])


if __name__ == "__main__":
    sys.exit(main())
