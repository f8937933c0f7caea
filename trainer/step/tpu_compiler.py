"""Compiles a config's step for a TPU slice that is not there, and reports its memory."""

import importlib.util
import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from accounting import Mechanism
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.hardware import devices
from trainer.models.network import Network
from trainer.models.starting import architecture_of
from trainer.step import memory

log = logging.getLogger("usertune")

# GiB for each JAX device. A v2 or v3 chip is two devices, one for each core.
_MEMORY = {"v2": 8, "v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}
# Otherwise libtpu asks the cloud's metadata address what machine this is.
_NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    "TPU_LOG_DIR": "disabled",
}
# Where `make install-tpu-compiler` puts it. In site-packages, every start of JAX would look for a TPU.
PRIVATE_LIBTPU = Path(sys.prefix) / "tpu-compiler" / "libtpu" / "libtpu.so"


def compile_step(config: Config, topology: str) -> dict[str, Any]:
    """Needs a process in which JAX has not started."""
    match = re.fullmatch(r"(\w+):[1-9]\d?x[1-9]\d?(x[1-9]\d?)?", topology)
    if not match or match[1] not in _MEMORY:
        raise TrainingError(
            f"--topology {topology} is not a slice. Give one of {', '.join(_MEMORY)} and its chips, as in v3:4x4."
        )
    mechanism, limit = _mechanism_shaped_like(config), _MEMORY[match[1]] << 30
    network = Network(architecture_of(config), config.tuning)
    chips = _describe(topology)
    mesh = devices.make_mesh(config.execution.mesh, chips)
    if config.execution.compilation_cache:
        devices.use_compilation_cache()
    log.info("Compiling for %s. A large model takes minutes.", devices.describe(mesh))
    began = time.monotonic()
    step = memory.fastest_within(network, mesh, config, mechanism, limit)
    needed = memory.needed(step)
    devices_per_chip = len(chips) // len({tuple(device.coords) for device in chips})
    return {
        "topology": topology,
        "devices": mesh.size,
        "bytes_per_device": needed,
        "bytes_per_chip": needed * devices_per_chip,
        "capacity_per_device": limit,
        "fits": needed <= memory.USABLE_SHARE * limit,
        "parameters": network.count(network.base_names),
        "microbatch_size": step.microbatch_size,
        "remat": step.remat,
        "shapes": len(step.shapes),
        "seconds": time.monotonic() - began,
    }


def _describe(topology: str) -> list[Any]:
    os.environ.update(_NO_CLOUD)
    jax.config.update("jax_platforms", "cpu")
    if not importlib.util.find_spec("libtpu"):
        if not PRIVATE_LIBTPU.is_file():
            raise TrainingError(
                "The TPU compiler is not installed. Run `make install-tpu-compiler`, or install the tpu extra. "
                "It needs Linux on x86-64."
            )
        os.environ["TPU_LIBRARY_PATH"] = str(PRIVATE_LIBTPU)
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except RuntimeError as error:
        raise TrainingError(f"--topology {topology}: the TPU compiler knows no such slice ({error}).") from None


def _mechanism_shaped_like(config: Config) -> Mechanism | None:
    """The rate and σ come from the data, but no program depends on them."""
    privacy = config.privacy
    if privacy.method == "none":
        return None
    if privacy.method == "els":
        return Mechanism("els", 1.0, privacy.batch_size or 1, 1, 1.0, config.training.steps)
    if privacy.group_size == "median":
        raise TrainingError("`privacy.group_size: median` depends on the data. Give a number to compile with.")
    return Mechanism("uls", 1.0, privacy.cohort_size or 1, privacy.group_size or 1, 1.0, config.training.steps)
