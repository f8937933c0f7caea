"""Clusters the samples, and chooses among them by the users' noisy votes. It reads no private data.

Shapes in names: N texts, K clusters, D the width of an embedding.
"""

import io
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from upath import UPath

from trainer.errors import TrainingError
from trainer.inference.embedding import Embedder
from trainer.privacy.queries.votes import ABSTAINS
from trainer.synthesis.pool import SamplePool

_VOTES_PER_CLUSTER = 180
_MIN_SAMPLES_PER_CLUSTER = 8
# The centres are found from at most about this many samples. The others join the nearest.
_MAX_SAMPLES_FOR_CENTRES = 20_000


class Clusters(NamedTuple):
    """Clusters of the samples, each of which has samples of one label only."""

    centres_KxD: np.ndarray
    label_numbers_K: np.ndarray
    # The cluster of each sample, by its number.
    of_samples_N: np.ndarray

    def nearest(self, vectors_NxD: np.ndarray, label_numbers_N: np.ndarray) -> np.ndarray:
        """Returns, for each vector, the nearest cluster that has its label, or ABSTAINS if none has."""
        distances_NxK = np.square(self.centres_KxD).sum(axis=1) - 2 * vectors_NxD @ self.centres_KxD.T
        is_candidate_NxK = (label_numbers_N[:, None] == self.label_numbers_K) & np.isfinite(distances_NxK)
        nearest_N = np.where(is_candidate_NxK, distances_NxK, np.inf).argmin(axis=1)
        return np.where(is_candidate_NxK.any(axis=1), nearest_N, ABSTAINS)

    def to_bytes(self) -> bytes:
        """Returns the content of an .npz file."""
        buffer = io.BytesIO()
        np.savez(buffer, **self._asdict())
        return buffer.getvalue()


def read_clusters(path: UPath) -> Clusters:
    """Returns the clusters in a file that holds what `Clusters.to_bytes` gave."""
    try:
        return Clusters(**np.load(io.BytesIO(path.read_bytes())))
    except (zipfile.BadZipFile, ValueError, TypeError, EOFError):
        raise TrainingError(f"{path} is damaged. Restore it, or choose a new --out.") from None


def cluster_samples(
    pool: SamplePool, label_numbers_N: np.ndarray, label_votes: np.ndarray, embed: Embedder, seed: int
) -> Clusters:
    """Returns about one cluster for every 180 of a label's noisy votes, so that counts stand out from their noise."""
    # The labels come in a random order, so the lowest numbers are a random sample.
    vectors_NxD = np.zeros((min(len(label_numbers_N), _MAX_SAMPLES_FOR_CENTRES), embed.width), np.float32)
    for batch in pool.batches():
        first = [sample for sample in batch if sample.number < len(vectors_NxD)]
        vectors_NxD[[sample.number for sample in first]] = embed([sample.text for sample in first])
    first_labels_N = label_numbers_N[: len(vectors_NxD)]

    centres, labels = [], []
    for label_number in np.unique(label_numbers_N).tolist():
        own_NxD = vectors_NxD[first_labels_N == label_number]
        wanted = round(label_votes[label_number] / _VOTES_PER_CLUSTER)
        count = max(1, min(wanted, len(np.unique(own_NxD, axis=0)) // _MIN_SAMPLES_PER_CLUSTER))
        k_means = KMeans(count, n_init=4, random_state=seed % 2**32)
        centres.append(k_means.fit(own_NxD).cluster_centers_ if count > 1 else np.zeros((1, embed.width), np.float32))
        labels += [label_number] * count

    clusters = Clusters(np.concatenate(centres), np.array(labels), np.zeros(len(label_numbers_N), np.int32))
    clusters.of_samples_N[: len(vectors_NxD)] = clusters.nearest(vectors_NxD, first_labels_N)
    for batch in pool.batches():
        if others := [sample for sample in batch if sample.number >= len(vectors_NxD)]:
            numbers = [sample.number for sample in others]
            others_NxD = embed([sample.text for sample in others])
            clusters.of_samples_N[numbers] = clusters.nearest(others_NxD, label_numbers_N[numbers])
    return clusters


def choose_samples(clusters: Clusters, votes_K: np.ndarray, counts_by_label: Sequence[int]) -> np.ndarray:
    """Returns whether each sample is kept. A label's clusters give in proportion to their votes, none twice."""
    sizes_K = np.bincount(clusters.of_samples_N, minlength=len(votes_K))
    quotas_K = np.zeros(len(votes_K), int)
    for label_number, count in enumerate(counts_by_label):
        is_own_K = clusters.label_numbers_K == label_number
        quotas_K[is_own_K] = apportion(count, votes_K[is_own_K], sizes_K[is_own_K])
    # The samples are independent, so a cluster's first ones are a random choice of them.
    is_kept_N = np.zeros(len(clusters.of_samples_N), bool)
    for cluster, quota in enumerate(quotas_K):
        is_kept_N[np.flatnonzero(clusters.of_samples_N == cluster)[:quota]] = True
    return is_kept_N


def apportion(total: int, weights: Sequence[float] | np.ndarray, limits: np.ndarray | None = None) -> np.ndarray:
    """Returns whole numbers that add up to `total`, in proportion to the weights, each within its limit.

    A weight below zero counts as zero. What a limit holds back goes to the others. If those that have room have no
    weight, they share it equally.
    """
    weights = np.maximum(np.asarray(weights, np.float64), 0)
    limits = np.full(len(weights), total) if limits is None else limits
    assert limits.sum() >= total, "the limits leave room for the total"
    counts = np.zeros(len(weights), int)
    while left := total - int(counts.sum()):
        has_room = counts < limits
        open_weights = weights * has_room if (weights * has_room).any() else has_room.astype(float)
        exact = left * (open_weights / open_weights.sum())
        more = np.floor(exact).astype(int)
        # Those with the largest remainders get one more.
        more[np.argsort(more - exact, kind="stable")[: left - more.sum()]] += 1
        counts = np.minimum(counts + more, limits)
    return counts
