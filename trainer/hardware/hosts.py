"""Lets several hosts run one job. With a single host, every function here is trivial.

All hosts make the same calls in the same order. The leader alone writes to the run's folder.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from trainer.config import HostsConfig
from trainer.errors import TrainingError

_MESSAGE_BYTES = 1024
_SILENCE_SECONDS = 30


def join(config: HostsConfig | Literal["auto"] | None) -> None:
    """Comes before any other use of JAX. Only `auto` asks the cloud or the scheduler where the others are."""
    if config is None or jax.distributed.is_initialized():
        return
    # It would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if isinstance(config, HostsConfig):
            jax.distributed.initialize(
                config.coordinator,
                config.count,
                config.index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=config.coordinator,
                heartbeat_timeout_seconds=_SILENCE_SECONDS,
            )
        else:
            jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise TrainingError(f"`execution.hosts`: cannot join the other hosts ({error}). Check the setting.") from None
    # Opens the connections now, since that has a shorter time limit than waiting for a slow host.
    gather([0])


def is_leader() -> bool:
    return jax.process_index() == 0


def own_share() -> slice:
    """This host's part of a step's units."""
    return slice(jax.process_index(), None, jax.process_count())


def gather(values: Any) -> np.ndarray:
    """Every host's array of 32-bit values, stacked."""
    if jax.process_count() == 1:
        return np.asarray(values)[None]
    return multihost_utils.process_allgather(np.asarray(values))


def fetch(array: jax.Array) -> np.ndarray | None:
    """A copy of the whole array for the leader, which a later step cannot overwrite."""
    if not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array) if is_leader() else None


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts. If the block failed on one, it fails on all, so none is left waiting."""
    try:
        yield
    except Exception as error:
        _share(str(error) or type(error).__name__)
        raise
    for host, message in enumerate(_share("")):
        if message:
            raise TrainingError(f"Host {host} failed: {message}")


def check_agreement(facts: Mapping[str, Any]) -> None:
    digests = [hashlib.sha256(json.dumps(fact).encode()).digest() for fact in facts.values()]
    everyones = gather([np.frombuffer(digest, np.uint32) for digest in digests])
    for name, same in zip(facts, (everyones == everyones[0]).all(axis=(0, 2)), strict=True):
        if not same:
            raise TrainingError(f"The hosts disagree on {name}. Run the same command, with one shared --out, on all.")


def _share(message: str) -> list[str]:
    encoded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in gather(np.frombuffer(encoded, np.uint8))]
