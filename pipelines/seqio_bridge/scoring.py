"""Scores a model's predictions with the metrics of the dataset's seqio Task. Only `score` imports TensorFlow."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pipelines.dataset import DataError, Dataset, Split, open_dataset
from pipelines.dataset.paths import PathLike
from pipelines.seqio_bridge.prompts import collect_references

if TYPE_CHECKING:
    import seqio

_REQUIRED_MODULES = ("tensorflow", "seqio", "t5", "babel", "gin", "rouge_score", "sacrebleu", "sklearn")

_ScoringTarget = tuple[str, dict[str, Any]]  # what a Task's postprocessor takes: the right answer, and its example


def require_scoring() -> None:
    """Raises DataError if a package that the metrics need is missing.

    It imports none of them, so it is quick enough to call before the slow decoding of predictions.
    """
    missing = [name for name in _REQUIRED_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise DataError(
            f"The tasks' metrics need {', '.join(missing)}. Run `make install-tasks`, or install the extra "
            "usertune[seqio] and then `pip install --no-deps t5==0.9.4`."
        )


def score(
    dataset: PathLike, split: str, kind: Literal["classification", "chat"], predictions: Mapping[int, str]
) -> dict[str, float]:
    """Returns `accuracy` for classification, or `bleu`, `rouge1`, `rouge2` and `rougeLsum` for chats, from 0 to 100.

    `predictions` maps example numbers, as `Split.read_flat` takes them, to a label's name or a response. It may cover
    only part of the split. A chat's prompt takes one prediction, and its references are the responses of all the
    split's examples with that prompt.
    """
    require_scoring()
    if kind not in ("classification", "chat"):
        raise DataError(f"There is no kind of task {kind!r}. Choose classification or chat.")
    opened_dataset = open_dataset(dataset)
    numbers = sorted(predictions)
    opened_split = opened_dataset.split(split)
    where = f"the split {split} of {opened_dataset.path}"
    _check_example_numbers(numbers, opened_split.examples, where)
    read_targets = _read_responses if kind == "chat" else _read_labels
    raw_targets = read_targets(opened_split, numbers, where)

    task = _make_task(opened_dataset, kind)
    targets = []
    outputs = []
    for number, (target, example) in zip(numbers, raw_targets, strict=True):
        targets.append(task.postprocess_fn(target, example=example, is_target=True))
        outputs.append(task.postprocess_fn(predictions[number], example=example, is_target=False))
    scores = {}
    for metric in task.predict_metric_fns:
        for name, value in metric(targets, outputs).items():
            scores[name] = float(value)
    return scores


def _check_example_numbers(numbers: Sequence[int], example_count: int, where: str) -> None:
    if not numbers:
        raise DataError(f"There are no predictions to score for {where}. Choose a split that has examples.")
    for number in numbers:
        if not 0 <= number < example_count:
            raise DataError(f"There is no example {number} among the {example_count:,} in {where}. Check the split.")


def _read_labels(split: Split, numbers: Sequence[int], where: str) -> list[_ScoringTarget]:
    """Returns the label of each of these examples. `where` names the split, for messages."""
    targets: list[_ScoringTarget] = []
    for number, example in zip(numbers, split.read_flat(numbers), strict=True):
        if not example.label:
            raise DataError(f"Example {number} in {where} has no label. Prepare it with --label-field.")
        targets.append((example.label, {}))
    return targets


def _read_responses(split: Split, numbers: Sequence[int], where: str) -> list[_ScoringTarget]:
    """Returns the response of each of these examples, with all the responses to its prompt as `answers`."""
    responses_by_example: dict[int, dict[int, str]] = {}
    for responses in collect_references(split).values():
        responses_by_example.update(dict.fromkeys(responses, responses))

    targets: list[_ScoringTarget] = []
    predicted_example_by_prompt: dict[int, int] = {}  # a prompt is known by the number of its first example
    for number in numbers:
        if number not in responses_by_example:
            raise DataError(f"Example {number} in {where} has no assistant's turn to compare with. Leave it out.")
        responses = responses_by_example[number]
        earlier = predicted_example_by_prompt.setdefault(min(responses), number)
        if earlier != number:
            raise DataError(f"Examples {earlier} and {number} in {where} have one prompt. Give one prediction for it.")
        targets.append((responses[number], {"answers": list(responses.values())}))
    return targets


def _make_task(dataset: Dataset, kind: str) -> "seqio.Task":
    """Returns the dataset's Task, without registering it."""
    # Keep TensorFlow off the GPUs. If the caller has imported it already, its devices are the caller's business.
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf

        # Setting CUDA_VISIBLE_DEVICES instead would hide the GPUs from JAX too.
        tf.config.set_visible_devices([], "GPU")
    import seqio

    from pipelines.seqio_bridge.task_definitions import make_task_arguments

    # The metrics work on text, so any vocabulary will do.
    return seqio.Task("scoring", **make_task_arguments(dataset, kind, seqio.ByteVocabulary()))
