"""How a sweep's charge pays for its runs, and the risk over a list of charges."""

import math

import pytest

from accounting import Mechanism, Query, SamplingMethod, epsilon_of, epsilon_of_queries, joint_epsilon
from accounting.risk import curve_of
from trainer.privacy.charges import Charge, total_cost
from trainer.privacy.risk import privacy_curve, risk_of

DELTA = 1e-6
RUN = Mechanism(SamplingMethod.ULS, 0.05, 10, 1, 1.5, 50)
OTHER_RUN = Mechanism(SamplingMethod.ULS, 0.1, 20, 1, 2.0, 50)
SCORE = Mechanism(SamplingMethod.ULS, 1.0, 1, 2, 8.0, 1)


def charge(name, mechanism=RUN, kind="training", **fields):
    epsilon = epsilon_of(mechanism, DELTA)
    return Charge(id=name, kind=kind, unit="person", mechanism=mechanism, epsilon=epsilon, delta=DELTA, **fields)


def sweep(name, mechanisms, **fields):
    epsilon = joint_epsilon(mechanisms, DELTA)
    return Charge(id=name, kind="sweep", unit="person", mechanisms=mechanisms, epsilon=epsilon, delta=DELTA, **fields)


def test_a_sweep_pays_for_each_of_its_runs_once():
    whole = sweep("s", (RUN, RUN, OTHER_RUN))
    parts = [charge("a", part_of="s"), charge("b", part_of="s"), charge("c", OTHER_RUN, part_of="s")]
    assert whole.recomputed_epsilon() == whole.epsilon < total_cost(parts).epsilon
    assert total_cost([whole, *parts]).epsilon == total_cost([whole]).epsilon == whole.epsilon
    assert risk_of([whole, *parts]) == risk_of([whole])

    one_too_many = charge("d", part_of="s")
    assert total_cost([whole, *parts, one_too_many]).epsilon == pytest.approx(whole.epsilon + one_too_many.epsilon)


@pytest.mark.parametrize("run", [charge("a", OTHER_RUN, part_of="s"), charge("a", part_of="another"), charge("a")])
def test_a_run_that_the_sweep_did_not_book_is_added(run):
    whole = sweep("s", (RUN, RUN))
    cost = total_cost([whole, run])
    assert (cost.epsilon, cost.delta) == pytest.approx((whole.epsilon + run.epsilon, 2 * DELTA))


def test_a_sweep_and_its_scores_on_other_users_cost_the_larger():
    runs, scores = sweep("s", (RUN, RUN)), sweep("t", (SCORE, SCORE), apart_from="s")
    own = [charge("b", SCORE, "score", part_of="t", apart_from="a"), charge("a", part_of="s")]
    assert total_cost([runs, scores, *own]).epsilon == max(runs.epsilon, scores.epsilon)


def test_other_charges_are_stored_as_before():
    assert not {"mechanisms", "part_of"} & charge("a").model_dump().keys()


def test_the_risk_covers_every_charge():
    queries = (Query("users", 0.3),)
    planning = Charge(
        id="p", kind="planning", unit="person", queries=queries, epsilon=epsilon_of_queries(queries), delta=0
    )
    alone = curve_of([RUN], DELTA)
    assert risk_of([charge("a")]) == alone.risk()
    assert risk_of([planning])["0.01"] == pytest.approx(0.01 * math.exp(0.3))
    assert risk_of([planning, charge("a")])["0.01"] == pytest.approx(alone.detection(0.01 * math.exp(0.3)))
    assert risk_of([charge("a"), charge("b")])["0.01"] > curve_of([RUN, RUN], DELTA).detection(0.01)
    apart = risk_of([charge("s", SCORE, "score", apart_from="a"), charge("a")])["0.01"]
    assert alone.detection(0.01) <= apart < risk_of([charge("s", SCORE, "score"), charge("a")])["0.01"]


def test_there_is_no_risk_figure_without_a_guarantee():
    seeded, non_private = charge("a", fixed_seed=True), Charge(id="n", kind="non_private", unit="person")
    assert risk_of([seeded]) is None
    assert privacy_curve([seeded]).risk() == risk_of([charge("a")])
    assert privacy_curve([non_private, charge("a")]) is None
    assert privacy_curve([Charge(id="p", kind="public")]) is None
