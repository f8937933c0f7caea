"""Scores a run on held-out users while it trains: exactly for its private log, and with noise for its release."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accounting import Mechanism
from trainer.data.usability import evenly_spaced
from trainer.errors import TrainingError
from trainer.inference.scoring import Score, Scorer, macro_f1, mean_loss
from trainer.models.encoded import EncodedExample
from trainer.models.network import Network, Weights
from trainer.models.storage import Model
from trainer.privacy.queries.private_score import noised_total
from trainer.privacy.secret import Secret
from trainer.runs.statement import PrivateScore
from trainer.training.job import Job

# In nats per token. A user whose loss changes by more counts as if it had changed by this much.
MAX_LOSS_GAIN = 1.0
# A score is left out if the noised number of users is below this many times its noise.
_MIN_USERS_OVER_NOISE = 5


class ValidationLoss:
    """The exact loss on some validation examples. It is as sensitive as the data, and must decide nothing."""

    def __init__(self, job: Job) -> None:
        split = job.dataset.split("validation")
        numbers = evenly_spaced(split.examples, job.config.execution.validation_examples)
        self._job = job
        self._examples = job.task.first_windows(split.stream(numbers))
        self._scorer: Scorer | None = None
        if not self._examples:
            raise TrainingError(
                f"{job.config.data} has no validation examples to score. Remove `execution.validation_steps`."
            )

    def __call__(self, trained: Weights) -> float | None:
        """Returns the loss under these trained weights, or None if it is not finite."""
        model = self._job.tuned_model(trained)
        self._scorer = self._scorer or Scorer(Network(model.architecture), self._job.task.length)
        loss = mean_loss(list(self._scorer(self._scorer.place(model.weights), self._examples)))
        return loss if math.isfinite(loss) else None


def private_score(job: Job, model: Model, mechanism: Mechanism, secret: Secret) -> PrivateScore:
    """Returns the release's noised score on held-out users, each of whom counts equally."""
    settings, task = job.config.privacy.score, job.task
    assert settings, "only such a run has a charge for its score"
    split = job.dataset.split(settings.split)
    tuned = _UserScorer(model, task.length)

    def windows_of(user: int, examples: Sequence[int]) -> list[EncodedExample]:
        return task.first_windows(split.stream_user(user, examples))

    if task.kind == "classification":
        count = len(task.labels)

        def confusion_shares(user: int, examples: Sequence[int]) -> np.ndarray:
            windows, shares_KxK = windows_of(user, examples), np.zeros((count, count))
            for window, score in zip(windows, tuned(windows), strict=True):
                shares_KxK[window.tokens[-1], score.last_prediction] += 1 / len(windows)
            return shares_KxK.ravel()

        total = noised_total(split, confusion_shares, count**2, mechanism, secret)
        figures = _classifier_figures(total.reshape(count, count), mechanism.noise_multiplier)
    else:
        base = _UserScorer(job.base, task.length)

        def gain_and_presence(user: int, examples: Sequence[int]) -> np.ndarray:
            windows = windows_of(user, examples)
            if not windows:
                return np.zeros(2)
            gain = (mean_loss(base(windows)) - mean_loss(tuned(windows))) / MAX_LOSS_GAIN
            return np.array([np.clip(np.nan_to_num(gain, nan=-1), -1, 1), 1]) / math.sqrt(2)

        gain, users = math.sqrt(2) * noised_total(split, gain_and_presence, 2, mechanism, secret)
        figures = _language_figures(gain, users, math.sqrt(2) * mechanism.noise_multiplier)
    return PrivateScore(split=settings.split, **figures)


def users_needed(mechanism: Mechanism, label_count: int | None) -> int:
    """Returns how many held-out users it takes for a score to be left out less than once in a thousand times."""
    noise_of_count = mechanism.noise_multiplier * (label_count or math.sqrt(2))
    return math.ceil((_MIN_USERS_OVER_NOISE + 3.1) * noise_of_count / mechanism.rate)


class _UserScorer:
    """Scores one user's examples at a time. Beside another user's, their rounding would differ."""

    def __init__(self, model: Model, length: int) -> None:
        self._scorer = Scorer(Network(model.architecture), length)
        self._weights = self._scorer.place(model.weights)

    def __call__(self, examples: Sequence[EncodedExample]) -> list[Score]:
        return list(self._scorer(self._weights, examples))


def _language_figures(total_gain: float, users: float, noise: float) -> dict[str, Any]:
    """Returns the mean gain, and how far the noise moves it, from a noised total and a noised count."""
    if users < _MIN_USERS_OVER_NOISE * noise:
        return {}
    gain = total_gain / users
    return {
        "users": round(users),
        "loss_gain": MAX_LOSS_GAIN * gain,
        "noise": MAX_LOSS_GAIN * noise * math.hypot(1, gain) / users,
    }


def _classifier_figures(confusion_KxK: np.ndarray, noise: float) -> dict[str, Any]:
    """Returns the accuracy and its baseline, and how far the noise moves it, from a noised confusion matrix."""
    count, users = len(confusion_KxK), float(confusion_KxK.sum())
    if users < _MIN_USERS_OVER_NOISE * noise * count:
        return {}
    accuracy = float(np.clip(np.trace(confusion_KxK) / users, 0, 1))
    accuracy_noise = noise * math.sqrt(count * (1 - accuracy) ** 2 + (count**2 - count) * accuracy**2) / users
    floored_KxK = np.maximum(confusion_KxK, 0)
    return {
        "users": round(users),
        "accuracy": 100 * accuracy,
        "majority_accuracy": 100 * min(1.0, float(confusion_KxK.sum(axis=1).max()) / users),
        "macro_f1": float(macro_f1(np.diag(floored_KxK), floored_KxK.sum(axis=1), floored_KxK.sum(axis=0))),
        "noise": 100 * accuracy_noise,
    }
