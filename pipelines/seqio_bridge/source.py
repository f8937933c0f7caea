"""A prepared dataset as a `seqio.DataSource`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from pipelines.dataset import Dataset, Example, open_dataset
from pipelines.dataset.manifest import SPLITS

TEXT_SPEC = tf.TensorSpec([], tf.string)
_EXAMPLES_PER_READ = 256


class DatasetSource(seqio.DataSource):
    """A source whose rows hold `targets`, the text, and for a dataset of users `user`, their hash in hexadecimal.

    It reads through `pipelines.dataset`, which checks each example and reaches every store that the trainer does.
    Subclasses give other rows by overriding `_example_numbers`, `_feature_specs` and `_make_row`.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__([name for name in SPLITS if dataset.split(name).examples])
        self._dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the class and the dataset's path. Unpickling opens the dataset again."""
        return _reopen, (type(self), self._dataset.path)

    def _example_numbers(self, split: str) -> Sequence[int]:
        """Returns the numbers of the split's examples to read."""
        return range(self._dataset.split(split).examples)

    def _feature_specs(self) -> dict[str, tf.TensorSpec]:
        """Returns the spec of each feature of a row, besides `user`. A feature is one value, or a list of texts."""
        return {"targets": TEXT_SPEC}

    def _make_row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        """Returns the example's features, or None to skip it."""
        return {"targets": example.text}

    @property
    def supports_arbitrary_sharding(self) -> bool:
        """True, since `get_dataset` can divide a split into any number of shards."""
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        """Returns the split's name as its only shard, since seqio need not know about the files."""
        return [split]

    def num_input_examples(self, split: str) -> int:
        """Returns how many of the split's examples are read, including any that `_make_row` skips."""
        return len(self._example_numbers(str(split)))

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        """Returns the rows of a split, or of the shard of it that `shard_info` names."""
        split = str(split)
        opened_split = self._dataset.split(split)
        numbers = _take_shard(self._example_numbers(split), shard_info)
        read_count = -(-len(numbers) // _EXAMPLES_PER_READ)  # rounded up
        user_ends = np.cumsum(opened_split.examples_per_user)
        has_users = not self._dataset.public
        specs = self._feature_specs()
        if has_users:
            specs = specs | {"user": TEXT_SPEC}

        def read_columns(read_number: int) -> list[np.ndarray]:
            """Reads one batch of examples, and returns an array for each feature."""
            if shuffle:
                # A user's examples are stored together, and could fill seqio's shuffle buffer. So a read takes
                # examples from all over the shard.
                batch = numbers[read_number::read_count]
            else:
                start = read_number * _EXAMPLES_PER_READ
                batch = numbers[start : start + _EXAMPLES_PER_READ]
            users = user_ends.searchsorted(batch, "right")
            rows = []
            for number, example, user in zip(batch, opened_split.read_flat(batch), users, strict=True):
                if row := self._make_row(split, number, example):
                    if has_users:
                        row["user"] = opened_split.user_id(user).hex()
                    rows.append(row)
            return [_make_column([row[name] for row in rows], spec) for name, spec in specs.items()]

        def read_tensors(read_number: tf.Tensor) -> dict[str, tf.Tensor]:
            dtypes = [spec.dtype for spec in specs.values()]
            columns = tf.numpy_function(read_columns, [read_number], dtypes, stateful=False)
            return {
                name: tf.ensure_shape(column, [None, *spec.shape])
                for (name, spec), column in zip(specs.items(), columns, strict=True)
            }

        read_numbers = tf.data.Dataset.range(read_count)
        if shuffle:
            read_numbers = read_numbers.shuffle(max(read_count, 1), seed)
        rows = read_numbers.map(read_tensors).unbatch()
        has_lists = any(spec.shape.rank for spec in specs.values())
        return rows.map(_remove_padding) if has_lists else rows


def _take_shard(numbers: Sequence[int], shard_info: seqio.ShardInfo | None) -> Sequence[int]:
    """Returns the shard's consecutive share of the numbers, or all of them if there is no shard."""
    if not shard_info:
        return numbers
    start = len(numbers) * shard_info.index // shard_info.num_shards
    end = len(numbers) * (shard_info.index + 1) // shard_info.num_shards
    return numbers[start:end]


def _make_column(values: list[Any], spec: tf.TensorSpec) -> np.ndarray:
    """Returns one feature of a batch of rows as an array. Lists of texts are padded with "" to the same length."""
    if not spec.shape.rank:
        return np.array(values, spec.dtype.as_numpy_dtype)
    width = max(map(len, values), default=0)
    padded = [texts + [""] * (width - len(texts)) for texts in values]
    return np.array(padded, object).reshape(len(values), width)


def _remove_padding(row: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Returns the row without the "" that `_make_column` added to its lists."""
    return {name: tf.boolean_mask(value, value != "") if value.shape.rank else value for name, value in row.items()}


def _reopen(source_class: type[DatasetSource], path: str) -> DatasetSource:
    return source_class(open_dataset(path))
