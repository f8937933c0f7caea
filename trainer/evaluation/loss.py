"""Scores a release and its starting model on held-out data. The scores are not private."""

import math
import sys
from typing import Any

import numpy as np

from trainer.data.tasks import spread
from trainer.errors import TrainingError
from trainer.evaluation.held_out import HeldOut, limit_from, open_held_out
from trainer.files import PathLike
from trainer.inference.scoring import mean_loss, scores_of

_EXAMPLES_AT_ONCE = 1024


def evaluate(
    path: PathLike, split: str = "validation", data: PathLike | None = None, max_examples: int | None = None
) -> dict[str, Any]:
    limit = limit_from(max_examples)
    held_out = open_held_out(path, split, data)
    examples, length = _openings(held_out, limit), held_out.task.length
    before = scores_of(held_out.base(), examples, length, "Scoring the starting model")
    after = scores_of(held_out.release, examples, length, "Scoring the release")
    result: dict[str, Any] = {}
    for prefix, scores in (("", after), ("base_", before)):
        result[f"{prefix}loss"] = loss = mean_loss(scores)
        result[f"{prefix}perplexity"] = math.exp(min(loss, math.log(sys.float_info.max) - 1))
        if held_out.release.architecture.labels:
            right = [score.last_guess == example[-1] for score, example in zip(scores, examples, strict=True)]
            result[f"{prefix}accuracy"] = 100 * float(np.mean(right))
    result |= {"split": split, "examples": len(examples), "examples_in_split": held_out.split.examples}
    result |= {"tokens": sum(score.targets for score in after)}
    held_out.keep("evaluation", result)
    return result


def loss_of(path: PathLike, split: str, max_examples: int | None, of_base: bool = False) -> float:
    """What `evaluate` finds for one of the two models."""
    held_out = open_held_out(path, split, None)
    model, examples = held_out.base() if of_base else held_out.release, _openings(held_out, limit_from(max_examples))
    return mean_loss(scores_of(model, examples, held_out.task.length, "Scoring"))


def _openings(held_out: HeldOut, limit: int) -> list[np.ndarray]:
    """The first window of each of up to `limit` examples, evenly spread over the split."""
    task, numbers, examples = held_out.task, spread(held_out.split.examples, limit), []
    for start in range(0, len(numbers), _EXAMPLES_AT_ONCE):
        encoded = task.encode(held_out.split.read_flat(numbers[start : start + _EXAMPLES_AT_ONCE]))
        examples += [task.window(tokens) for tokens in encoded if len(tokens)]
    if not examples:
        raise TrainingError(f"None of these {len(numbers)} examples has {task.NEEDS}. Raise --max-examples.")
    return examples
