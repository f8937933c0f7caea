"""Labelled datasets and chats as seqio data sources."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pipelines.dataset import Dataset, Example
from pipelines.dataset.example import PAIR_FIELD
from pipelines.seqio_bridge.prompts import Prompt, collect_references, find_last_exchange, render_prompt
from pipelines.seqio_bridge.source import TEXT_SPEC, DatasetSource
from pipelines.sources.task.glue import GLUE

_INTEGER_SPEC = tf.TensorSpec([], tf.int32)


def _text_pair(example: Example) -> tuple[str, str]:
    """Returns the example's text and the second text of its pair, which is "" if it has none."""
    second_text = example.fields.get(PAIR_FIELD, "") if example.fields else ""
    return example.text, second_text


class LabelSource(DatasetSource):
    """A source whose `inputs` is the text or the pair of texts, and `targets` the label. It skips unlabelled ones."""

    def _feature_specs(self) -> dict[str, tf.TensorSpec]:
        return {"inputs": TEXT_SPEC, "targets": TEXT_SPEC}

    def _make_row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        if not example.label:
            return None
        inputs = "\n\n".join(text for text in _text_pair(example) if text)
        return {"inputs": inputs, "targets": example.label}


class GlueSource(DatasetSource):
    """A source with the features of GLUE in TensorFlow Datasets, which t5's preprocessor expects."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._glue_task = GLUE[dataset.manifest.job.settings["task"]]

    def _feature_specs(self) -> dict[str, tf.TensorSpec]:
        return dict.fromkeys(self._glue_task.features, TEXT_SPEC) | {"label": _INTEGER_SPEC, "idx": _INTEGER_SPEC}

    def _make_row(self, split: str, number: int, example: Example) -> dict[str, Any]:
        # Not strict, since a task may have one sentence and not a pair.
        sentences = dict(zip(self._glue_task.features, _text_pair(example), strict=False))
        return {**sentences, "label": self._glue_task.labels.index(example.label), "idx": number}


class ChatSource(DatasetSource):
    """A source whose `inputs` is a chat's prompt, `targets` a response, and `answers` the references.

    The train split has a row for each chat, with its own response as the only reference. A held-out split has a row for
    each distinct prompt, with all the responses to it, since the metrics must count a prompt once.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._references_by_split: dict[str, dict[Prompt, dict[int, str]]] = {}

    def _references(self, split: str) -> dict[Prompt, dict[int, str]]:
        """Returns each prompt's responses in a held-out split, which is read on the first call only."""
        if split not in self._references_by_split:
            self._references_by_split[split] = collect_references(self._dataset.split(split))
        return self._references_by_split[split]

    def _example_numbers(self, split: str) -> Sequence[int]:
        if split == "train":
            return super()._example_numbers(split)
        return [min(responses) for responses in self._references(split).values()]  # each prompt's first example

    def _feature_specs(self) -> dict[str, tf.TensorSpec]:
        return {"inputs": TEXT_SPEC, "targets": TEXT_SPEC, "answers": tf.TensorSpec([None], tf.string)}

    def _make_row(self, split: str, number: int, example: Example) -> dict[str, Any] | None:
        exchange = find_last_exchange(example)
        if exchange is None:
            return None
        answers = [exchange.response] if split == "train" else list(self._references(split)[exchange.prompt].values())
        return {"inputs": render_prompt(exchange.prompt), "targets": exchange.response, "answers": answers}
