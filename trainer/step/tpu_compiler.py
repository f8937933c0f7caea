"""Compiles a config's step for a TPU slice without having one, and reports its memory."""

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
from trainer.models.starting import architecture_of, declared_dtype
from trainer.step import memory
from trainer.step.averaging import averaging_for
from trainer.step.dtypes import all_stored_in

log = logging.getLogger("usertune")

# A v2 or v3 chip is two JAX devices, one for each core.
_GIB_PER_DEVICE = {"v2": 8, "v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}
# Otherwise libtpu asks the cloud's metadata address what machine this is.
_OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    "TPU_LOG_DIR": "disabled",
}
# Where `make install-tpu-compiler` puts it. In site-packages, every start of JAX would look for a TPU.
PRIVATE_LIBTPU = Path(sys.prefix) / "tpu-compiler" / "libtpu" / "libtpu.so"


def compile_step(config: Config, topology: str) -> dict[str, Any]:
    """Returns the memory that the step needs on a slice. JAX must not have started in this process."""
    match = re.fullmatch(r"(\w+):[1-9]\d?x[1-9]\d?(x[1-9]\d?)?", topology)
    if not match or match[1] not in _GIB_PER_DEVICE:
        generations = ", ".join(_GIB_PER_DEVICE)
        raise TrainingError(
            f"--topology {topology} is not a slice. Give one of {generations} and its chips, as in v3:4x4."
        )
    averaging = averaging_for(config.privacy, stand_in_mechanism(config))
    limit = _GIB_PER_DEVICE[match[1]] << 30
    network = Network(architecture_of(config), config.tuning)
    slice_devices = _devices_of(topology)
    mesh = devices.make_mesh(config.execution.mesh, slice_devices)
    if config.execution.compilation_cache:
        devices.use_compilation_cache()
    log.info("Compiling for %s. A large model takes minutes.", devices.describe_mesh(mesh))
    began = time.monotonic()
    step = memory.fastest_within(
        network, mesh, config, averaging, limit, all_stored_in(network, declared_dtype(config))
    )
    needed = memory.bytes_needed(step)
    devices_per_chip = len(slice_devices) // len({tuple(device.coords) for device in slice_devices})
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


def _devices_of(topology: str) -> list[Any]:
    """Returns stand-ins for a slice's devices, which can be compiled for and not run on."""
    os.environ.update(_OFFLINE_ENVIRONMENT)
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


def stand_in_mechanism(config: Config) -> Mechanism | None:
    """Returns a mechanism with the run's sizes. Its rate and σ would come from the data, but no program uses them."""
    privacy, method = config.privacy, config.privacy.sampling
    if method is None:
        return None
    if privacy.group_size == "median" and method.unit_name == "user":
        raise TrainingError("`privacy.group_size: median` depends on the data. Give a number to compile with.")
    return Mechanism(
        method=method,
        rate=1.0,
        divisor=privacy.expected_units,
        group_size=privacy.group_size if isinstance(privacy.group_size, int) else 1,
        noise_multiplier=1.0,
        steps=config.training.steps,
    )
