"""Noise that changes during a run, and noise that is shared with a count."""

import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import accounting
from accounting import AccountingError, Mechanism


@pytest.mark.parametrize(("method", "units"), [("uls", 1), ("els", 2)])
def test_a_schedule_costs_what_dp_accounting_finds_for_its_segments(method, units):
    peer, counts = PLDAccountant(value_discretization_interval=5e-3), list(range(units + 1))
    for noise, steps in [(3.0, 33), (1.5, 33), (2.25, 34)]:
        chances = stats.binom.pmf(counts, units, 0.05).tolist()
        peer.compose(dp_accounting.dp_event.MixtureOfGaussiansDpEvent(noise, counts, chances), steps)
    run = {"method": method, "rate": 0.05, "group_size": 2, "steps": 100, "delta": 1e-6}
    ours = accounting.epsilon(**run, noise_multiplier=1.5, noise_schedule=[2, 1, 1.5])
    assert ours == pytest.approx(peer.get_epsilon(1e-6), rel=2e-3)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    factors=st.lists(st.floats(0.1, 10), min_size=1, max_size=8),
    steps=st.integers(8, 40),
    count_noise=st.none() | st.floats(5.01, 100),
)
def test_no_step_gets_less_noise_than_is_accounted(factors, steps, count_noise):
    mechanism = Mechanism("uls", 0.1, 1, 1, 1.0, steps, noise_schedule=factors, count_noise=count_noise)
    accounted = [segment.noise_multiplier for segment in mechanism.segments() for _ in range(segment.steps)]
    assert len(accounted) == steps
    assert [segment.noise_multiplier for segment in mechanism.segments()] == factors
    for step, noise in enumerate(accounted):
        joint = (mechanism.sum_noise(step) ** -2 + (2 * count_noise) ** -2) ** -0.5 if count_noise else noise
        assert noise <= joint <= noise * (1 + 1e-8)
        assert count_noise or mechanism.sum_noise(step) == noise


def test_the_noise_reaches_as_far_as_its_quietest_segment_needs():
    loud, quiet = (Mechanism("uls", 0.01, 1, 1, 1.0, 40, noise_schedule=factors) for factors in ([1, 2], [2, 0.1]))
    assert accounting.noise_draws_needed(loud, 1e-6) == 1 < accounting.noise_draws_needed(quiet, 1e-6)


@pytest.mark.parametrize(("factors", "steps"), [([1] * 9, 100), ([1, 2, 3], 2), ([1, 0], 10), ([float("nan")], 10)])
def test_a_schedule_that_cannot_be_run_is_refused(factors, steps):
    with pytest.raises(AccountingError, match="noise_schedule"):
        Mechanism("uls", 0.1, 1, 1, 1.0, steps, noise_schedule=factors)
