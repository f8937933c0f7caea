"""Hands prepared datasets and fitted vocabularies to seqio. Importing this module does not import TensorFlow."""

import importlib.util
import os
from typing import TYPE_CHECKING, Literal

from upath import UPath

from pipelines.dataset import DataError, Dataset, open_dataset
from pipelines.dataset.example import listed_features
from pipelines.dataset.paths import PathLike
from pipelines.seqio_bridge.scoring import require_scoring

if TYPE_CHECKING:
    import seqio

_KINDS = ("text", "classification", "chat")


def seqio_vocabulary(folder: PathLike) -> "seqio.Vocabulary":
    """The vocabulary that `usertune vocab` wrote to `folder`. It gives the same ids as in training."""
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
    """Registers a prepared dataset as the Task `name`. Each of its output features is tokens and then EOS.

    For plain text, `targets` is the text. For classification and chats there are `inputs`, `targets` and metrics.
    By default `kind` is classification if every example has a label, and else chat if every example is one.
    `vocabulary` is a folder that `usertune vocab` wrote, or any seqio vocabulary. A Task shuffles, so training
    on it carries no privacy guarantee.
    """
    _require_seqio()
    opened = open_dataset(dataset)
    if (chosen := kind or _kind_of(opened)) not in _KINDS:
        raise DataError(f"There is no kind of task {kind!r}. Choose one of {', '.join(_KINDS)}.")
    if chosen != "text":
        require_scoring()
    import seqio

    from pipelines.seqio_bridge.source import DatasetSource

    if isinstance(vocabulary, str | os.PathLike | UPath):
        vocabulary = seqio_vocabulary(vocabulary)
    if chosen != "text":
        from pipelines.seqio_bridge.task_definitions import task_arguments

        return seqio.TaskRegistry.add(name, **task_arguments(opened, chosen, vocabulary))
    return seqio.TaskRegistry.add(
        name,
        source=DatasetSource(opened),
        output_features={"targets": seqio.Feature(vocabulary)},
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
    )


def _kind_of(dataset: Dataset) -> str:
    in_every_example = listed_features((UPath(dataset.path) / dataset.manifest.features.name).read_bytes())
    return "classification" if "label" in in_every_example else "chat" if "messages" in in_every_example else "text"


def _require_seqio() -> None:
    if importlib.util.find_spec("seqio") is None:
        raise DataError("seqio is not installed. Install the extra usertune[seqio].")
