"""Times steps side by side, each in a process of its own."""

import contextlib
import pkgutil
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.training.measuring import own_process, peak_gigabytes
from trainer.hardware import allocator
from trainer.privacy.batching import Unit

_step: Any = None


class Contender(NamedTuple):
    """A step's class by name, what it is made from, and its batch."""

    step_class: str
    arguments: tuple[Any, ...]
    units: Sequence[Unit]
    # Whether its process gets the setting of glibc's allocator that usertune gives its own.
    keeps_memory: bool = True


class Result(NamedTuple):
    seconds: list[float]
    gigabytes: float
    loss: float


def _open(contender: Contender) -> None:
    global _step
    if contender.keeps_memory:
        allocator.keep_freed_memory()
    _step = pkgutil.resolve_name(contender.step_class)(*contender.arguments)
    _step(contender.units)  # The first step compiles, and grows the heap.


def _time(units: Sequence[Unit]) -> Result:
    began = time.perf_counter()
    loss = _step(units)
    return Result([time.perf_counter() - began], peak_gigabytes(), loss)


def race(contenders: Mapping[str, Contender], repeats: int) -> dict[str, Result]:
    """Returns each contender's times. They take turns, so that a slow spell of the machine falls on all."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in contenders}
        for name, process in processes.items():
            process.submit(_open, contenders[name]).result()
        rounds = [
            {name: process.submit(_time, contenders[name].units).result() for name, process in processes.items()}
            for _ in range(repeats)
        ]
    return {name: rounds[-1][name]._replace(seconds=[one[name].seconds[0] for one in rounds]) for name in contenders}


def in_own_process(function: Any, *arguments: Any) -> Any:
    with own_process() as process:
        return process.submit(function, *arguments).result()
