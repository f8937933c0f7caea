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
    return min((estimate(size), size) for size in sorted(sizes))


def _peer_contenders(config: Config, examples: Sequence[Unit], peers: Sequence[str]) -> dict[str, Contender]:
    """Returns the peers at their best, and the best with the allocator that a plain script has.

    One that is plainly slower than the other does not race.
    """
    contenders = {}
    for keeps_memory, suffix in ((True, ""), (False, UNTUNED)):
        tried = {peer: in_own_process(_best_microbatch_size, peer, config, examples, keeps_memory) for peer in peers}
        least = min(tried.values())[0]
        margin = abs(least) * (_PLAINLY_SLOWER - 1) if keeps_memory else 0
        for peer, (seconds, size) in tried.items():
            print(f"  {peer}{suffix}: best with microbatches of {size}, at an estimated {seconds:.1f} s", flush=True)
            if seconds <= least + margin:
                contenders[peer + suffix] = Contender(PEERS[peer], (config, size), examples, keeps_memory)
    return contenders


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
