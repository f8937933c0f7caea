"""The device mesh, and where each array lives on it."""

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

log = logging.getLogger("usertune")

DATA, FSDP = "data", "fsdp"
ALL_DEVICES = PartitionSpec((DATA, FSDP))
_CACHE_BYTES = 4 << 30


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    data = config.data or len(devices) // config.fsdp
    wanted = data * config.fsdp
    may_leave_some = config.data and jax.process_count() == 1
    if wanted > len(devices) or (wanted < len(devices) and not may_leave_some):
        raise TrainingError(
            f"`execution.mesh` (data {config.data or 'auto'} × fsdp {config.fsdp}) does not fit the "
            f"{len(devices)} devices that JAX sees. Change it, or remove it to use them all."
        )
    if wanted < len(devices):
        return Mesh(np.array(devices[:wanted]).reshape(data, config.fsdp), (DATA, FSDP))
    # On a TPU this puts the devices of one axis next to each other on the network.
    return Mesh(
        mesh_utils.create_device_mesh((data, config.fsdp), devices, allow_split_physical_axes=True), (DATA, FSDP)
    )


def describe(mesh: Mesh) -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{mesh.size} × {mesh.devices.flat[0].device_kind}{hosts} (data {mesh.shape[DATA]}, fsdp {mesh.shape[FSDP]})"


def warn_of_unused_gpu() -> None:
    if jax.default_backend() == "cpu" and (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
        log.warning(
            "Warning: this machine seems to have an NVIDIA GPU, but JAX runs on the CPU. "
            "Install the cuda extra (pip install '.[cuda]') and check that JAX_PLATFORMS is unset."
        )


def use_compilation_cache() -> None:
    """Programs hold public settings only: keys, weights and text are their arguments."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "usertune" / "compiled"
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()


def split_axis(mesh: Mesh, shape: tuple[int, ...]) -> int | None:
    """The axis along which a matrix is spread over the fsdp devices. Vectors stay whole."""
    parts = mesh.shape[FSDP]
    if parts == 1 or len(shape) < 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % parts == 0), None)


def spec_of(mesh: Mesh, shape: tuple[int, ...]) -> PartitionSpec:
    axis = split_axis(mesh, shape)
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, FSDP)


def shardings_of(mesh: Mesh, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: NamedSharding(mesh, spec_of(mesh, leaf.shape)), tree)


def abstract(mesh: Mesh, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec_of(mesh, shape)))
        for name, shape in shapes.items()
    }


def abstract_scalar(mesh: Mesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(mesh, PartitionSpec()))


def bytes_on_each(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def place(mesh: Mesh, tree: Any) -> Any:
    """Copies host arrays to the mesh. The copy matters: a step overwrites its inputs."""

    def put(leaf: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: np.array(leaf[index]))

    return jax.tree.map(put, tree, shardings_of(mesh, tree))


def place_rows(mesh: Mesh, rows: Any) -> Any:
    return jax.make_array_from_process_local_data(NamedSharding(mesh, ALL_DEVICES), rows)
