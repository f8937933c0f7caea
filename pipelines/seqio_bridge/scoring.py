"""Scores a model's predictions with the metrics of the dataset's seqio Task. Only `score` imports TensorFlow."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pipelines.dataset import DataError, Dataset, Split, open_dataset
from pipelines.dataset.paths import PathLike
from pipelines.seqio_bridge.prompts import references

if TYPE_CHECKING:
    import seqio

_MODULES = ("tensorflow", "seqio", "t5", "babel", "gin", "rouge_score", "sacrebleu", "sklearn")

_Target = tuple[str, dict[str, Any]]  # as a Task's postprocessor takes it: the text, and its example


def require_scoring() -> None:
    """Quick, so that a missing package can be found before the decoding and not after it."""
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise DataError(
            f"The tasks' metrics need {', '.join(missing)}. Run `make install-tasks`, or install the extra "
            "usertune[seqio] and then `pip install --no-deps t5==0.9.4`."
        )


def score(
    dataset: PathLike, split: str, kind: Literal["classification", "chat"], predictions: Mapping[int, str]
) -> dict[str, float]:
    """`accuracy` for classification, or `bleu`, `rouge1`, `rouge2` and `rougeLsum` for chats, all from 0 to 100.

    `predictions` maps flat example numbers, of all the split or a part, to a label's name or a response. A chat's
    prompt takes one prediction, and its references are the responses of all the split's examples with that prompt.
    """
    require_scoring()
    if kind not in ("classification", "chat"):
        raise DataError(f"There is no kind of task {kind!r}. Choose classification or chat.")
    opened, numbers = open_dataset(dataset), sorted(predictions)
    data, where = opened.split(split), f"the split {split} of {opened.path}"
    if not numbers:
        raise DataError(f"There are no predictions to score for {where}. Choose a split that has examples.")
    if stray := [number for number in numbers if not 0 <= number < data.examples]:
        raise DataError(f"There is no example {stray[0]} among the {data.examples:,} in {where}. Check the split.")
    expected = (_responses if kind == "chat" else _labels)(data, numbers, where)

    task, targets, outputs = _task(opened, kind), [], []
    for number, (target, example) in zip(numbers, expected, strict=True):
        targets.append(task.postprocess_fn(target, example=example, is_target=True))
        outputs.append(task.postprocess_fn(predictions[number], example=example, is_target=False))
    results = [metric(targets, outputs) for metric in task.predict_metric_fns]
    return {name: float(value) for result in results for name, value in result.items()}


def _labels(data: Split, numbers: Sequence[int], where: str) -> list[_Target]:
    labels = [example.label or "" for example in data.read_flat(numbers)]
    if "" in labels:
        raise DataError(f"Example {numbers[labels.index('')]} in {where} has no label. Prepare it with --label-field.")
    return [(label, {}) for label in labels]


def _responses(data: Split, numbers: Sequence[int], where: str) -> list[_Target]:
    groups = {number: responses for responses in references(data).values() for number in responses}
    answered: dict[int, int] = {}  # by the prompt's first example
    for number in numbers:
        if number not in groups:
            raise DataError(f"Example {number} in {where} has no assistant's turn to compare with. Leave it out.")
        if (other := answered.setdefault(min(groups[number]), number)) != number:
            raise DataError(f"Examples {other} and {number} in {where} have one prompt. Give one prediction for it.")
    return [(groups[number][number], {"answers": list(groups[number].values())}) for number in numbers]


def _task(dataset: Dataset, kind: str) -> "seqio.Task":
    if "tensorflow" not in sys.modules:  # otherwise its devices are the caller's business
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf

        # Not by CUDA_VISIBLE_DEVICES, which would hide the GPUs from JAX too.
        tf.config.set_visible_devices([], "GPU")
    import seqio

    from pipelines.seqio_bridge.task_definitions import task_arguments

    # The metrics work on text, so any vocabulary will do.
    return seqio.Task("scoring", **task_arguments(dataset, kind, seqio.ByteVocabulary()))
