"""Labelled datasets and chats as seqio data sources."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pipelines.dataset import Dataset, Example
from pipelines.dataset.example import PAIR_FIELD
from pipelines.seqio_bridge.prompts import Prompt, exchange, prompt_text, references
from pipelines.seqio_bridge.source import TEXT, DatasetSource
from pipelines.sources.task.glue import GLUE

_NUMBER = tf.TensorSpec([], tf.int32)


def _texts(example: Example) -> tuple[str, str]:
    return example.text, (example.fields or {}).get(PAIR_FIELD, "")


class LabelSource(DatasetSource):
    """Gives the text, or the pair, as `inputs` and the label as `targets`."""

    def _features(self) -> dict[str, tf.TensorSpec]:
        return {"inputs": TEXT, "targets": TEXT}

    def _row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        inputs = "\n\n".join(filter(None, _texts(example)))
        return {"inputs": inputs, "targets": example.label} if example.label else None


class GlueSource(DatasetSource):
    """Gives the features of TFDS's GLUE, which t5's preprocessor expects."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._glue = GLUE[dataset.manifest.job.settings["task"]]

    def _features(self) -> dict[str, tf.TensorSpec]:
        return dict.fromkeys(self._glue.features, TEXT) | {"label": _NUMBER, "idx": _NUMBER}

    def _row(self, split: str, number: int, example: Example) -> dict[str, Any]:
        sentences = dict(zip(self._glue.features, _texts(example), strict=False))
        return {**sentences, "label": self._glue.labels.index(example.label), "idx": number}


class ChatSource(DatasetSource):
    """Gives the prompt as `inputs`, a response as `targets`, and the references as `answers`.

    A held-out split has a row for each distinct prompt, since the metrics must count a prompt once.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._held_out: dict[str, dict[Prompt, dict[int, str]]] = {}

    def _references(self, split: str) -> dict[Prompt, dict[int, str]]:
        if split not in self._held_out:
            self._held_out[split] = references(self._dataset.split(split))
        return self._held_out[split]

    def _numbers(self, split: str) -> Sequence[int]:
        if split == "train":
            return super()._numbers(split)
        return [min(responses) for responses in self._references(split).values()]

    def _features(self) -> dict[str, tf.TensorSpec]:
        return {"inputs": TEXT, "targets": TEXT, "answers": tf.TensorSpec([None], tf.string)}

    def _row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        if not (pair := exchange(example)):
            return None
        answers = [pair.response] if split == "train" else list(self._references(split)[pair.prompt].values())
        return {"inputs": prompt_text(pair.prompt), "targets": pair.response, "answers": answers}
