"""Reads prepared datasets, whose format docs/reference/dataset-format.md describes. Start with `open_dataset`.

This package imports neither Beam nor TensorFlow, so a training host can use it.
"""

from pipelines.dataset.errors import DataError
from pipelines.dataset.example import PAIR_FIELD, Example, Message, ToolCall
from pipelines.dataset.manifest import EXAMPLE_UNIT
from pipelines.dataset.reader import Dataset, open_dataset
from pipelines.dataset.split import Split, UserExamples
from pipelines.dataset.wire import field_header, tfrecord

__all__ = [
    "EXAMPLE_UNIT",
    "PAIR_FIELD",
    "DataError",
    "Dataset",
    "Example",
    "Message",
    "Split",
    "ToolCall",
    "UserExamples",
    "field_header",
    "open_dataset",
    "tfrecord",
]
