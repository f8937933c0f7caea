"""Real tokens a second of a whole private step, against our own step without privacy, Opacus and JAX Privacy.

All get the same batch, and the peers sort it by length. A first step is not timed. Exits 1 if a target is missed.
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
_MICROBATCH_TOKENS_TO_TRY = (128, 256, 512, 1024)
_TOO_SLOW_TO_TRY_LARGER = 1.3
_PLAINLY_SLOWER = 1.1


def _best_microbatch_size(peer: str, config: Config, examples: Sequence[Unit], keeps_memory: bool) -> tuple[float, int]:
    """Returns a peer's least estimated time for the examples, and the microbatch size that gives it.

    Each size is timed on rows of the median length. That rate then counts for every token, padding included.
    """
    if keeps_memory:
        allocator.keep_freed_memory()
    typical, step = sorted(examples, key=input_count)[len(examples) // 2], pkgutil.resolve_name(PEERS[peer])(config)

    def padded_tokens(units: Sequence[Unit]) -> int:
        return sum(rows.tokens.size for rows in step.microbatches(units))

    def seconds_of(units: Sequence[Unit]) -> float:
        began = time.perf_counter()
        step(units)
        return time.perf_counter() - began

    def estimate(size: int) -> float:
        step.microbatch_size, rows, more_rows = size, [typical] * size, [typical] * max(sizes)
        # A try is slow if it compiles or grows the heap, so the quickest counts.
        with_more = min(seconds_of(rows + more_rows) for _ in range(3))
        # The difference leaves out the noise and the update, which a step pays only once.
        seconds = with_more - min(seconds_of(rows) for _ in range(2))
        return seconds * padded_tokens(examples) / padded_tokens(more_rows)

    sizes = {max(1, tokens // config.model.sequence_length) for tokens in _MICROBATCH_TOKENS_TO_TRY}
    tried: list[tuple[float, int]] = []
    for size in sorted(sizes):
        tried.append((estimate(size), size))
        if tried[-1][0] > _TOO_SLOW_TO_TRY_LARGER * min(tried)[0] > 0:
            break
    return min(tried)


def _tuned(peer: str, config: Config, examples: Sequence[Unit], keeps_memory: bool) -> tuple[float, Contender]:
    """Returns a peer at its best microbatch size, and its estimated time."""
    seconds, size = in_own_process(_best_microbatch_size, peer, config, examples, keeps_memory)
    name = peer if keeps_memory else peer + UNTUNED
    print(f"  {name}: best with microbatches of {size}, at an estimated {seconds:.1f} s", flush=True)
    return seconds, Contender(PEERS[peer], (config, size), examples, keeps_memory)


def _close_peers(config: Config, examples: Sequence[Unit], peers: Sequence[str]) -> dict[str, Contender]:
    """Returns the peers at their best, without one that is plainly slower than the other."""
    tuned = {peer: _tuned(peer, config, examples, keeps_memory=True) for peer in peers}
    least = min(seconds for seconds, _ in tuned.values())
    most = least + abs(least) * (_PLAINLY_SLOWER - 1)
    return {peer: contender for peer, (seconds, contender) in tuned.items() if seconds <= most}


def run_case(case: str, workload: Workload, data: str, repeats: int, peers: Sequence[str]) -> list[Verdict]:
    """Times one workload, prints each contender's figures, and returns the ratios.

    Our step runs in two heats, since with all the weights five contenders do not fit in 24 GB. The first has the
    peers at their best. The second has the faster one with a plain script's allocator, and our step without privacy.
    """
    config = workloads.private_config(workload, data)
    units = in_own_process(workloads.batch_for, config)
    examples: list[Unit] = [(example,) for unit in units for example in unit]
    tokens = sum(map(input_count, units))
    print(f"\n{workload.title}: {len(units)} units, {len(examples)} examples, {tokens:,} real tokens", flush=True)
    operations, peak = workloads.needed_operations(config, units), in_own_process(machine.peak_operations_per_second)

    def run_heat(rivals: Mapping[str, Contender]) -> dict[str, Result]:
        results = race({OURS: Contender(_OUR_STEP, (config,), units), **rivals}, repeats)
        for name, result in results.items():
            seconds = statistics.median(result.seconds)
            rates = ", ".join(f"{tokens / one:.0f}" for one in result.seconds)
            share = f"{operations / seconds / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
            print(f"  {name:<30} {tokens / seconds:4.0f} tokens/s ({rates}), {share}, {result.gigabytes:.2f} GB")
        return results

    heats, second_rivals = [], {}
    if peers and case in _TARGET_OVER_PEER:
        heats.append(run_heat(_close_peers(config, examples, peers)))
        fastest = _peers_by_speed(heats[0])[0]
        _, second_rivals[fastest + UNTUNED] = _tuned(fastest, config, examples, keeps_memory=False)
    if case in _TARGET_OVER_PLAIN:
        second_rivals[PLAIN] = Contender(_OUR_STEP, (workloads.plain_config(workload, data, len(examples)),), examples)
    heats.append(run_heat(second_rivals))
    _check_same_loss({name: result for heat in heats for name, result in heat.items()})
    return [verdict for heat in heats for verdict in verdicts(case, workload.title, heat)]


def _check_same_loss(results: Mapping[str, Result]) -> None:
    """Raises unless the rivals report our mean loss over examples. Under ULS only our step without privacy has that."""
    reference_loss = results.get(PLAIN, results[OURS]).loss
    for name, result in results.items():
        if name != OURS and not math.isclose(result.loss, reference_loss, rel_tol=1e-3):
            raise RuntimeError(f"{name} did other work: its loss is {result.loss}, and ours {reference_loss}")


def _peers_by_speed(results: Mapping[str, Result]) -> list[str]:
    peers = (name for name in results if name not in (OURS, PLAIN))
    return sorted(peers, key=lambda name: statistics.median(results[name].seconds))


def verdicts(case: str, title: str, results: Mapping[str, Result]) -> list[Verdict]:
    """Returns our ratios to a heat's fastest peer, and to our step without privacy."""
    ours, found = results[OURS], []
    for peer in _peers_by_speed(results)[:1]:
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
