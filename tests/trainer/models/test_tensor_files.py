"""Safetensors files that are read and written a tensor at a time, beside the library's own."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from upath import UPath

from trainer.errors import TrainingError
from trainer.models import lazy_tensor
from trainer.models.storage.tensor_files import open_tensors, write_tensors

RNG = np.random.default_rng(0)
TENSORS = {
    name: RNG.standard_normal(shape, np.float32)
    for name, shape in {"h.10.weight": (7, 5), "h.2.weight": (3, 11), "bias": (5,), "Z": (1, 1)}.items()
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lazy_tensor, "_PIECE_SIZE", 4)


@pytest.fixture
def file(tmp_path):
    write_tensors(UPath(tmp_path / "file"), TENSORS)
    return UPath(tmp_path / "file")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_bytes_are_the_librarys_and_read_back_in_their_dtype(tmp_path, dtype):
    rounded = {name: torch.tensor(values).to(getattr(torch, dtype)) for name, values in TENSORS.items()}
    column_major = {name: np.asfortranarray(values) for name, values in TENSORS.items()}
    write_tensors(UPath(tmp_path / "ours"), column_major, dtype)
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(rounded, metadata={"format": "pt"})

    safetensors.torch.save_file(rounded | {"ids": torch.arange(3)}, tmp_path / "theirs")
    opened = open_tensors(UPath(tmp_path / "theirs"))
    assert opened.keys() == TENSORS.keys()
    for name, tensor in opened.items():
        assert np.asarray(tensor).dtype == tensor.dtype == jnp.dtype(dtype)
        np.testing.assert_array_equal(np.asarray(tensor, np.float32), rounded[name].float())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content + b"x",
        lambda content: b"",
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
        lambda content: content.replace(b"[7,5]", b"[7,6]"),
        lambda content: content.replace(b"[0,4]", b"[4,8]"),
        lambda content: content.replace(b'"shape"', b'"shope"'),
        lambda content: content.replace(b"{", b"[", 1),
    ],
)
def test_a_damaged_file_is_refused_when_it_is_opened(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(TrainingError, match="missing or damaged"):
        open_tensors(file)


@pytest.mark.parametrize(
    "change", [lambda file: file.write_bytes(file.read_bytes()[:-4] + bytes(4)), lambda file: file.unlink()]
)
def test_a_tensor_gives_the_values_that_it_first_gave_or_none(file, change):
    tensor, content = open_tensors(file)["h.2.weight"], file.read_bytes()
    first = np.asarray(tensor)
    change(file)
    with pytest.raises(TrainingError, match="changed or removed while in use"):
        np.asarray(tensor)
    file.write_bytes(content)
    np.testing.assert_array_equal(tensor, first)


def test_a_weight_that_is_not_finite_is_refused_whenever_it_is_read(file):
    write_tensors(file, {"weight": np.array([*range(9), np.inf])}, "bfloat16")
    tensor = open_tensors(file)["weight"]
    for _ in range(2):
        with pytest.raises(TrainingError, match="weight is not finite"):
            np.asarray(tensor)
