"""The device mesh, and where each array lives on it.

The mesh has two axes. Along `data`, each device has its own copy of the weights. Along `fsdp` (fully sharded data
parallelism), each has one slice of every matrix that divides evenly. The rows of a batch are split over both axes.
"""

import importlib.util
import logging
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.config import MeshConfig
from trainer.errors import TrainingError
from trainer.hardware import allocator

log = logging.getLogger("usertune")

DATA_AXIS = "data"
FSDP_AXIS = "fsdp"
# Splits an array's first axis over every device of the mesh.
OVER_ALL_DEVICES = PartitionSpec((DATA_AXIS, FSDP_AXIS))
_MAX_COMPILATION_CACHE_BYTES = 4 << 30
# The packages through which JAX finds GPUs and TPUs.
_ACCELERATOR_PLUGINS = ("jax_plugins", "libtpu")
# From this many parameters on, a model's forward pass is compiled to save memory rather than time.
LARGE_MODEL_PARAMETERS = 10**9


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the mesh that `config` describes, made of `devices` or else of those that JAX sees.

    It must use them all, unless `config.data` is set and there is only one host.
    """
    if not devices:
        devices = jax.devices()
    data_size = len(devices) // config.fsdp if config.data is None else config.data
    shape = (data_size, config.fsdp)
    mesh_size = data_size * config.fsdp
    leaves_devices_idle = mesh_size < len(devices)
    may_leave_devices_idle = config.data is not None and jax.process_count() == 1
    if mesh_size > len(devices) or (leaves_devices_idle and not may_leave_devices_idle):
        data_setting = "auto" if config.data is None else config.data
        raise TrainingError(
            f"`execution.mesh` (data {data_setting} × fsdp {config.fsdp}) does not fit the "
            f"{len(devices)} devices that JAX sees. Change it, or remove it to use them all."
        )
    if leaves_devices_idle:
        device_grid = np.array(devices[:mesh_size]).reshape(shape)
    else:
        # On a TPU this puts the devices of one axis next to each other on the network.
        device_grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(device_grid, (DATA_AXIS, FSDP_AXIS))


def describe_mesh(mesh: Mesh) -> str:
    """Returns the mesh in words, such as "8 × TPU v4 on 2 hosts (data 4, fsdp 2)"."""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    axes = f"data {mesh.shape[DATA_AXIS]}, fsdp {mesh.shape[FSDP_AXIS]}"
    return f"{mesh.size} × {mesh.devices.flat[0].device_kind}{hosts} ({axes})"


def warn_of_unused_gpu() -> None:
    """Logs a warning if JAX runs on the CPU of a machine that seems to have an NVIDIA GPU."""
    if jax.default_backend() == "cpu" and (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
        log.warning(
            "Warning: this machine seems to have an NVIDIA GPU, but JAX runs on the CPU. "
            "Install the cuda extra (pip install '.[cuda]') and check that JAX_PLATFORMS is unset."
        )


def will_run_on_cpu() -> bool:
    """Returns whether JAX is told to use the CPU, or has no plugin for anything else.

    It does not start JAX's backend, so it may be called before `hosts.join`.
    """
    if platforms := jax.config.values["jax_platforms"]:
        return platforms.partition(",")[0] == "cpu"
    return not any(map(importlib.util.find_spec, _ACCELERATOR_PLUGINS))


def configure_allocator() -> None:
    """Makes the process keep freed memory, if JAX will compute on the CPU.

    Call it before pyarrow is imported or any other thread starts. A thread that starts earlier gets a heap of its own,
    which maps every large block anew, and a step that runs on that heap takes a fifth longer.
    """
    if will_run_on_cpu():
        allocator.keep_freed_memory()


def use_compilation_cache() -> None:
    """Makes JAX keep compiled programs in the user's cache folder, unless it already has a folder for them.

    Nothing private is stored. A program holds only public settings, since keys, weights and text are its arguments.
    """
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    xdg_cache_home = os.environ.get("XDG_CACHE_HOME")
    cache_home = Path(xdg_cache_home) if xdg_cache_home else Path.home() / ".cache"
    jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)
    compilation_cache.set_cache_dir(str(cache_home / "usertune" / "compiled"))
    compilation_cache.reset_cache()


def inference_options(device: Any, parameters: int) -> dict[str, Any]:
    """Returns the options with which to compile the forward pass of a model of this size for a device.

    A CPU multiplies bfloat16 matrices by widening them, and by default it widens them all before it uses the first.
    """
    if device.platform == "cpu" and parameters >= LARGE_MODEL_PARAMETERS:
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return {}


def sharded_axis_of(mesh: Mesh, shape: tuple[int, ...]) -> int | None:
    """Returns the axis along which an array is split over the fsdp devices: the first that divides evenly.

    It is None if the array stays whole, as vectors and scalars always do.
    """
    shards = mesh.shape[FSDP_AXIS]
    if shards == 1 or len(shape) < 2:
        return None
    for axis, size in enumerate(shape):
        if size % shards == 0:
            return axis
    return None


def partition_of(mesh: Mesh, shape: tuple[int, ...]) -> PartitionSpec:
    """Returns how a weight of this shape is split over the mesh."""
    axis = sharded_axis_of(mesh, shape)
    if axis is None:
        return PartitionSpec()
    whole_axes = [None] * axis
    return PartitionSpec(*whole_axes, FSDP_AXIS)


def shardings_of(mesh: Mesh, tree: Any) -> Any:
    """Returns the sharding of each array in `tree`, which follows from its shape alone."""
    return jax.tree.map(lambda leaf: NamedSharding(mesh, partition_of(mesh, leaf.shape)), tree)


def abstract_arrays(
    mesh: Mesh, shapes: Mapping[str, tuple[int, ...]], dtypes: Mapping[str, str]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns stand-ins for arrays of these shapes on the mesh. They hold no data, and are enough to compile with."""
    return {
        name: jax.ShapeDtypeStruct(shape, dtypes[name], sharding=NamedSharding(mesh, partition_of(mesh, shape)))
        for name, shape in shapes.items()
    }


def abstract_scalar(mesh: Mesh) -> jax.ShapeDtypeStruct:
    """Returns a stand-in for a float32 scalar that every device has a copy of."""
    return jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(mesh, PartitionSpec()))


def bytes_per_device(tree: Any) -> int:
    """Returns the memory that the arrays in `tree`, real or abstract, take on each device."""
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def copy_to_mesh(mesh: Mesh, tree: Any) -> Any:
    """Returns copies on the mesh of the NumPy arrays in `tree`.

    They never share memory with the originals, because a training step overwrites its inputs.
    """

    def copy_array(leaf: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: np.array(leaf[index]))

    return jax.tree.map(copy_array, tree, shardings_of(mesh, tree))


def share_with_mesh(mesh: Mesh, array: np.ndarray) -> jax.Array:
    """Returns an array on the mesh. On a CPU it may share the original's memory, so neither may be overwritten."""
    return jax.make_array_from_callback(array.shape, shardings_of(mesh, array), lambda index: array[index])


def shard_rows(mesh: Mesh, rows: Any) -> Any:
    """Returns the rows of all hosts as one batch, split over every device. Each host passes its own rows."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, OVER_ALL_DEVICES), rows)
