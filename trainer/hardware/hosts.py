"""Lets several hosts (machines) run one job. The same calls work with a single host, where they wait for nothing.

All hosts must make the same calls in the same order, since most calls wait for the others. Host 0 is the *leader*, and
it alone writes to the run's folder.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from trainer.config import HostsConfig
from trainer.errors import TrainingError

# An error message is cut or padded to this size, since all hosts must send arrays of one shape.
_MESSAGE_BYTES = 1024
# A host that has been silent for this long counts as dead.
_HEARTBEAT_TIMEOUT_SECONDS = 30


def join(config: HostsConfig | Literal["auto"] | None) -> None:
    """Connects this host to the others, if `config` says that there are any. Call it before any other use of JAX.

    Only `auto` asks the cloud or the scheduler where the other hosts are.
    """
    if jax.distributed.is_initialized():
        _compile_in_step()
        return
    if config is None:
        return
    # JAX's preemption service would take over SIGTERM, which the training loop handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if isinstance(config, HostsConfig):
            jax.distributed.initialize(
                config.coordinator,
                config.count,
                config.index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=config.coordinator,
                heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            )
        else:
            jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise TrainingError(f"`execution.hosts`: cannot join the other hosts ({error}). Check the setting.") from None
    _compile_in_step()
    # Open the connections now, while all hosts are here. Opening them has a shorter time limit than waiting for a slow
    # host on one that is already open.
    gather([0])


def _compile_in_step() -> None:
    """Turns the compilation cache off if there are several hosts with GPUs, so that each compiles every program.

    They share out the search for the fastest kernels, and each waits for the others' results. Only host 0 writes to the
    cache, so on a resume it could find a program there and skip its share, and the others would wait for ever.
    """
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def is_leader() -> bool:
    """Returns whether this is the host that writes to the run's folder."""
    return jax.process_index() == 0


def share_of_units() -> slice:
    """Returns the slice of a step's units that this host processes: every n-th one, for n hosts."""
    return slice(jax.process_index(), None, jax.process_count())


def gather(values: Any) -> np.ndarray:
    """Returns every host's `values`, stacked on a new first axis. Values must fit in 32 bits, which JAX sends."""
    if jax.process_count() == 1:
        return np.asarray(values)[None]
    return multihost_utils.process_allgather(np.asarray(values))


def copy_to_leader(array: jax.Array) -> np.ndarray | None:
    """Returns a NumPy copy of the whole array on the leader, and None on the other hosts.

    It is a copy so that a later step cannot overwrite it.
    """
    if not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array) if is_leader() else None


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """Runs the block, and then waits for all hosts. If it failed on one, it fails on all, so none is left waiting."""
    try:
        yield
    except Exception as error:
        # An empty message would mean success.
        _exchange_messages(str(error) if str(error) else type(error).__name__)
        raise
    for host, message in enumerate(_exchange_messages("")):
        if message:
            raise TrainingError(f"Host {host} failed: {message}")


def check_agreement(values: Mapping[str, Any]) -> None:
    """Raises unless all hosts have the same JSON values. Only hashes are sent, and the names are for the message."""
    digests = [hashlib.sha256(json.dumps(value).encode()).digest() for value in values.values()]
    # Its axes are the hosts, the values and the words of a digest.
    all_digests = gather([np.frombuffer(digest, np.uint32) for digest in digests])
    agreement_by_value = (all_digests == all_digests[0]).all(axis=(0, 2))
    for name, is_agreed in zip(values, agreement_by_value, strict=True):
        if not is_agreed:
            raise TrainingError(f"The hosts disagree on {name}. Run the same command, with one shared --out, on all.")


def _exchange_messages(message: str) -> list[str]:
    """Sends this host's message to all hosts, and returns every host's."""
    encoded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    received = gather(np.frombuffer(encoded, np.uint8))
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in received]
