"""The risk that `plan` and `fit` show, and their target risk."""

import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy.stats import norm

import usertune
from accounting import Mechanism, epsilon_of
from accounting.planner import Guarantee, noise_for_both
from pipelines.dataset.writer import write_dataset
from tests import tiny
from tests.usertune.test_fit import SMALL, SPEED, statement
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.privacy.charges import Charge
from trainer.privacy.disclosures import not_covered_by
from trainer.privacy.risk import as_percent, describe_risk, risk_of
from usertune.cli import main
from usertune.planning import draft
from usertune.planning.options import PrivacyBudget
from usertune.planning.target_risk import gaussian_epsilon, privacy_options, room_for_run

GRID = np.arange(0, 8, 0.02)


@pytest.fixture(autouse=True)
def known_speed(monkeypatch):
    monkeypatch.setattr(draft, "time_device", lambda *_: SPEED)


@pytest.fixture(scope="module")
def split_by_user(tmp_path_factory):
    folder = tmp_path_factory.mktemp("risk") / "users"
    tiny.prepare_users(folder, 300)
    return folder


@pytest.fixture
def whole_run(tmp_path, base, data):
    def plan(*overrides, data=data, **options):
        defaults = {"gradients": 64, "out": tmp_path / "plan.yaml"}
        fixed = f"model.name={base}", *SMALL, "tuning.scales=null", "training.steps=3"
        return usertune.plan(data, *fixed, *overrides, **defaults | options)

    return plan


def answer_counts_with(monkeypatch, count):
    monkeypatch.setattr("trainer.privacy.queries.survey.noisy_count", lambda *_: count)


def budget(risk, false_accusations=None):
    return PrivacyBudget(**privacy_options(None, risk, false_accusations), delta=None)


def reference_pld(rate, noise, steps):
    one_step = privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=2e-3
    )
    return one_step.self_compose(steps)


def gaussian_charge(noise, steps=1, **more):
    mechanism = Mechanism("uls", 1, 1, 1, noise, steps, **more)
    return Charge(
        id="a", kind="training", unit="u", mechanism=mechanism, epsilon=epsilon_of(mechanism, 1e-6), delta=1e-6
    )


@pytest.mark.parametrize(
    ("share", "shown"),
    [
        (0.0641, "6.5%"),
        (0.07, "7%"),
        (0.001, "0.1%"),
        (0.00101, "0.11%"),
        (0.09991, "10%"),
        (0.20701, "20.8%"),
        (1, "100%"),
    ],
)
def test_a_percentage_is_rounded_up(share, shown):
    assert as_percent(share) == shown


def test_a_guarantee_for_examples_is_not_put_as_one_for_people():
    assert "people" not in describe_risk({"0.01": 0.05}, "example")


def test_the_risk_so_far_follows_the_steps_and_their_noise():
    charge = gaussian_charge(2, steps=4, noise_schedule=(1, 0.5))
    for steps, precision in enumerate([0, 0.25, 0.5, 1.5, 2.5]):
        best = norm.cdf(norm.ppf(0.01) + math.sqrt(precision))
        assert best * (1 - 1e-12) <= risk_of([charge], steps)["0.01"] <= 1.005 * best


def test_a_target_is_a_share_or_a_percentage_and_its_ceiling_follows_from_it_alone():
    assert budget("5%") == budget(0.05) == budget("0.05", "1 %") and budget("6.5%").risk == 0.065
    mu = norm.ppf(0.05) - norm.ppf(0.01)
    exact = reference_pld(1, 1 / mu, 1).get_epsilon_for_delta(1e-6)
    assert exact - 0.1 < gaussian_epsilon(0.05, 0.01) <= exact
    assert budget(0.05).epsilon == pytest.approx(3 * gaussian_epsilon(0.05, 0.01))


@pytest.mark.parametrize(
    ("risk", "rate", "planning"), [(0.05, 0.01, 0), (0.05, 0.01, 0.31), (0.9, 0.1, 1), (0.002, 0.001, 0.1)]
)
def test_the_room_implies_the_target_and_wastes_none_of_it(risk, rate, planning):
    room = room_for_run(budget(risk, rate), [], planning, 1e-6)
    assert math.exp(planning + room.epsilon) * rate + room.delta == pytest.approx(risk, rel=1e-12)


def test_the_noise_for_two_pairs_is_the_larger_that_either_needs():
    run, limit = {"method": "uls", "rate": 1, "steps": 1}, Guarantee(3, 1e-6)
    for room, binding in [(Guarantee(0.5, 0.02),) * 2, (Guarantee(2, 0.02), limit)]:
        reference = reference_pld(1, noise_for_both(run, limit, room), 1)
        assert reference.get_epsilon_for_delta(binding.delta) == pytest.approx(binding.epsilon, rel=5e-3)


def test_a_starting_model_takes_its_part_of_the_target():
    alone, after = (room_for_run(budget(0.05), charges, 0, 1e-6) for charges in ([], [gaussian_charge(4)]))
    assert after.epsilon < alone.epsilon and after.delta < alone.delta
    deltas = reference_pld(1, 4, 1).get_delta_for_epsilon(GRID)
    assert (np.exp(GRID + after.epsilon) * 0.01 + deltas).min() + after.delta <= 0.05 * 1.001
    with pytest.raises(TrainingError, match=r"starting model alone lets an attacker detect 9\.3%"):
        room_for_run(budget(0.05), [gaussian_charge(1)], 0, 1e-6)
    with pytest.raises(TrainingError, match="without privacy"):
        room_for_run(budget(0.05), [Charge(id="a", kind="non_private", unit="u")], 0, 1e-6)
    assert room_for_run(budget(0.05), [Charge(id="a", kind="public")], 0, 1e-6) == alone


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --epsilon or --risk"),
        ("--epsilon 8 --risk 5%", "either --epsilon or --risk"),
        ("--epsilon 8 --false-accusations 2%", "goes with --risk"),
        ("--risk 5", "such as 0.05, or a percentage"),
        ("--risk nan", "such as 0.05"),
        ("--risk low", "such as 0.05"),
        ("--risk 1%", "no model can meet"),
        ("--risk 5% --false-accusations 0.1", "no model can meet"),
        ("--risk 5% --false-accusations 1e-9", "at least 1e-06"),
        ("--risk 1.00001%", "Raise --risk above 1.2%"),
        ("--risk 5% --delta 0.01", "Give a δ of 0.00"),
        ("--risk 5% privacy.population_factor=10", "sets the noise"),
    ],
)
@pytest.mark.parametrize("compute", ["--gradients 64", "--steps 3 --budget 8"])
def test_a_bad_target_spends_and_writes_nothing(tmp_path, data, base, capsys, compute, options, message):
    command = ["plan", data, f"model.name={base}", *SMALL, "--out", tmp_path / "p", *f"{compute} {options}".split()]
    assert main(list(map(str, command))) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy.method=none"], "can meet no --risk"),
        (["privacy.noise_multiplier=1"], "sets the noise"),
        (["privacy.method=els", "privacy.group_size=2"], "exact count"),
    ],
)
def test_settings_that_cannot_keep_to_a_target_are_refused(tmp_path, whole_run, overrides, message):
    with pytest.raises(TrainingError, match=message):
        whole_run(*overrides, risk=0.05)
    assert not any(tmp_path.iterdir())


def test_a_survey_that_would_use_up_the_target_is_not_taken(tmp_path, config, data):
    with pytest.raises(TrainingError, match="spend less on planning"):
        usertune.plan(data, risk=0.05, share=0.6, steps=3, budget=8, config=config, out=tmp_path / "plan.yaml")
    assert not any(tmp_path.iterdir())


def test_fit_has_no_default_for_privacy_and_make_passes_a_target_on(tmp_path, data, capsys):
    assert main(["fit", str(data), "--gradients", "64", "--out", str(tmp_path / "fit")]) == 2
    assert "either --epsilon or --risk" in capsys.readouterr().err and not any(tmp_path.iterdir())
    command = ["make", "--dry-run", "--old-file=install", "fit", "INPUT=rows.csv", "RISK=5%"]
    shown = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "--risk 5%" in shown and "--epsilon" not in shown


@pytest.mark.slow
def test_whatever_the_census_answers_the_run_meets_the_same_two_bounds(whole_run, split_by_user, monkeypatch):
    """Its ε depends on the answer, so only the bounds that every answer meets are a guarantee."""
    epsilons = []
    for users in (20, 300, 10**6):
        answer_counts_with(monkeypatch, users)
        planned = whole_run(data=split_by_user, risk=0.05, out=split_by_user.parent / f"{users}.yaml")
        privacy, planning = planned["settings"]["privacy"], planned["planning_epsilon"]
        assert planning == pytest.approx(0.031) and planned["risk"]["0.01"] <= 0.05
        room = room_for_run(budget(0.05), [], planning, 1e-6)
        for rate, steps, epsilon in [
            (privacy["cohort_size"] / privacy["population"], 3, planned["epsilon"] - planning),
            (privacy["score"]["rate"], 1, privacy["score"]["epsilon"]),
        ]:
            noise = usertune.calibrate(method="uls", rate=rate, steps=steps, epsilon=epsilon, delta=1e-6)
            assert reference_pld(rate, noise, steps).get_delta_for_epsilon(room.epsilon) <= room.delta
        epsilons.append(planned["epsilon"])
    assert epsilons == sorted(set(epsilons)) and epsilons[-1] == planned["target"]["max_epsilon"] == 9.3


@pytest.mark.slow
def test_a_plan_for_a_target_takes_nothing_from_the_data_but_its_noisy_answers(tmp_path, whole_run, monkeypatch):
    answer_counts_with(monkeypatch, 200)
    plans = []
    for users in (30, 500):
        splits = {"train": tiny.people(users), "validation": tiny.people(12, 1, "v")}
        write_dataset(tmp_path / str(users), splits, "person")
        plans.append(whole_run(data=tmp_path / str(users), risk=0.05, out=tmp_path / f"{users}.yaml"))
        del plans[-1]["settings"]["privacy"]["planning"]["charges"][0]["id"]
    few, many = plans
    assert few["settings"] == many["settings"] and few["risk"] == many["risk"]
    assert few["estimated_risk"] != many["estimated_risk"]


@pytest.mark.slow
def test_a_plan_from_counts_meets_its_target_with_far_more_than_epsilon_alone_allows(tmp_path, capsys):
    command = (
        f"plan --users 400 --examples 400 --risk 10% --false-accusations 2% --steps 4 --budget 8 --out {tmp_path}/p"
    )
    assert main([*command.split(), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    noise = usertune.calibrate(method="uls", rate=8 / 400, steps=4, epsilon=planned["epsilon"], delta=planned["delta"])
    assert planned[planned["method"]]["noise_multiplier"] == noise
    deltas = reference_pld(8 / 400, noise, 4).get_delta_for_epsilon(GRID)
    assert 0.03 < (np.exp(GRID) * 0.02 + deltas).min() <= 0.1 and planned["epsilon"] > 3 * math.log(0.1 / 0.02)
    assert planned["risk"]["0.01"] == pytest.approx((np.exp(GRID) * 0.01 + deltas).min(), rel=5e-3)
    assert main(command.split()) == 0
    assert "The target was 10% at 2% false accusations" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["score apart", "score on top", "survey", "private start"])
def test_the_release_states_the_risk_of_its_plan_and_meets_the_target(
    tmp_path, whole_run, split_by_user, config, data, monkeypatch, kind
):
    answer_counts_with(monkeypatch, 60)
    if kind == "survey":
        planned = usertune.plan(data, risk=0.05, steps=3, budget=8, config=config, out=tmp_path / "plan.yaml")
    elif kind == "private start":
        usertune.train(config, "privacy.noise_multiplier=2", out=tmp_path / "first")
        with pytest.raises(TrainingError, match="starting model alone"):
            whole_run(f"model.name={tmp_path / 'first'}", risk=0.015)
        planned = whole_run(f"model.name={tmp_path / 'first'}", risk=0.05)
    else:
        planned = whole_run(data=split_by_user if kind == "score apart" else data, risk=0.05)
    trained = usertune.train(planned["config"], out=tmp_path / "run")
    assert trained["risk"] == planned["risk"] == pytest.approx(usertune.verify(tmp_path / "run")["risk"])
    assert 0.044 < trained["risk"]["0.01"] <= 0.05 and not any("planned for" in text for text in trained["warnings"])
    assert any(sentence.endswith("together, is ε = 9.3.") for sentence in statement(tmp_path / "run")["not_covered"])


@pytest.mark.slow
def test_a_run_that_is_changed_so_that_it_misses_its_target_says_so(tmp_path, whole_run):
    planned = whole_run(risk=0.05)
    trained = usertune.train(planned["config"], "privacy.epsilon=20", out=tmp_path / "run")
    assert any("was planned for a risk of 5%" in warning for warning in trained["warnings"])
    changed = load_config(planned["config"], ["privacy.epsilon=20"]).privacy
    assert not any("fixed beforehand" in sentence for sentence in not_covered_by(changed))


@pytest.mark.slow
def test_fit_estimates_the_risk_meets_a_target_and_resumes_only_with_the_same(tmp_path, split_by_user, base, capsys):
    command = [*map(str, ["fit", split_by_user, *SMALL, "--model", base, "--gradients", 64, "--out", tmp_path])]
    assert main([*command, "--risk", "2%", "--dry-run"]) == 0
    assert "An estimate of the risk: An attacker" in capsys.readouterr().out and not list(tmp_path.glob("plan*"))
    assert main([*command, "--risk", "2%", "--json"]) == 0
    assert 0.018 < json.loads(capsys.readouterr().out)["risk"]["0.01"] <= 0.02
    assert main([*command, "--risk", "0.02"]) == 0 and "can detect at most" in capsys.readouterr().out
    assert main([*command, "--risk", "3%"]) == 2 and "began with another `risk`" in capsys.readouterr().err
