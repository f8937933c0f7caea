"""Real tokens a second of a whole private step, against our own step without privacy, Opacus and JAX Privacy.

All get the same batch, and the peers sort it by length. A first step is not timed. Exits 1 if a target is missed.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping

from benchmarks.training import machine, peers, workloads
from benchmarks.training.measuring import Verdict, median_at_least, ratios, report
from benchmarks.training.racing import Contender, Result, in_own_process, race
from benchmarks.training.workloads import WORKLOADS, Workload
from trainer.privacy.batching import Unit, input_count

OURS, PLAIN = "usertune", "usertune without privacy"
_OUR_STEP = "benchmarks.training.our_step:OurStep"
# The least speed over the faster peer's. The peers have no ULS, so they clip the same examples one by one.
_TARGET_OVER_PEER = {"lora-els": 1.3, "lora-uls": 1.3, "full-els": 2, "chats": 1.75}
_TARGET_OVER_PLAIN = {"lora-els": 0.95, "lora-uls": 0.95, "full-els": 0.8, "full-uls": 0.9}
_MOST_MEMORY_OVER_PEER = {"lora-els": 1.3}


def run_case(case: str, workload: Workload, data: str, repeats: int, with_peers: bool = True) -> list[Verdict]:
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
            print(f"  {name:<44} {tokens / seconds:4.0f} tokens/s ({rates}), {share}, {result.gigabytes:.2f} GB")
        return results

    heats, second_rivals = [], {}
    if with_peers and case in _TARGET_OVER_PEER:
        entrants = [one for peer in peers.STEPS for one in peers.try_sizes(peer, config, examples, keeps_memory=True)]
        finalists = {entrant.name: entrant for entrant in peers.finalists(entrants)}
        heats.append(run_heat({name: entrant.contender(config, examples) for name, entrant in finalists.items()}))
        winner = finalists[_peers_by_speed(heats[0])[0]]
        untuned = min(peers.try_sizes(winner.peer, config, examples, keeps_memory=False))
        second_rivals[untuned.name] = untuned.contender(config, examples)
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
    names = (name for name in results if name not in (OURS, PLAIN))
    return sorted(names, key=lambda name: statistics.median(results[name].seconds))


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
    return report(
        [one for case in args.cases for one in run_case(case, WORKLOADS[case], args.data, args.repeats, args.peers)]
    )


if __name__ == "__main__":
    sys.exit(main())
