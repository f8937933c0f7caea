"""`usertune evaluate`: scores a release and its starting model on held-out data. It is not private."""

import itertools
import logging
from typing import Any

import numpy as np

from trainer.data.tasks import pick_first
from trainer.data.usability import evenly_spaced
from trainer.errors import TrainingError
from trainer.evaluation.held_out import HeldOut, example_limit, open_held_out
from trainer.evaluation.scores import Scored, classifier_scores, language_scores
from trainer.evaluation.verdict import judge_classifier, judge_language_model, with_length_caveat
from trainer.files import PathLike
from trainer.inference.scoring import Score, mean_loss, scores_of
from trainer.models.encoded import EncodedExample

log = logging.getLogger("usertune")


def evaluate(
    path: PathLike, split: str = "validation", data: PathLike | None = None, max_examples: int | None = None
) -> dict[str, Any]:
    """Returns both models' scores, and the verdict on the release. It also stores them with the run."""
    limit = example_limit(max_examples)
    held_out = open_held_out(path, split, data)
    task = held_out.task
    examples, users = _examples_to_score(held_out, limit)
    base_scores = _scores_of_base(held_out, examples)
    release_scores = scores_of(held_out.release, examples, task.length, "Scoring the release")
    scored = Scored(examples, users, release_scores, base_scores)
    if task.kind == "classification":
        result = classifier_scores(scored, task.labels)
        result |= judge_classifier(result)._asdict()
    else:
        result = language_scores(scored, held_out.release.architecture.vocab_size)
        result |= {"sequence_length": task.length, "share_cut": _share_cut(held_out, limit)}
        result |= with_length_caveat(judge_language_model(result), task.length, result["share_cut"])._asdict()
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
    examples, _ = _examples_to_score(held_out, example_limit(max_examples))
    return mean_loss(scores_of(model, examples, held_out.task.length, "Scoring"))


def _scores_of_base(held_out: HeldOut, examples: list[EncodedExample]) -> list[Score]:
    base = held_out.load_base()
    log.info("Compiling, and scoring both models on %s examples.", f"{len(examples):,}")
    return scores_of(base, examples, held_out.task.length, "Scoring the starting model")


def _share_cut(held_out: HeldOut, limit: int) -> float:
    """Returns the share of the scored examples that do not fit in one window."""
    task, split = held_out.task, held_out.split
    tokens = np.array(task.token_counts(split.stream(np.array(evenly_spaced(split.examples, limit)))))
    # An example's last token is a target alone, and takes no place in the window.
    return float(np.mean(tokens[~np.isnan(tokens)] - 1 > task.length))


def _examples_to_score(held_out: HeldOut, limit: int) -> tuple[list[EncodedExample], np.ndarray]:
    """Returns the first window of each of up to `limit` examples, evenly spaced over the split, and their users.

    The users are numbered anew from 0. In a public corpus each document counts as one.
    """
    task, split = held_out.task, held_out.split
    numbers = np.array(evenly_spaced(split.examples, limit))
    windows = task.windows(split.stream(numbers), itertools.repeat(pick_first))
    examples = [window for window in windows if window is not None]
    if not examples:
        raise TrainingError(f"None of these {len(numbers)} examples has {task.NEEDS}. Raise --max-examples.")
    numbers = numbers[[window is not None for window in windows]]
    owners = np.searchsorted(np.cumsum(split.examples_per_user), numbers, side="right") if split.users else numbers
    return examples, np.unique(owners, return_inverse=True)[1]
