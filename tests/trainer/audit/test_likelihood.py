"""The gradient canaries' scores, against the density of the whole run written out in full."""

import itertools

import numpy as np
import pytest
from scipy import linalg, special, stats

from accounting import Mechanism, best_coefficients
from trainer.audit import likelihood

STEPS = 5
PLAIN = {"method": "uls", "rate": 0.3, "divisor": 9, "group_size": 2, "noise_multiplier": 0.8, "steps": STEPS}
MECHANISMS = {
    "uls": Mechanism(**PLAIN),
    "els": Mechanism(**PLAIN | {"method": "els"}),
    "schedule": Mechanism(**PLAIN, noise_schedule=(2, 0.5)),
    "adaptive": Mechanism(**PLAIN, count_noise=0.5),
    "bands": Mechanism(**PLAIN, band_coefficients=best_coefficients(3, STEPS)),
    "els with bands": Mechanism(**PLAIN | {"method": "els"}, band_coefficients=best_coefficients(2, STEPS)),
}
each_mechanism = pytest.mark.parametrize("mechanism", MECHANISMS.values(), ids=MECHANISMS)


def noise_covariance(mechanism, share):
    first_column = np.r_[mechanism.band_coefficients or [1], np.zeros(STEPS - mechanism.bands)]
    mixing = np.linalg.inv(np.tril(linalg.toeplitz(first_column)))
    return mixing @ np.diag([(share * mechanism.sum_noise(step)) ** 2 for step in range(STEPS)]) @ mixing.T


@each_mechanism
@pytest.mark.parametrize("share", [1, 0.5])
def test_the_score_is_the_ratio_over_every_turn_and_every_way_to_be_drawn(mechanism, share):
    sums_TxC = np.random.default_rng(0).normal(0.3, 1, (STEPS, 6))
    noise = stats.multivariate_normal(cov=noise_covariance(mechanism, share))
    terms = []
    for turn in range(mechanism.bands):
        own_steps = range(turn, STEPS, mechanism.bands)
        for counts in itertools.product(range(mechanism.units_per_user + 1), repeat=len(own_steps)):
            drawn = np.zeros(STEPS)
            drawn[own_steps] = counts
            chance = stats.binom.pmf(counts, mechanism.units_per_user, 0.3 * mechanism.bands).prod() / mechanism.bands
            terms.append(np.log(chance) + noise.logpdf(sums_TxC.T - drawn))
    expected = special.logsumexp(terms, axis=0) - noise.logpdf(sums_TxC.T)
    assert likelihood.log_likelihood_ratios(sums_TxC, mechanism, share) == pytest.approx(expected)


@each_mechanism
def test_simulated_sums_have_the_mechanisms_mean_and_noise_which_is_measured(mechanism):
    included = np.arange(40_000) % 2 == 1
    sums_TxC = likelihood.simulated_sums(mechanism, included, 0.5, np.random.default_rng(0))
    assert sums_TxC[:, included].mean(axis=1) == pytest.approx([0.3 * mechanism.units_per_user] * STEPS, abs=0.03)
    covariance = noise_covariance(mechanism, 0.5)
    assert np.cov(sums_TxC[:, ~included]) == pytest.approx(covariance, abs=0.04 * covariance.max())
    assert likelihood.measured_noise_share(sums_TxC[:, ~included], mechanism) == pytest.approx(0.5, rel=0.01)


def test_a_trainer_with_no_noise_still_gets_finite_scores():
    scores = likelihood.log_likelihood_ratios(np.eye(STEPS, STEPS + 1), MECHANISMS["uls"], noise_share=0)
    assert np.isfinite(scores).all() and list(scores > 0) == [True] * STEPS + [False]
