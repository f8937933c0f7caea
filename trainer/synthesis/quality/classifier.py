"""Trains a simple classifier on a source, and tests it on real held-out users. Its settings are the same for all.

Shapes in names: R replicates, N held-out texts, K labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from trainer.inference.scoring import macro_f1
from trainer.synthesis.quality.bootstrap import Replicated, redraws_of
from trainer.synthesis.quality.texts import ComparedText, words_of

_MAX_FEATURES = 100_000
_HALVES = 10


class LabellingScores(NamedTuple):
    """How well the held-out texts were labelled, in percent. Macro-F1 is the mean over the labels that they have."""

    accuracy: Replicated
    macro_f1: Replicated


def predict_labels(training: Sequence[ComparedText], texts: Sequence[ComparedText]) -> np.ndarray:
    """Returns the label numbers that a logistic regression on TF-IDF features gives the texts."""
    labels = [text.label_number for text in training]
    if len(set(labels)) == 1 or not any(words_of(text.text) for text in training):
        return np.full(len(texts), np.bincount(labels).argmax())
    features = TfidfVectorizer(
        tokenizer=words_of, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True, max_features=_MAX_FEATURES
    )
    classifier = make_pipeline(features, LogisticRegression(class_weight="balanced", max_iter=1000))
    return classifier.fit([text.text for text in training], labels).predict([text.text for text in texts])


class LabellingTest:
    """The held-out texts, with one set of redraws of their users. So the scores of any two sources are paired."""

    def __init__(self, held_out: Sequence[ComparedText], label_count: int, rng: np.random.Generator) -> None:
        self._held_out, self._rng = held_out, rng
        self._one_hot_KxK = np.eye(label_count)
        self._truth_NxK = self._one_hot_KxK[[text.label_number for text in held_out]]
        self._weights_RxN = redraws_of([text.writer for text in held_out], rng)
        self.commonest_label = int(self._truth_NxK.sum(axis=0).argmax())

    def score_answers(self, label_numbers_N: np.ndarray) -> LabellingScores:
        """Returns the scores of one answer for each held-out text."""
        answers_NxK = self._one_hot_KxK[label_numbers_N]
        true_RxK, given_RxK = self._weights_RxN @ self._truth_NxK, self._weights_RxN @ answers_NxK
        right_RxK = self._weights_RxN @ (answers_NxK * self._truth_NxK)
        return LabellingScores(
            Replicated(100 * right_RxK.sum(axis=1) / true_RxK.sum(axis=1)),
            Replicated(macro_f1(right_RxK, true_RxK, given_RxK * (true_RxK > 0))),
        )

    def score_commonest_label(self) -> LabellingScores:
        """Returns the scores of always giving the label that most held-out texts have."""
        return self.score_answers(np.full(len(self._held_out), self.commonest_label))

    def score_source(self, source: Sequence[ComparedText]) -> LabellingScores:
        """Returns the scores of a classifier that is trained on the source."""
        return self.score_answers(predict_labels(source, self._held_out))

    def luck_of_the_draw(self, source: Sequence[ComparedText]) -> float:
        """Returns the standard deviation that macro-F1 has from which texts the source happens to hold.

        Redrawing the held-out users does not show it. Scores from random halves of a sample vary about as much as
        scores from new samples of the full size would.
        """
        halves = (self._rng.permutation(len(source))[: (len(source) + 1) // 2] for _ in range(_HALVES))
        scores = [self.score_source([source[place] for place in half]).macro_f1.values_R[0] for half in halves]
        return float(np.std(scores, ddof=1))
