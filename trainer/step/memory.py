"""Fits the step into the devices' memory, by smaller microbatches and by recomputing activations."""

import re

import jax
from jax.sharding import Mesh

from trainer.config import CoreConfig
from trainer.errors import TrainingError
from trainer.limits import host_memory
from trainer.models.network import Network
from trainer.step.averaging import Averaging
from trainer.step.dtypes import StoredDtypes
from trainer.step.step import Step

# The rest of a device's memory is for the programs themselves, the next microbatches and fragmentation.
USABLE_SHARE = 0.9

# How a compiler refuses a program that is too large. The figure is the size of the program, or of one allocation in it.
_REFUSALS = (
    re.compile(r"Allocation \(size=(\d+)()\) would exceed memory"),  # a TPU, for one array
    re.compile(r"Out of memory while trying to allocate ([\d.]+) ?([KMGT]?)"),  # a GPU
    re.compile(r"RESOURCE_EXHAUSTED.*?hbm.*?([\d.]+)([GT])", re.IGNORECASE | re.DOTALL),  # a TPU, for the whole
)
_BYTES_IN = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def fitted_step(
    network: Network, mesh: Mesh, config: CoreConfig, averaging: Averaging, stored_dtypes: StoredDtypes | None = None
) -> Step:
    """Returns the fastest step that fits the mesh's devices, and refuses a run for which none does."""
    limit = capacity(mesh)
    step = fastest_within(network, mesh, config, averaging, limit, stored_dtypes)
    if not fits(step, limit):
        raise TrainingError(
            f"A step needs at least {bytes_needed(step) / 2**30:.1f} GiB on a device that has "
            f"{limit / 2**30:.1f}. Raise "
            "`execution.mesh.fsdp`, set `execution.dtype=bfloat16`, leave `execution.microbatch_size` and "
            "`execution.remat` unset, or use LoRA, shorter sequences, "
            "or a smaller `privacy.group_size` or `privacy.bands`."
        )
    return step


def capacity(mesh: Mesh) -> int:
    """Returns one device's memory, in bytes. CPU devices share the host's."""
    statistics = mesh.local_devices[0].memory_stats()
    if statistics:
        return statistics["bytes_limit"]
    return host_memory() // len(mesh.local_devices)


def fastest_within(
    network: Network,
    mesh: Mesh,
    config: CoreConfig,
    averaging: Averaging,
    limit: int,
    stored_dtypes: StoredDtypes | None = None,
) -> Step:
    """Returns the fastest step that fits in `limit` bytes, or else the smallest. What the config sets is kept."""
    size_is_fixed = config.execution.microbatch_size is not None
    step = Step(network, mesh, config, averaging, stored_dtypes)
    while not fits(step, limit):
        can_shrink = not size_is_fixed and step.microbatch_size > 1
        # Recomputing costs a third more time, and a microbatch of a quarter of the default size about as much.
        shrinking_is_cheaper = can_shrink and step.microbatch_size * 4 > step.default_microbatch_size
        if config.execution.remat is None and not shrinking_is_cheaper:
            config = config.with_execution(remat=True)
        elif can_shrink:
            config = config.with_execution(microbatch_size=step.microbatch_size // 2)
        else:
            break
        step = Step(network, mesh, config, averaging, stored_dtypes)
    return step


def fits(step: Step, limit: int) -> bool:
    """Returns whether each of the step's programs fits in a device of `limit` bytes."""
    try:
        return all(size <= USABLE_SHARE * limit for size in step.peak_bytes())
    except jax.errors.JaxRuntimeError as error:
        _refused_bytes(error)  # However small the allocation that failed, the program does not fit.
        return False


def bytes_needed(step: Step) -> int:
    """Returns the most bytes that a step holds on one device, or the figure at which the compiler gave up."""
    try:
        return max(step.peak_bytes())
    except jax.errors.JaxRuntimeError as error:
        return _refused_bytes(error)


def _refused_bytes(error: Exception) -> int:
    """Returns the size in a compiler's refusal for lack of memory. Any other error is raised again."""
    for pattern in _REFUSALS:
        if refusal := pattern.search(str(error)):
            return int(float(refusal[1]) * _BYTES_IN[refusal[2].upper()])
    raise error
