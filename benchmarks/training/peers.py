"""The peers, and the search for the microbatch size at which each is fastest."""

import pkgutil
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.training.racing import Contender, in_own_process
from trainer.config import Config
from trainer.hardware import allocator
from trainer.privacy.batching import Unit, input_count

STEPS = {
    "Opacus": "benchmarks.training.opacus_step:OpacusStep",
    "JAX Privacy": "benchmarks.training.jax_privacy_step:JaxPrivacyStep",
}
UNTUNED = ", default allocator"
_MICROBATCH_TOKENS_TO_TRY = (128, 256, 512, 1024)
_TOO_SLOW_TO_TRY_LARGER = 1.3
_PLAINLY_SLOWER = 1.1


class Entrant(NamedTuple):
    """A peer at one microbatch size. Entrants sort from the quickest."""

    estimated_seconds: float
    peer: str
    microbatch_size: int
    keeps_memory: bool

    @property
    def name(self) -> str:
        return f"{self.peer}, microbatch {self.microbatch_size}" + ("" if self.keeps_memory else UNTUNED)

    def contender(self, config: Config, examples: Sequence[Unit]) -> Contender:
        return Contender(STEPS[self.peer], (config, self.microbatch_size), examples, self.keeps_memory)


def try_sizes(peer: str, config: Config, examples: Sequence[Unit], keeps_memory: bool) -> list[Entrant]:
    """Returns a peer at each microbatch size that was worth timing, and prints their estimated times."""
    entrants: list[Entrant] = in_own_process(_time_sizes, peer, config, examples, keeps_memory)
    for entrant in entrants:
        print(f"  {entrant.name}: an estimated {entrant.estimated_seconds:.1f} s", flush=True)
    return entrants


def finalists(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Returns the quickest entrant and, since the estimates are noisy, one that is close to it.

    That one is the other peer if it is close, and otherwise another size of the same peer.
    """
    best, *others = sorted(entrants)
    most_seconds = best.estimated_seconds + abs(best.estimated_seconds) * (_PLAINLY_SLOWER - 1)
    close = [entrant for entrant in others if entrant.estimated_seconds <= most_seconds]
    close.sort(key=lambda entrant: entrant.peer == best.peer)
    return [best, *close[:1]]


def _time_sizes(peer: str, config: Config, examples: Sequence[Unit], keeps_memory: bool) -> list[Entrant]:
    """Times each size on rows of the median length. That rate then counts for every token, padding included."""
    if keeps_memory:
        allocator.keep_freed_memory()
    typical, step = sorted(examples, key=input_count)[len(examples) // 2], pkgutil.resolve_name(STEPS[peer])(config)
    sizes = {max(1, tokens // config.model.sequence_length) for tokens in _MICROBATCH_TOKENS_TO_TRY}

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

    tried: list[Entrant] = []
    for size in sorted(sizes):
        tried.append(Entrant(estimate(size), peer, size, keeps_memory))
        if tried[-1].estimated_seconds > _TOO_SLOW_TO_TRY_LARGER * min(tried).estimated_seconds > 0:
            break
    return tried
