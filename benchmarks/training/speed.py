"""Real tokens a second of a whole private step, against our own step without privacy, Opacus and JAX Privacy.

All get the same batch, and the peers sort it by length. Compiling is not timed. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import math
import pkgutil
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.training import machine, workloads
from benchmarks.training.measuring import Verdict, median_at_least, own_process, peak_gigabytes, ratios, report
from benchmarks.training.workloads import WORKLOADS, Workload
from trainer.config import Config
from trainer.privacy.batching import Unit, input_count

OURS, PLAIN = "usertune", "usertune without privacy"
_OUR_STEP = "benchmarks.training.our_step:OurStep"
PEERS = {
    "Opacus": "benchmarks.training.opacus_step:OpacusStep",
    "JAX Privacy": "benchmarks.training.jax_privacy_step:JaxPrivacyStep",
}
# The least speed over the faster peer's. The peers have no ULS, so they clip the same examples one by one.
_TARGET_OVER_PEER = {"lora-els": 1.3, "lora-uls": 1.3, "full-els": 2, "chats": 1.75}
_TARGET_OVER_PLAIN = {"lora-els": 0.95, "lora-uls": 0.95, "full-els": 0.8, "full-uls": 0.9}
_MOST_MEMORY_OVER_PEER = {"lora-els": 1.3}
# A peer's microbatch size is chosen on this many tokens.
_TOKENS_TO_TRY_ON = 1024

_step: Any = None


class Contender(NamedTuple):
    """A step's class by name, what it is made from, and its batch."""

    step_class: str
    arguments: tuple[Any, ...]
    units: Sequence[Unit]


class Result(NamedTuple):
    seconds: list[float]
    gigabytes: float
    loss: float


def _open(contender: Contender) -> None:
    global _step
    _step = pkgutil.resolve_name(contender.step_class)(*contender.arguments)
    _step.prepare(contender.units)


def _time(units: Sequence[Unit]) -> Result:
    began = time.perf_counter()
    loss = _step(units)
    return Result([time.perf_counter() - began], peak_gigabytes(), loss)


def race(contenders: Mapping[str, Contender], repeats: int) -> dict[str, Result]:
    """Times each in a process of its own. They take turns, so that a slow spell of the machine falls on all."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in contenders}
        for name, process in processes.items():
            process.submit(_open, contenders[name]).result()
        rounds = [
            {name: process.submit(_time, contenders[name].units).result() for name, process in processes.items()}
            for _ in range(repeats)
        ]
    return {name: rounds[-1][name]._replace(seconds=[one[name].seconds[0] for one in rounds]) for name in contenders}


def _in_own_process(function: Any, *arguments: Any) -> Any:
    with own_process() as process:
        return process.submit(function, *arguments).result()


def _best_microbatch_size(peer: str, config: Config, examples: Sequence[Unit]) -> int:
    """Halves a peer's microbatch from `_TOKENS_TO_TRY_ON` tokens for as long as that is faster."""
    typical = sorted(examples, key=input_count)[len(examples) * 3 // 4]
    size = max(1, _TOKENS_TO_TRY_ON // config.model.sequence_length)
    batch, step = [typical] * 2 * size, pkgutil.resolve_name(PEERS[peer])(config)

    @functools.cache
    def seconds_at(size: int) -> float:
        step.microbatch_size = size
        step.prepare(batch)
        began = time.perf_counter()
        step(batch)
        return time.perf_counter() - began

    while size > 1 and seconds_at(size // 2) < seconds_at(size):
        size //= 2
    if size == len(batch) // 2 and seconds_at(len(batch)) < seconds_at(size):
        return len(batch)
    return size


def run_case(case: str, workload: Workload, data: str, repeats: int, peers: Sequence[str]) -> list[Verdict]:
    """Times one workload, prints each contender's figures, and returns the ratios."""
    config = workloads.private_config(workload, data)
    units = _in_own_process(workloads.batch_for, config)
    examples: list[Unit] = [(example,) for unit in units for example in unit]
    tokens = sum(map(input_count, units))
    print(f"\n{workload.title}: {len(units)} units, {len(examples)} examples, {tokens:,} real tokens", flush=True)

    contenders = {OURS: Contender(_OUR_STEP, (config,), units)}
    if case in _TARGET_OVER_PLAIN:
        contenders[PLAIN] = Contender(_OUR_STEP, (workloads.plain_config(workload, data, len(examples)),), examples)
    peers = peers if case in _TARGET_OVER_PEER else ()
    for peer in peers:
        size = _in_own_process(_best_microbatch_size, peer, config, examples)
        print(f"  {peer} is fastest with microbatches of {size}", flush=True)
        contenders[peer] = Contender(PEERS[peer], (config, size), examples)
    results = race(contenders, repeats)

    reference_loss = results.get(PLAIN, results[OURS]).loss
    operations, peak = workloads.needed_operations(config, units), _in_own_process(machine.peak_operations_per_second)
    for name, result in results.items():
        if name in peers and not math.isclose(result.loss, reference_loss, rel_tol=1e-3):
            raise RuntimeError(f"{name} did other work: its loss is {result.loss}, and ours {reference_loss}")
        seconds, rates = statistics.median(result.seconds), ", ".join(f"{tokens / one:.0f}" for one in result.seconds)
        share = f"{operations / seconds / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        print(f"  {name:<25} {tokens / seconds:4.0f} tokens/s ({rates}), {share}, {result.gigabytes:.2f} GB", flush=True)
    return verdicts(case, workload.title, results)


def verdicts(case: str, title: str, results: Mapping[str, Result]) -> list[Verdict]:
    """Returns our ratios to the faster peer and to the step without privacy, for those that took part."""
    ours, found = results[OURS], []
    if peers := [peer for peer in PEERS if peer in results]:
        faster = min(peers, key=lambda peer: statistics.median(results[peer].seconds))
        speeds = ratios(results[faster].seconds, ours.seconds)
        found.append(median_at_least(f"{title}: speed over {faster}'s", speeds, _TARGET_OVER_PEER[case]))
        if case in _MOST_MEMORY_OVER_PEER:
            memory = ours.gigabytes / results[faster].gigabytes
            found.append(Verdict(f"{title}: memory over {faster}'s", memory, "at most", _MOST_MEMORY_OVER_PEER[case]))
    if PLAIN in results:
        speeds = ratios(results[PLAIN].seconds, ours.seconds)
        found.append(median_at_least(f"{title}: speed over ours without privacy", speeds, _TARGET_OVER_PLAIN[case]))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared Stack Exchange dataset")
    parser.add_argument("--cases", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    print(machine.describe_processor())
    peers = list(PEERS) if args.peers else []
    return report([one for case in args.cases for one in run_case(case, WORKLOADS[case], args.data, args.repeats, peers)])


if __name__ == "__main__":
    sys.exit(main())
