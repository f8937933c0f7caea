"""Reads and writes safetensors files a tensor at a time, on a disk or in a bucket.

The safetensors library can do neither in a bucket, and needs all the tensors in memory to write a file. A file is the
length of its header in 8 bytes, a JSON header with each tensor's dtype, shape and offsets, and then the tensors.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter
from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.models.lazy_tensor import LazyTensor, Tensor, pieces

_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
}
_LENGTH_BYTES = 8
_METADATA_KEY = "__metadata__"


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: Annotated[tuple[NonNegativeInt, ...], Field(min_length=2, max_length=2)]


class _TensorReader:
    """Reads one tensor. Every read gives the same values as the first, or raises.

    So a hash that was taken of the values still holds when they are read again, hours later, for the release.
    """

    def __init__(self, file: UPath, name: str, entry: _Entry, header_end: int) -> None:
        self._file = file
        self._name = name
        self._entry = entry
        self._start, self._end = (header_end + offset for offset in entry.data_offsets)
        self._first_hash: bytes | None = None

    def __call__(self) -> np.ndarray:
        try:
            content = self._file.fs.cat_file(self._file.path, self._start, self._end) if self._size else b""
        except FileNotFoundError:
            content = b""
        content_hash = hashlib.sha256(content).digest()
        if len(content) != self._size or self._first_hash not in (None, content_hash):
            raise TrainingError(
                f"{self._file} has been changed or removed while in use. Restore it, and repeat the command."
            )
        values = np.frombuffer(content, _DTYPES[self._entry.dtype]).reshape(self._entry.shape)
        if not self._first_hash and not all(np.isfinite(piece).all() for piece in pieces(values, np.float32)):
            raise TrainingError(f"{self._file}: the weight {self._name} is not finite. Start from another model.")
        self._first_hash = content_hash
        return values

    @property
    def _size(self) -> int:
        return self._end - self._start


def open_tensors(file: UPath) -> dict[str, LazyTensor]:
    """Returns a file's floating-point tensors by name. It reads only the header."""
    file.fs.invalidate_cache()
    try:
        entries, header_end = _read_header(file)
    except ValueError:
        raise TrainingError(f"{file} is missing or damaged. Save the model again, in the safetensors format.") from None
    return {
        name: LazyTensor(entry.shape, _DTYPES[entry.dtype], _TensorReader(file, name, entry, header_end))
        for name, entry in entries.items()
        if entry.dtype in _DTYPES
    }


def _read_header(file: UPath) -> tuple[dict[str, _Entry], int]:
    """Returns the header's entries and where it ends. It raises ValueError unless they describe the whole file."""
    size = file.fs.size(file.path) if is_file(file) else 0
    if size <= _LENGTH_BYTES:
        raise ValueError("there is no header")
    header_end = _LENGTH_BYTES + int.from_bytes(file.fs.cat_file(file.path, 0, _LENGTH_BYTES), "little")
    if not _LENGTH_BYTES < header_end <= size:
        raise ValueError("the header's length is wrong")
    header = TypeAdapter(dict[str, object]).validate_json(file.fs.cat_file(file.path, _LENGTH_BYTES, header_end))
    entries = {name: _Entry.model_validate(entry) for name, entry in header.items() if name != _METADATA_KEY}
    position = 0
    for entry in sorted(entries.values(), key=lambda entry: entry.data_offsets):
        start, end = entry.data_offsets
        fits_shape = entry.dtype not in _DTYPES or end - start == math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize
        if start != position or not fits_shape:
            raise ValueError("a tensor's offsets are wrong")
        position = end
    if header_end + position != size:
        raise ValueError("the file's length is wrong")
    return entries, header_end


def write_tensors(path: UPath, tensors: Mapping[str, Tensor], dtype: str = "float32") -> None:
    """Writes the tensors in `dtype`, marked as PyTorch's so that transformers and PEFT load them.

    The bytes are those that the safetensors library would write. A release is known by their hash, which must come
    out the same when a later version of usertune writes it again.
    """
    (code,) = (code for code, known in _DTYPES.items() if known.name == dtype)
    header: dict[str, object] = {_METADATA_KEY: {"format": "pt"}}
    start = 0
    for name in sorted(tensors):
        end = start + math.prod(tensors[name].shape) * _DTYPES[code].itemsize
        header[name] = {"dtype": code, "shape": tensors[name].shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        for name in sorted(tensors):
            for piece in pieces(tensors[name], _DTYPES[code]):
                file.write(piece.tobytes())
