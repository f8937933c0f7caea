"""Fits the step into the devices' memory."""

import os
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from accounting import Mechanism
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.models.network import Network
from trainer.step.step import Step

# The rest is for the programs themselves, the next microbatches and fragmentation.
USABLE_SHARE = 0.9


def capacity(mesh: Mesh) -> int:
    """One device's memory, in bytes."""
    device = mesh.local_devices[0]
    if stats := device.memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(mesh.local_devices)


def fastest_within(network: Network, mesh: Mesh, config: Config, mechanism: Mechanism | None, limit: int) -> Step:
    """The fastest step that fits in `limit` bytes, or else the smallest. Settings that the config gives stay."""
    given = config.execution
    step = Step(network, mesh, config, mechanism)
    while not fits(step, limit):
        change: dict[str, Any]
        # Recomputing costs a third more, and a microbatch of a quarter of the usual size about as much.
        small = step.microbatch_size * 4 <= step.usual_microbatch_size or step.microbatch_size == 1
        if config.execution.remat is None and (small or given.microbatch_size):
            change = {"remat": True}
        elif not given.microbatch_size and step.microbatch_size > 1:
            change = {"microbatch_size": step.microbatch_size // 2}
        else:
            break
        config = config.model_copy(update={"execution": config.execution.model_copy(update=change)})
        step = Step(network, mesh, config, mechanism)
    return step


def fits(step: Step, limit: int) -> bool:
    return all(size <= USABLE_SHARE * limit for size in _peaks(step))


def needed(step: Step) -> int:
    """The most bytes that a step holds on one device. If the compiler gives up, the figure that it gave up at."""
    return max(_peaks(step))


def _peaks(step: Step) -> Iterator[int]:
    try:
        yield from step.peaks()
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and its first figure is the size.
        if not (refusal := re.search(r"RESOURCE_EXHAUSTED.*?hbm.*?([\d.]+)([GT])", str(error), re.I | re.S)):
            raise
        yield int(float(refusal[1]) * 2 ** {"G": 30, "T": 40}[refusal[2].upper()])


def fitted_step(network: Network, mesh: Mesh, config: Config, mechanism: Mechanism | None) -> Step:
    limit = capacity(mesh)
    step = fastest_within(network, mesh, config, mechanism, limit)
    if not fits(step, limit):
        raise TrainingError(
            f"A step needs {needed(step) / 2**30:.1f} GiB on a device that has {limit / 2**30:.1f}. Raise "
            "`execution.mesh.fsdp`, set `execution.dtype=bfloat16`, leave `execution.microbatch_size` and "
            "`execution.remat` unset, or use LoRA or shorter sequences."
        )
    return step
