"""The test against a run's whole curve, on simulated trainers. `test_power` has the real one."""

import numpy as np
import pytest
from scipy import special, stats

import accounting
from accounting.risk import PrivacyCurve, curve_of_point
from benchmarks.canaries import claim_for, right_guesses, table_row
from trainer.audit import curve_audit, guessing, statistics
from trainer.audit.curve_audit import Guesses

CANARIES = 1000


@pytest.mark.parametrize(("right", "delta", "bound"), [(75, 1e-4, 0.842), (100, 1e-5, 5.549), (52, 1e-5, 0)])
def test_the_gaussian_bound_has_the_reference_values(right, delta, bound):
    assert curve_audit.gaussian_epsilon_bound(Guesses(1000, 100, right), delta) == pytest.approx(bound, abs=1e-3)


@pytest.mark.parametrize(("right", "delta", "bound"), [(75, 1e-4, 0.842), (100, 1e-5, 5.549)])
def test_at_rate_one_the_runs_own_family_is_the_gaussian_one(right, delta, bound):
    mechanism = accounting.Mechanism("uls", rate=1, divisor=1, group_size=1, noise_multiplier=2, steps=1)
    found = curve_audit.noise_bound(mechanism, delta, Guesses(1000, 100, right))
    assert 0.97 * bound < found.epsilon <= bound + 0.005
    assert (found.share < 1) == (bound > accounting.epsilon_of(mechanism, delta))
    assert curve_audit.noise_bound(mechanism, delta, Guesses(1000, 100, 52)) is None


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
@pytest.mark.parametrize(("canaries", "guesses"), [(100, 100), (1000, 100), (500, 500)])
def test_randomised_response_is_rejected_in_at_most_one_audit_in_twenty(epsilon, canaries, guesses):
    """Its right guesses are binomial, and as many as its curve allows, so the chance is exact."""
    counts = np.arange(guesses + 1)
    rejected = [curve_audit.rejects(curve_of_point(epsilon, 0), Guesses(canaries, guesses, n)) for n in counts]
    assert stats.binom.pmf(counts, guesses, special.expit(epsilon))[rejected].sum() <= 0.05
    assert rejected[-1] and rejected == sorted(rejected)


def test_a_trainer_that_now_and_then_gives_everyone_away_is_within_its_delta():
    def is_rejected(delta):
        return curve_audit.rejects(PrivacyCurve(np.zeros(1), np.array([delta])), Guesses(100, 100, 100))

    assert not is_rejected(0.051) and is_rejected(0.045)


@pytest.mark.parametrize("guesses", [20, 100, 1000])
def test_a_bound_above_the_claim_refutes_it_and_the_curve_needs_fewer_guesses(guesses):
    claim = guessing.PrivacyClaim(accounting.Mechanism("uls", 1, 1, 1, noise_multiplier=4.225, steps=1), 1.0, 1e-6)
    needed = guessing.right_to_refute(claim, CANARIES, guesses)
    assert curve_audit.rejects(claim.curve, Guesses(CANARIES, guesses, needed))
    assert not curve_audit.rejects(claim.curve, Guesses(CANARIES, guesses, needed - 1))
    assert statistics.one_run_bound(CANARIES, guesses, needed, claim.delta) < 1
    # An ε that is stated too low for its mechanism is refuted by itself.
    understated = guessing.right_to_refute(claim._replace(epsilon=0.05), CANARIES, guesses)
    bounds = [statistics.one_run_bound(CANARIES, guesses, right, 1e-6) for right in (understated - 1, understated)]
    assert bounds[0] <= 0.05 < bounds[1] and understated < needed


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": 1, "rate": 1, "steps": 2},
        {"epsilon": 8, "rate": 1, "steps": 2},
        {"epsilon": 2, "rate": 0.1, "steps": 20},
        {"epsilon": 2, "rate": 0.1, "steps": 20, "bands": 4},
        {"epsilon": 2, "rate": 0.1, "steps": 20, "method": "els", "group_size": 4},
    ],
    ids=str,
)
def test_a_sound_trainer_passes_and_the_bound_for_its_own_sampling_holds(settings):
    claim = claim_for(**settings)
    guesses = guessing.guesses_with_most_power(claim, CANARIES)
    right = right_guesses(claim.mechanism, CANARIES, audits=400)
    assert np.mean(right[guesses] >= guessing.right_to_refute(claim, CANARIES, guesses)) <= 0.05
    usual = Guesses(CANARIES, guesses, int(np.median(right[guesses])))
    bound = curve_audit.noise_bound(claim.mechanism, claim.delta, usual).epsilon
    with_a_tenth = int(np.median(right[100]))
    assert statistics.one_run_bound(CANARIES, 100, with_a_tenth, claim.delta) < bound < claim.epsilon


@pytest.mark.slow
@pytest.mark.parametrize("delta", [1e-3, 1e-6])
def test_half_the_noise_is_caught_at_epsilon_eight_where_one_pair_cannot_be_refuted(delta):
    *_, sound, caught, caught_by_pair = (
        table_row("", claim_for(8, 1, 2, delta), CANARIES, 200).strip("|% ").split("% | ")
    )
    assert sound.endswith("| 0.0") and float(caught) > 90 and float(caught_by_pair) == 0
    assert statistics.one_run_bound(CANARIES, CANARIES, CANARIES, delta) < 8


@pytest.mark.slow
def test_at_a_low_rate_the_scores_need_the_noise_that_was_measured():
    claim = claim_for(8, rate=64 / 8711, steps=40, delta=4.6e-5)
    guesses = guessing.guesses_with_most_power(claim, CANARIES)
    needed = guessing.right_to_refute(claim, CANARIES, guesses)
    assert np.mean(right_guesses(claim.mechanism, CANARIES, 100, 0.5)[guesses] >= needed) > 0.6
    assert np.mean(right_guesses(claim.mechanism, CANARIES, 100, 0.5, scored_as=1)[guesses] >= needed) < 0.05


def test_a_claim_beyond_reach_gets_a_tenth_of_the_canaries():
    mechanism = accounting.Mechanism("uls", 1, 1, 1, noise_multiplier=0.2, steps=1)
    claim = guessing.PrivacyClaim(mechanism, accounting.epsilon_of(mechanism, 1e-6), 1e-6)
    assert guessing.guesses_with_most_power(claim, 200) == 20 and guessing.right_to_refute(claim, 200, 20) is None
