"""Real tokens a second of a whole private step, against our own step without privacy, Opacus and JAX Privacy.

All get the same batch, and the peers sort it by length. Compiling is not timed. Exits 1 if a target is missed.
"""

import argparse
import math
import pkgutil
import statistics
import sys
import time
from collections.abc import Mapping, Sequence

from benchmarks.training import machine, workloads
from benchmarks.training.measuring import Verdict, median_at_least, ratios, report
from benchmarks.training.racing import Contender, Result, in_own_process, race
from benchmarks.training.workloads import WORKLOADS, Workload
from trainer.config import Config
from trainer.hardware import allocator
from trainer.privacy.batching import Unit, input_count

OURS, PLAIN = "usertune", "usertune without privacy"
UNTUNED = ", default allocator"
_OUR_STEP = "benchmarks.training.our_step:OurStep"
PEERS = {
    "Opacus": "benchmarks.training.opacus_step:OpacusStep",
    "JAX Privacy": "benchmarks.training.jax_privacy_step:JaxPrivacyStep",
}
# The least speed over the faster peer's. The peers have no ULS, so they clip the same examples one by one.
_TARGET_OVER_PEER = {"lora-els": 1.3, "lora-uls": 1.3, "full-els": 2, "chats": 1.75}
_TARGET_OVER_PLAIN = {"lora-els": 0.95, "lora-uls": 0.95, "full-els": 0.8, "full-uls": 0.9}
_MOST_MEMORY_OVER_PEER = {"lora-els": 1.3}
# The largest microbatch that a peer tries, in rows of full length. It also tries a half, a quarter and an eighth.
_TOKENS_TO_TRY_ON = 2048


def _best_microbatch_size(peer: str, config: Config, examples: Sequence[Unit]) -> tuple[float, int]:
    """Returns a peer's least time on a few rows of one length, and the microbatch size that gives it."""
    allocator.keep_freed_memory()
    typical = sorted(examples, key=input_count)[len(examples) // 2]
    largest = max(1, _TOKENS_TO_TRY_ON // config.model.sequence_length // (2 if config.tuning.method == "full" else 1))
    batch, step = [typical] * largest, pkgutil.resolve_name(PEERS[peer])(config)

    def seconds_at(size: int) -> float:
        step.microbatch_size = size
        step.prepare(batch)
        began = time.perf_counter()
        step(batch)
        return time.perf_counter() - began

    return min((seconds_at(size), size) for size in {max(1, largest >> halvings) for halvings in range(4)})


def _peer_contenders(config: Config, examples: Sequence[Unit], peers: Sequence[str]) -> dict[str, Contender]:
    """Returns each peer at its best, and the faster one once more with the allocator that a plain script has."""
    tried = {peer: in_own_process(_best_microbatch_size, peer, config, examples) for peer in peers}
    contenders = {peer: Contender(PEERS[peer], (config, size), examples) for peer, (_, size) in tried.items()}
    for peer, (_, size) in tried.items():
        print(f"  {peer} is fastest with microbatches of {size}", flush=True)
    faster = min(tried, key=tried.__getitem__)
    return contenders | {faster + UNTUNED: contenders[faster]._replace(keeps_memory=False)}


def run_case(case: str, workload: Workload, data: str, repeats: int, peers: Sequence[str]) -> list[Verdict]:
    """Times one workload, prints each contender's figures, and returns the ratios."""
    config = workloads.private_config(workload, data)
    units = in_own_process(workloads.batch_for, config)
    examples: list[Unit] = [(example,) for unit in units for example in unit]
    tokens = sum(map(input_count, units))
    print(f"\n{workload.title}: {len(units)} units, {len(examples)} examples, {tokens:,} real tokens", flush=True)

    contenders = {OURS: Contender(_OUR_STEP, (config,), units)}
    if case in _TARGET_OVER_PLAIN:
        contenders[PLAIN] = Contender(_OUR_STEP, (workloads.plain_config(workload, data, len(examples)),), examples)
    if peers and case in _TARGET_OVER_PEER:
        contenders |= _peer_contenders(config, examples, peers)
    results = race(contenders, repeats)

    reference_loss = results.get(PLAIN, results[OURS]).loss
    operations, peak = workloads.needed_operations(config, units), in_own_process(machine.peak_operations_per_second)
    for name, result in results.items():
        if name != OURS and not math.isclose(result.loss, reference_loss, rel_tol=1e-3):
            raise RuntimeError(f"{name} did other work: its loss is {result.loss}, and ours {reference_loss}")
        seconds, rates = statistics.median(result.seconds), ", ".join(f"{tokens / one:.0f}" for one in result.seconds)
        share = f"{operations / seconds / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        print(f"  {name:<30} {tokens / seconds:4.0f} tokens/s ({rates}), {share}, {result.gigabytes:.2f} GB")
    return verdicts(case, workload.title, results)


def verdicts(case: str, title: str, results: Mapping[str, Result]) -> list[Verdict]:
    """Returns our ratios to the fastest peer, to the untuned one, and to our step without privacy."""
    ours, found = results[OURS], []
    peers = [name for name in results if name not in (OURS, PLAIN)]
    fastest = sorted(peers, key=lambda name: statistics.median(results[name].seconds))[:1]
    for peer in dict.fromkeys(fastest + [name for name in peers if name.endswith(UNTUNED)]):
        speeds = ratios(results[peer].seconds, ours.seconds)
        found.append(median_at_least(f"{title}: speed over {peer}", speeds, _TARGET_OVER_PEER[case]))
        if case in _MOST_MEMORY_OVER_PEER:
            memory = ours.gigabytes / results[peer].gigabytes
            found.append(Verdict(f"{title}: memory over {peer}", memory, "at most", _MOST_MEMORY_OVER_PEER[case]))
    if PLAIN in results:
        speeds = ratios(results[PLAIN].seconds, ours.seconds)
        found.append(median_at_least(f"{title}: speed over {PLAIN}", speeds, _TARGET_OVER_PLAIN[case]))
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
    return report(
        [one for case in args.cases for one in run_case(case, WORKLOADS[case], args.data, args.repeats, peers)]
    )


if __name__ == "__main__":
    sys.exit(main())
