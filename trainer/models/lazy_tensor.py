"""A weight that is read or computed whenever it is needed, so that a large model is never whole in the host's memory.

A model's weights are a dict whose values are NumPy arrays or `LazyTensor`s. `np.asarray` gives the values of either.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

# The entries that are converted or checked at once.
_PIECE_SIZE = 1 << 22
_CPU_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """The shape and dtype of an array, and a function that returns it. It keeps no values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)


# A JAX function that is given one sees its values. It reads all that it is given at once, which `place` avoids.
jax.tree_util.register_pytree_node(LazyTensor, lambda lazy: ([lazy.read()], None), lambda _, leaves: leaves[0])

Tensor = np.ndarray | LazyTensor


def derived(tensor: Tensor, compute: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> Tensor:
    """Returns what `compute` makes of a tensor, which has the same shape and this dtype. It is lazy if that is."""
    if isinstance(tensor, LazyTensor):
        return LazyTensor(tensor.shape, np.dtype(dtype), lambda: compute(tensor.read()))
    return compute(tensor)


def cast(tensor: Tensor, dtype: DTypeLike) -> LazyTensor:
    """Returns a tensor in another dtype. Even an array is converted only when it is read."""
    return LazyTensor(tensor.shape, np.dtype(dtype), lambda: np.asarray(tensor).astype(dtype, copy=False))


def plus(tensor: Tensor, make_update: Callable[[], np.ndarray]) -> Tensor:
    """Returns the sum of a tensor and a float32 update, in float32. The update is made only when the sum is."""
    return derived(tensor, lambda values: values.astype(np.float32, copy=False) + make_update(), np.float32)


def aligned_copy(tensor: Tensor) -> np.ndarray:
    """Returns the values, read-only, at an address where JAX on a CPU uses them in place and makes no copy."""
    values = np.asarray(tensor)
    memory = np.empty(values.nbytes + _CPU_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _CPU_ALIGNMENT
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    copy.flags.writeable = False
    return copy


def pieces(tensor: Tensor, dtype: DTypeLike) -> Iterator[np.ndarray]:
    """Yields a tensor's entries in row-major order and in `dtype`, a few million at a time."""
    entries = np.asarray(tensor).reshape(-1)
    for start in range(0, entries.size, _PIECE_SIZE):
        yield entries[start : start + _PIECE_SIZE].astype(dtype, copy=False)


def place(weights: Mapping[str, Any], put: Callable[[Any], jax.Array] = jax.device_put) -> dict[str, jax.Array]:
    """Returns the weights on the devices. `put` takes each one there before the next is read.

    The largest go first, so that their passing copies come while little else is in memory.
    """
    largest_first = sorted(weights, key=lambda name: -np.prod(weights[name].shape))
    placed = {name: put(weights[name]).block_until_ready() for name in largest_first}
    return {name: placed[name] for name in weights}
