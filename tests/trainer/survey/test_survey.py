"""The private survey: its mechanisms, and that it gives each the ε and the sensitivity that it charges for."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from accounting import epsilon_of_queries
from pipelines.dataset import open_dataset
from tests import tiny
from tests.trainer.harness import Harness
from trainer.privacy.queries import noisy_statistics, survey
from trainer.privacy.secret import Secret
from trainer.survey import norms


def assert_drawn_from(samples, chances):
    observed = np.bincount(samples, minlength=len(chances))
    assert stats.chisquare(observed, len(samples) * np.array(chances) / sum(chances)).pvalue > 0.001


@pytest.mark.parametrize(("sensitivity", "epsilon"), [(1, 0.7), (4, 2.5), (1, 1.5)])
def test_a_counts_noise_is_discrete_laplace(sensitivity, epsilon):
    stream, law = Secret.from_seed(0).stream("test"), stats.dlaplace(epsilon / sensitivity)
    noise = np.array([noisy_statistics.noisy_count(100, sensitivity, epsilon, stream) - 100 for _ in range(4000)])
    assert_drawn_from(np.clip(noise, -3, 3) + 3, [law.cdf(-3), *law.pmf(range(-2, 3)), law.sf(2)])


def test_a_median_follows_the_exponential_mechanism():
    values, stream = np.array([1, 2, 2, 2, 3, 5, 5]), Secret.from_seed(0).stream("test")
    chances = [np.exp(-0.6 * max((values < cell).sum(), (values > cell).sum())) for cell in range(7)]
    assert_drawn_from([noisy_statistics.noisy_median(values, 7, 0.6, stream) for _ in range(3000)], chances)


@pytest.mark.parametrize("seed", range(20))
def test_a_newcomer_changes_no_medians_chance_by_more_than_exp_epsilon(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 9, rng.integers(0, 12))

    def log_chances(values):
        return -noisy_statistics.median_imbalances(values, 9) - np.log(
            np.exp(-noisy_statistics.median_imbalances(values, 9)).sum()
        )

    assert all(np.abs(log_chances(np.append(values, new)) - log_chances(values)).max() <= 1 for new in range(9))


def test_each_answer_is_noised_as_charged_and_nothing_else_leaves(data, monkeypatch):
    split, asked, sampled = open_dataset(data).split("train"), [], []
    replies = iter([200, 2, 500, 640, 608])

    def ask(*question):
        asked.append(question[:-1])
        return next(replies)

    def norms_of(users):
        sampled.extend(users)
        return np.full((2, len(users)), np.nan)

    monkeypatch.setattr(survey, "noisy_count", ask)
    monkeypatch.setattr(survey, "noisy_median", ask)
    facts, queries = survey.measure_privately(split, norms_of, [1, 2], 100, 0.8, Secret.from_seed(0))
    assert dataclasses.astuple(facts) == (200, 4, 500, {1: 2.0, 2: 1.0})
    assert 0.7999 < epsilon_of_queries(queries) <= 0.8
    users, median, pooled, *medians = asked
    assert users == (60, 1, queries[0].epsilon)
    assert (len(median[0]), median[2]) == (60, queries[1].epsilon)
    assert pooled == (np.minimum(split.examples_per_user, 4).sum(), 4, queries[2].epsilon)
    assert [len(cells) for cells, *_ in medians] == [len(set(sampled))] * 2
    assert sum(epsilon for *_, epsilon in medians) <= queries[3].epsilon
    # The rate comes from the noisy count.
    assert queries[3].rate == 0.5
    assert 15 < len(sampled) < 45


@pytest.mark.parametrize(("users", "doubtful"), [(3000, False), (30, True)])
def test_with_enough_users_the_answers_are_near_the_truth_and_otherwise_it_says_so(tmp_path, users, doubtful):
    people = {str(user): ["x"] * (1, 4, 4, 30)[user % 4] for user in range(users)}
    split = open_dataset(tiny.write_users(tmp_path / "data", people)).split("train")

    def norms_of(users):
        return np.outer([3, 2], np.random.default_rng(0).lognormal(0, 0.2, len(users)))

    facts, queries = survey.measure_privately(split, norms_of, [1, 2], 128, 0.8, Secret.from_seed(0))
    assert bool(survey.doubtful_answers(facts, queries)) == doubtful
    if not doubtful:
        assert (facts.users, facts.median_examples, facts.pooled) == pytest.approx((3000, 4, 9750), rel=0.02)
        assert facts.norms == pytest.approx({1: 3, 2: 2}, rel=0.1)


def test_the_norms_are_a_plain_loops(config):
    harness = Harness(config, "privacy.group_size=6")
    units = sorted(harness.draw(), key=len)
    units = units[:2] + units[-2:]
    expected = [np.linalg.norm(gradient) for gradient in harness.reference_gradients(units)]
    np.testing.assert_allclose(norms.unit_norms(harness.job, units, 6), expected, rtol=1e-3)


def test_a_users_groups_are_nested_and_their_own(config, monkeypatch):
    job = Harness(config).job
    split = job.dataset.split("train")
    monkeypatch.setattr(
        norms,
        "unit_norms",
        lambda _, units, __: [sum(example.tokens.sum() for example in unit) * 10 + len(unit) for unit in units],
    )
    everyone, some = (norms.user_norms(job, split, users, [1, 4], Secret.from_seed(0)) for users in (range(60), [7, 9]))
    np.testing.assert_array_equal(everyone[:, [7, 9]], some)
    np.testing.assert_array_equal(everyone % 10, np.minimum([[1], [4]], split.examples_per_user))
    assert np.all(everyone[1] >= everyone[0])
