import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from trainer.audit import statistics


@pytest.mark.parametrize(("canaries", "delta", "bound"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)])
def test_the_one_run_bound_has_the_reference_values(canaries, delta, bound):
    assert statistics.one_run_bound(canaries, 100, 75, delta) == pytest.approx(bound, abs=1e-3)


def test_chance_guessing_proves_nothing_and_perfect_guessing_little():
    assert [statistics.one_run_bound(1000, 100, right, 1e-6) for right in (0, 50, 58)] == [0, 0, 0]
    assert statistics.one_run_bound(100, 100, 100, 0) == pytest.approx(np.log(100 / 3), abs=0.02)


def test_randomised_response_is_seldom_refuted_and_nearly_matched():
    """Its guesses are right with probability e^ε / (1 + e^ε), which is as often as ε allows."""
    rights = np.random.default_rng(0).binomial(500, np.e / (1 + np.e), 400)
    bound_of = {right: statistics.one_run_bound(500, 500, right, 0) for right in set(rights)}
    bounds = np.array([bound_of[right] for right in rights])
    assert np.mean(bounds > 1) < 0.07
    assert np.median(bounds) > 0.8


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_is_scikit_learns_with_ties_too(seed):
    rng = np.random.default_rng(seed)
    members, outsiders = rng.normal(0.7, 1, 150).round(1), rng.normal(0, 1, 320).round(1)
    truth, scores = np.r_[np.ones(150), np.zeros(320)], np.r_[members, outsiders]
    curve, (false, true, _) = (
        statistics.roc(members, outsiders),
        metrics.roc_curve(truth, scores, drop_intermediate=False),
    )
    assert curve.area == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert curve.true_positive_rate(0.01) == pytest.approx(true[false <= 0.01].max())


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_the_interval_covers_the_true_area_as_often_as_it_says(shift):
    rng, true = np.random.default_rng(0), stats.norm.cdf(shift / np.sqrt(2))
    areas = [statistics.roc(rng.normal(shift, 1, 60), rng.normal(0, 1, 40)).area for _ in range(400)]
    low, high = np.transpose([statistics.area_interval(area, 60, 40) for area in areas])
    assert np.mean((low <= true) & (true <= high)) > 0.92
    assert np.mean(high - low) < 2.5 * 1.96 * np.std(areas) + 0.04


def test_a_perfect_attack_on_few_users_leaves_doubt():
    low, high = statistics.area_interval(1.0, 10, 10)
    assert 0.7 < low < 0.9 and high == 1
    assert statistics.area_interval(0.0, 10, 10) == pytest.approx((0, 1 - low))
