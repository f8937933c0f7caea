"""The energy distance between two sets of embeddings (Székely and Rizzo). It is 0 only for equal distributions.

Its square is twice the mean distance between the sets, less the mean distance within each. Unlike the Fréchet
distance, that can be estimated without bias from few texts, and from sets of any two sizes. Texts whose labels have
other shares than the real ones are farther from them, however good each text is.

Shapes in names: R replicates, N and M texts, B texts of a block, D the width of an embedding.
"""

from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from trainer.synthesis.quality.bootstrap import Replicated

_TEXTS_IN_A_BLOCK = 512


class EmbeddedTexts(NamedTuple):
    """Some texts' vectors, who wrote each, and how often each counts in each replicate of the bootstrap."""

    vectors_NxD: np.ndarray
    writers_N: np.ndarray
    weights_RxN: np.ndarray


def energy_distance(first: EmbeddedTexts, second: EmbeddedTexts) -> Replicated:
    """Returns the distance in each replicate. It has no value unless each set has two writers or more."""
    shared = min(len(first.weights_RxN), len(second.weights_RxN))
    first, second = (texts._replace(weights_RxN=texts.weights_RxN[:shared]) for texts in (first, second))
    squared_R = 2 * _mean_distance(first, second) - _mean_distance(first) - _mean_distance(second)
    # For equal distributions, chance makes the estimate negative half of the time.
    return Replicated(np.sqrt(np.maximum(squared_R, 0)))


def _mean_distance(texts: EmbeddedTexts, others: EmbeddedTexts | None = None) -> np.ndarray:
    """Returns the mean distance from the texts to the others, or else between any two of them by different writers."""
    vectors_MxD, writers_M, weights_RxM = others or texts
    total_R, pairs_R = np.zeros((2, len(weights_RxM)))
    for start in range(0, len(texts.writers_N), _TEXTS_IN_A_BLOCK):
        block = slice(start, start + _TEXTS_IN_A_BLOCK)
        distances_BxM = euclidean_distances(texts.vectors_NxD[block].astype(float), vectors_MxD.astype(float))
        counts_BxM = np.ones_like(distances_BxM) if others else 1.0 * (texts.writers_N[block, None] != writers_M)
        weights_RxB = texts.weights_RxN[:, block]
        total_R += (weights_RxB * (weights_RxM @ (distances_BxM * counts_BxM).T)).sum(axis=1)
        pairs_R += (weights_RxB * (weights_RxM @ counts_BxM.T)).sum(axis=1)
    return np.divide(total_R, pairs_R, out=np.full_like(total_R, np.nan), where=pairs_R > 0)
