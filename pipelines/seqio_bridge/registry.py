"""Hands prepared datasets and fitted vocabularies to seqio. Importing this module does not import TensorFlow."""

import importlib.util
import os
from typing import TYPE_CHECKING, Literal

from upath import UPath

from pipelines.dataset import DataError, Dataset, open_dataset
from pipelines.dataset.example import feature_names_in_schema
from pipelines.dataset.paths import PathLike
from pipelines.seqio_bridge.scoring import require_scoring

if TYPE_CHECKING:
    import seqio

_TASK_KINDS = ("text", "classification", "chat")


def seqio_vocabulary(folder: PathLike) -> "seqio.Vocabulary":
    """Returns the vocabulary that `usertune vocab` wrote to `folder`. It gives the same ids as in training."""
    _require_seqio()
    from pipelines.seqio_bridge.vocabulary import WordPieceVocabulary

    return WordPieceVocabulary(folder)


def seqio_task(
    name: str,
    dataset: PathLike,
    vocabulary: "PathLike | seqio.Vocabulary",
    *,
    kind: Literal["text", "classification", "chat"] | None = None,
) -> "seqio.Task":
    """Registers a prepared dataset as the seqio Task `name`, and returns it. Each output feature is tokens, then EOS.

    For plain text, `targets` is the text. For classification and chats there are `inputs`, `targets` and metrics.
    By default `kind` is classification if every example has a label, else chat if every example is one, else text.
    `vocabulary` is a folder that `usertune vocab` wrote, or any seqio vocabulary. A Task shuffles and adds no noise,
    so training on it carries no privacy guarantee.
    """
    _require_seqio()
    opened_dataset = open_dataset(dataset)
    task_kind = kind if kind else _infer_task_kind(opened_dataset)
    if task_kind not in _TASK_KINDS:
        raise DataError(f"There is no kind of task {kind!r}. Choose one of {', '.join(_TASK_KINDS)}.")
    if task_kind != "text":
        require_scoring()
    import seqio

    from pipelines.seqio_bridge.source import DatasetSource

    if isinstance(vocabulary, str | os.PathLike | UPath):
        vocabulary = seqio_vocabulary(vocabulary)
    if task_kind != "text":
        from pipelines.seqio_bridge.task_definitions import make_task_arguments

        return seqio.TaskRegistry.add(name, **make_task_arguments(opened_dataset, task_kind, vocabulary))
    return seqio.TaskRegistry.add(
        name,
        source=DatasetSource(opened_dataset),
        output_features={"targets": seqio.Feature(vocabulary)},
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
    )


def _infer_task_kind(dataset: Dataset) -> str:
    schema = (UPath(dataset.path) / dataset.manifest.features.name).read_bytes()
    in_every_example = feature_names_in_schema(schema)
    if "label" in in_every_example:
        return "classification"
    if "messages" in in_every_example:
        return "chat"
    return "text"


def _require_seqio() -> None:
    if importlib.util.find_spec("seqio") is None:
        raise DataError("seqio is not installed. Install the extra usertune[seqio].")
