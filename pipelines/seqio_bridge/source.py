"""A prepared dataset as a `seqio.DataSource`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from pipelines.dataset import Dataset, Example, open_dataset
from pipelines.dataset.manifest import SPLITS

TEXT = tf.TensorSpec([], tf.string)
_READ_AT_ONCE = 256


class DatasetSource(seqio.DataSource):
    """Gives `targets`, the text, and for a dataset of users `user`, their hash in hexadecimal.

    It goes through our own reader, which checks each example and reaches every store that the trainer does.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__([name for name in SPLITS if dataset.split(name).examples])
        self._dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self._dataset.path)

    def _numbers(self, split: str) -> Sequence[int]:
        """The examples to read."""
        return range(self._dataset.split(split).examples)

    def _features(self) -> dict[str, tf.TensorSpec]:
        """Each is one value, or a list of texts."""
        return {"targets": TEXT}

    def _row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        """The example's features, or None to pass over it."""
        return {"targets": example.text}

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def num_input_examples(self, split: str) -> int:
        return len(self._numbers(str(split)))

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        split = str(split)
        data, wanted = self._dataset.split(split), self._numbers(split)
        index, shards = (shard_info.index, shard_info.num_shards) if shard_info else (0, 1)
        mine = wanted[len(wanted) * index // shards : len(wanted) * (index + 1) // shards]
        reads = -(-len(mine) // _READ_AT_ONCE)
        user_ends = np.cumsum(data.examples_per_user)
        specs = self._features() | ({} if self._dataset.public else {"user": TEXT})

        def read(number: int) -> list[np.ndarray]:
            # A user's examples lie together, and could fill seqio's shuffle buffer. So a read takes from all over.
            chosen = mine[number::reads] if shuffle else mine[number * _READ_AT_ONCE :][:_READ_AT_ONCE]
            users, rows = user_ends.searchsorted(chosen, "right"), []
            for place, example, user in zip(chosen, data.read_flat(chosen), users, strict=True):
                if row := self._row(split, place, example):
                    rows.append(row | {"user": data.user_id(user).hex()} if "user" in specs else row)
            return [_column([row[name] for row in rows], spec) for name, spec in specs.items()]

        def features(number: tf.Tensor) -> dict[str, tf.Tensor]:
            columns = tf.numpy_function(read, [number], [spec.dtype for spec in specs.values()], stateful=False)
            named = zip(specs.items(), columns, strict=True)
            return {name: tf.ensure_shape(column, [None, *spec.shape]) for (name, spec), column in named}

        numbers = tf.data.Dataset.range(reads)
        if shuffle:
            numbers = numbers.shuffle(max(reads, 1), seed)
        rows = numbers.map(features).unbatch()
        return rows.map(_without_padding) if any(spec.shape.rank for spec in specs.values()) else rows


def _column(values: list[Any], spec: tf.TensorSpec) -> np.ndarray:
    if not spec.shape.rank:
        return np.array(values, spec.dtype.as_numpy_dtype)
    width = max(map(len, values), default=0)
    return np.array([texts + [""] * (width - len(texts)) for texts in values], object).reshape(len(values), width)


def _without_padding(row: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {name: tf.boolean_mask(value, value != "") if value.shape.rank else value for name, value in row.items()}


def _reopen(kind: type[DatasetSource], path: str) -> DatasetSource:
    return kind(open_dataset(path))
