"""The users' votes on synthetic texts: their sensitivity, their noise and their cost."""

import dataclasses
import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from pipelines.dataset import open_dataset
from tests import tiny
from trainer.inference.embedding import Embedder
from trainer.privacy.queries import votes
from trainer.privacy.queries.votes import ABSTAINS, noised_histogram, voting_mechanism
from trainer.privacy.secret import Secret
from trainer.synthesis.resampling import Clusters

MECHANISM = voting_mechanism(2, 1.0, 1.0, 1e-6)
# The votes are rounded to a grid that follows the noise.
NEARLY_EXACT = dataclasses.replace(MECHANISM, noise_multiplier=1e-9)


def by_length(examples):
    return np.array([len(example.text.split()) % 5 - 1 for example in examples], int)


def histogram(folder, users, bins_of, size, step=0, mechanism=NEARLY_EXACT):
    split = open_dataset(tiny.write_users(folder, users)).split("train")
    return noised_histogram(split, bins_of, size, mechanism, step, Secret.from_seed(0))


def test_the_votes_are_those_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(votes, "_USERS_AT_ONCE", 7)
    people = {user: texts[:8] for user, texts in tiny.people(40).items()}
    expected = np.zeros(4)
    for texts in people.values():
        own = np.array([sum(len(text.split()) % 5 - 1 == bin for text in texts) for bin in range(4)])
        expected += own / max(1, math.hypot(*own))
    noise = histogram(tmp_path / "nobody", people, lambda examples: np.full(len(examples), ABSTAINS), 4)
    np.testing.assert_allclose(histogram(tmp_path / "all", people, by_length, 4) - noise, expected, atol=1e-9)


def test_no_user_moves_the_votes_on_real_clusters_by_more_than_one(tmp_path, monkeypatch):
    monkeypatch.setattr(votes, "_USERS_AT_ONCE", 5)
    (tmp_path / "bert").mkdir()
    embed = Embedder(str(tiny.write_base(tmp_path / "bert", "bert")))
    people = tiny.people(12) | {"prolific": [f"w1 w2 w3 {' w4' * (number % 3)}" for number in range(300)]}
    clusters = Clusters(embed([texts[0] for texts in tiny.people(6, seed=5).values()]), np.zeros(6, int), np.zeros(0))

    def nearest(examples):
        return clusters.nearest(embed([example.text for example in examples]), np.zeros(len(examples), int))

    everyone = histogram(tmp_path / "everyone", people, nearest, 6)
    for user in people:
        others = {name: texts for name, texts in people.items() if name != user}
        assert np.linalg.norm(everyone - histogram(tmp_path / user, others, nearest, 6)) == pytest.approx(1)


def test_a_text_with_no_finite_vector_or_no_cluster_of_its_label_abstains():
    clusters = Clusters(np.eye(2, dtype=np.float32), np.array([0, 1]), np.zeros(0))
    vectors = np.array([[np.nan, 0], [0, 1], [0, 1], [0, 1], [1, 0]], np.float32)
    assert clusters.nearest(vectors, np.array([0, 0, 2, ABSTAINS, 1])).tolist() == [ABSTAINS, 0, ABSTAINS, ABSTAINS, 1]


def test_each_histogram_has_gaussian_noise_of_its_own_and_of_the_size_that_the_epsilon_needs(tmp_path):
    assert MECHANISM.noise_multiplier == pytest.approx(2**0.5 * dp_accounting.get_sigma_gaussian(1, 1e-6), rel=2e-3)
    first, second = (
        histogram(tmp_path / str(step), {"a": ["w1"]}, by_length, 5000, step, MECHANISM) for step in (0, 1)
    )
    assert all(stats.kstest(noise / MECHANISM.noise_multiplier, "norm").pvalue > 0.001 for noise in (first, second))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    with pytest.raises(AssertionError, match="paid for"):
        histogram(tmp_path / "third", {"a": ["w1"]}, by_length, 4, step=2)


def test_users_vote_at_the_mechanisms_rate(tmp_path):
    mechanism = dataclasses.replace(MECHANISM, rate=0.25, noise_multiplier=1e-3)
    (count,) = histogram(tmp_path / "a", {str(user): ["w1"] for user in range(4000)}, by_length, 1, 0, mechanism)
    assert stats.binomtest(round(count), 4000, 0.25).pvalue > 0.001
