"""Turns what two models make of held-out examples into scores, each with its standard error over users.

One user's examples are alike, so they are less evidence than as many users would be. Each score is therefore a function
of totals over users, and its standard error comes from leaving out one user at a time (the jackknife).
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.inference.scoring import Score, macro_f1
from trainer.models.encoded import EncodedExample

# Above this loss the perplexity would overflow, and JSON has no infinity.
_MAX_LOSS_FOR_PERPLEXITY = math.log(sys.float_info.max) - 1

# Quantities by name. Either each has a first axis of users, or they are totals over users, perhaps many sets of them.
Totals = Mapping[str, np.ndarray]
Statistic = Callable[[Totals], np.ndarray]


class Scored(NamedTuple):
    """Some examples, who wrote each, and their scores under the release and under its starting model."""

    examples: Sequence[EncodedExample]
    users: np.ndarray  # numbered from 0, with no gaps
    release: Sequence[Score]
    base: Sequence[Score]

    def by_user(self, values: Any) -> np.ndarray:
        """Returns the total of each user's values, given one value, or one row of them, for each example."""
        values = np.asarray(values, np.float64)
        totals = np.zeros((self.users.max() + 1, *values.shape[1:]))
        np.add.at(totals, self.users, values)
        return totals

    def by_prefix(self) -> dict[str, Sequence[Score]]:
        """Returns each model's scores, by the prefix of its fields in a result."""
        return {"": self.release, "base_": self.base}


def language_scores(scored: Scored, vocabulary_size: int) -> dict[str, Any]:
    """Returns the losses of both models, and that of a model which knows only how common each token is."""
    totals, statistics = _loss_statistics(scored)
    totals["unigram_loss"] = _unigram_losses(scored, vocabulary_size)
    statistics["unigram_loss"] = _ratio("unigram_loss", "targets")
    statistics["gain_over_unigram"] = _difference(statistics["unigram_loss"], statistics["loss"])
    return _with_standard_errors(totals, statistics)


def classifier_scores(scored: Scored, labels: Sequence[str]) -> dict[str, Any]:
    """Returns both models' losses and accuracies, what always giving one label would score, and each label's recall."""
    totals, statistics = _loss_statistics(scored)
    one_hot = np.eye(len(labels))
    truth_NxK = one_hot[[example.tokens[-1] for example in scored.examples]]
    totals["true"] = scored.by_user(truth_NxK)
    for prefix, scores in scored.by_prefix().items():
        predicted_NxK = one_hot[[score.last_prediction for score in scores]]
        totals[f"{prefix}predicted"] = scored.by_user(predicted_NxK)
        totals[f"{prefix}right"] = right_UxK = scored.by_user(predicted_NxK * truth_NxK)
        totals[f"{prefix}percent_right"] = 100 * right_UxK.sum(axis=1)
        totals[f"{prefix}user_accuracy"] = totals[f"{prefix}percent_right"] / totals["targets"]
        statistics[f"{prefix}accuracy"] = _ratio(f"{prefix}percent_right", "targets")
        statistics[f"{prefix}user_mean_accuracy"] = _ratio(f"{prefix}user_accuracy", "users")
        statistics[f"{prefix}macro_f1"] = _macro_f1_of(prefix)
    majority = int(truth_NxK.sum(axis=0).argmax())
    totals["percent_majority"] = 100 * totals["true"][:, majority]
    statistics["majority_accuracy"] = _ratio("percent_majority", "targets")
    statistics["accuracy_gain"] = _difference(statistics["accuracy"], statistics["base_accuracy"])
    statistics["gain_over_majority"] = _difference(statistics["accuracy"], statistics["majority_accuracy"])

    result = _with_standard_errors(totals, statistics)
    recalls = {}
    for number, label in enumerate(labels):
        label_totals = {"percent": 100 * totals["right"][:, number], "true": totals["true"][:, number]}
        recalls[label] = _jackknife(label_totals, _ratio("percent", "true"))
    result["standard_errors"]["recall"] = {label: error for label, (_, error) in recalls.items()}
    confusion_KxK = truth_NxK.T @ one_hot[[score.last_prediction for score in scored.release]]
    return result | {
        "labels": list(labels),
        "majority_label": labels[majority],
        "recall": {label: recall for label, (recall, _) in recalls.items()},
        "confusion": confusion_KxK.astype(int).tolist(),
    }


def _macro_f1_of(prefix: str) -> Statistic:
    return lambda totals: macro_f1(totals[f"{prefix}right"], totals["true"], totals[f"{prefix}predicted"])


def _loss_statistics(scored: Scored) -> tuple[dict[str, np.ndarray], dict[str, Statistic]]:
    """Returns each user's totals, and the scores that all tasks have."""
    targets_U = scored.by_user([score.targets for score in scored.release])
    totals = {"targets": targets_U, "users": np.ones(len(targets_U))}
    statistics: dict[str, Statistic] = {}
    for prefix, scores in scored.by_prefix().items():
        totals[f"{prefix}loss"] = scored.by_user([score.loss for score in scores])
        totals[f"{prefix}user_loss"] = totals[f"{prefix}loss"] / targets_U
        statistics[f"{prefix}loss"] = _ratio(f"{prefix}loss", "targets")
        statistics[f"{prefix}perplexity"] = _perplexity_of(statistics[f"{prefix}loss"])
        statistics[f"{prefix}user_mean_loss"] = _ratio(f"{prefix}user_loss", "users")
    statistics["loss_gain"] = _difference(statistics["base_loss"], statistics["loss"])
    statistics["user_mean_loss_gain"] = _difference(statistics["base_user_mean_loss"], statistics["user_mean_loss"])
    return totals, statistics


def _unigram_losses(scored: Scored, vocabulary_size: int) -> np.ndarray:
    """Returns each user's total loss under the frequencies of the other users' tokens, with Witten-Bell smoothing."""
    targets = [example.tokens[1:][example.target_mask] for example in scored.examples]
    tokens = np.concatenate(targets)
    owners = np.repeat(scored.users, [len(example_targets) for example_targets in targets])
    _, pair_numbers, pair_counts = np.unique(owners * vocabulary_size + tokens, return_inverse=True, return_counts=True)
    counts = np.bincount(tokens)
    others_uses = counts[tokens] - pair_counts[pair_numbers]
    others_total = len(tokens) - np.bincount(owners)[owners]
    distinct = np.count_nonzero(counts)
    return np.bincount(owners, -np.log((others_uses + distinct / vocabulary_size) / (others_total + distinct)))


def _ratio(numerator: str, denominator: str) -> Statistic:
    return lambda totals: totals[numerator] / totals[denominator]


def _difference(first: Statistic, second: Statistic) -> Statistic:
    return lambda totals: first(totals) - second(totals)


def _perplexity_of(loss: Statistic) -> Statistic:
    return lambda totals: np.exp(np.minimum(loss(totals), _MAX_LOSS_FOR_PERPLEXITY))


def _with_standard_errors(by_user: Totals, statistics: Mapping[str, Statistic]) -> dict[str, Any]:
    estimates = {name: _jackknife(by_user, statistic) for name, statistic in statistics.items()}
    values = {name: value for name, (value, _) in estimates.items()}
    errors = {name: error for name, (_, error) in estimates.items()}
    return values | {"standard_errors": errors, "users": len(by_user["users"])}


def _jackknife(by_user: Totals, statistic: Statistic) -> tuple[float | None, float | None]:
    """Returns the statistic and its standard error. Either is None if too few users give it a value."""
    totals = {name: values.sum(axis=0) for name, values in by_user.items()}
    with np.errstate(all="ignore"):
        value = float(statistic(totals))
        without_each_U = statistic({name: totals[name] - values for name, values in by_user.items()})
        error = math.sqrt((len(without_each_U) - 1) * np.var(without_each_U))
    return (value if math.isfinite(value) else None), (error if math.isfinite(error) else None)
