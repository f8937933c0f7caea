"""`usertune evaluate`: the loss of a release and of its starting model on held-out data. It is not private."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.usability import evenly_spaced
from trainer.errors import TrainingError
from trainer.evaluation.held_out import HeldOut, example_limit, open_held_out
from trainer.files import PathLike
from trainer.inference.scoring import Score, mean_loss, scores_of
from trainer.models.encoded import EncodedExample

# Above this loss the perplexity would overflow, and JSON has no infinity.
_MAX_LOSS_FOR_PERPLEXITY = math.log(sys.float_info.max) - 1


def evaluate(
    path: PathLike, split: str = "validation", data: PathLike | None = None, max_examples: int | None = None
) -> dict[str, Any]:
    """Returns both models' loss and perplexity, and a classifier's accuracy. It also stores them with the run."""
    limit = example_limit(max_examples)
    held_out = open_held_out(path, split, data)
    examples, length = _examples_to_score(held_out, limit), held_out.task.length
    base_scores = scores_of(held_out.load_base(), examples, length, "Scoring the starting model")
    release_scores = scores_of(held_out.release, examples, length, "Scoring the release")
    result: dict[str, Any] = {}
    for prefix, scores in (("", release_scores), ("base_", base_scores)):
        loss = mean_loss(scores)
        result[f"{prefix}loss"] = loss
        result[f"{prefix}perplexity"] = math.exp(min(loss, _MAX_LOSS_FOR_PERPLEXITY))
        if held_out.task.kind == "classification":
            result[f"{prefix}accuracy"] = _accuracy(scores, examples)
    result |= {
        "split": split,
        "examples": len(examples),
        "examples_in_split": held_out.split.examples,
        "tokens": sum(score.targets for score in release_scores),
    }
    held_out.save("evaluation", result)
    return result


def loss_of(path: PathLike, split: str, max_examples: int | None, of_base: bool = False) -> float:
    """Returns the loss that `evaluate` finds for the release, or for the starting model. It stores nothing."""
    held_out = open_held_out(path, split, None)
    model = held_out.load_base() if of_base else held_out.release
    examples = _examples_to_score(held_out, example_limit(max_examples))
    return mean_loss(scores_of(model, examples, held_out.task.length, "Scoring"))


def _accuracy(scores: Sequence[Score], examples: Sequence[EncodedExample]) -> float:
    """Returns the percentage of examples whose label, which is their last token, the model predicts."""
    is_right = [score.last_prediction == example.tokens[-1] for score, example in zip(scores, examples, strict=True)]
    return 100 * float(np.mean(is_right))


def _examples_to_score(held_out: HeldOut, limit: int) -> list[EncodedExample]:
    """Returns the first window of each of up to `limit` examples, evenly spaced over the split."""
    task, split = held_out.task, held_out.split
    numbers = evenly_spaced(split.examples, limit)
    examples = task.first_windows(split.stream(numbers))
    if not examples:
        raise TrainingError(f"None of these {len(numbers)} examples has {task.NEEDS}. Raise --max-examples.")
    return examples
