"""`usertune plan`, and what its config costs when it is trained."""

import json
import math

import pytest

import usertune
from tests import tiny
from tests.trainer.interruption import interrupt
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.privacy.disclosures import not_covered_by
from usertune.cli import main


@pytest.fixture
def plan(tmp_path, config, data):
    def plan(*overrides, data=data, **options):
        defaults = {"epsilon": 8, "steps": 4, "budget": 8, "config": config, "out": tmp_path / "plan.yaml"}
        return usertune.plan(data, *overrides, **defaults | options)

    return plan


def statement(run):
    return json.loads((run / "release" / "privacy.json").read_text())


def test_a_plan_trains_within_its_epsilon_and_takes_no_true_count(tmp_path, plan):
    planned = plan(share=0.5)
    chosen = planned[planned["recommended"]]
    assert chosen["expected_noise"] == min(planned[method]["expected_noise"] for method in ("els", "uls"))
    trained = usertune.train(planned["config"], out=tmp_path / "run")
    planning, training = statement(tmp_path / "run")["charges"]
    assert (planning["kind"], planning["epsilon"]) == ("planning", pytest.approx(4))
    assert (training["mechanism"]["rate"], trained["noise_multiplier"]) == (chosen["rate"], chosen["noise_multiplier"])
    assert trained["guarantee"] and 7.98 < trained["epsilon"] <= 8 and trained["delta"] == 1e-6
    assert usertune.verify(tmp_path / "run")["epsilon"] == trained["epsilon"]
    assert planned["risk"] == trained["risk"] and planned["estimated_risk"]["0.01"] > 0.01
    assert not any(
        "reveals" in sentence or "stated number" in sentence for sentence in statement(tmp_path / "run")["not_covered"]
    )
    assert "Private planning" in (tmp_path / "run" / "release" / "README.md").read_text()

    others = tiny.write_users(tmp_path / "others", tiny.people(31))
    usertune.train(planned["config"], f"data={others}", f"model.name={tmp_path / 'run'}", out=tmp_path / "child")
    charges = statement(tmp_path / "child")["charges"]
    assert [charge["kind"] for charge in charges] == ["planning", "training", "training"]
    assert charges[-1]["mechanism"] == training["mechanism"]

    stated = statement(tmp_path / "run")
    stated["charges"][0]["queries"][0]["epsilon"] *= 2
    (tmp_path / "run" / "release" / "privacy.json").write_text(json.dumps(stated))
    with pytest.raises(TrainingError, match="charge that costs"):
        usertune.verify(tmp_path / "run")


def test_a_survey_serves_again_for_free_and_a_new_one_is_charged(tmp_path, plan):
    first = plan()
    assert "too few users" in " ".join(first["warnings"])
    second = plan(steps=9, method="els")
    assert (second["facts"], second["planning_epsilon"]) == (first["facts"], pytest.approx(0.8))
    assert load_config(second["config"]).privacy.method == "els"
    with pytest.raises(TrainingError, match="--again"):
        plan("tuning.method=lora")
    assert plan(again=True)["planning_epsilon"] == pytest.approx(1.6)
    assert plan(uncharged=True)["planning_epsilon"] == pytest.approx(1.6)
    with pytest.raises(TrainingError, match="--again"):
        plan()
    with pytest.raises(TrainingError, match="leave nothing"):
        plan(again=True, share=0.9)
    planning = load_config(first["config"]).privacy.planning
    assert (len(planning.charges), planning.uncharged) == (2, ("data",))
    with pytest.raises(TrainingError, match="leaves nothing"):
        usertune.train(first["config"], "privacy.epsilon=1", out=tmp_path / "run")
    copied = plan(config=first["config"], out=tmp_path / "copy.yaml")
    assert copied["planning_epsilon"] == pytest.approx(2.4)


def test_an_edited_charge_is_refused(tmp_path, plan):
    privacy = load_config(plan()["config"]).privacy.model_dump(mode="json")
    privacy["planning"]["charges"][0]["epsilon"] /= 2
    with pytest.raises(TrainingError, match="does not follow"):
        load_config(tmp_path / "plan.yaml", [f"privacy={json.dumps(privacy)}"])


def test_no_override_and_no_lost_record_drops_what_was_spent(tmp_path, plan):
    path = plan()["config"]
    for override in ("privacy.planning={}", "privacy.planning.charges=[]", "privacy={method: none, batch_size: 1}"):
        with pytest.raises(TrainingError, match="An override removes"):
            load_config(path, [override])
    assert "stated number" in " ".join(not_covered_by(load_config(path, ["privacy.population=123456"]).privacy))
    (tmp_path / "plan.yaml.survey.json").unlink()
    assert plan(overwrite=True)["planning_epsilon"] == pytest.approx(1.6)


def test_a_plan_made_with_a_trained_model_cannot_shed_its_cost(tmp_path, plan, config, base):
    usertune.train(config, "privacy={method: none, batch_size: 4}", out=tmp_path / "exposed")
    planned = plan(f"model.name={tmp_path / 'exposed'}")
    assert "comes on top" in " ".join(planned["warnings"])
    with pytest.raises(TrainingError, match="cost would be lost"):
        usertune.train(planned["config"], f"model.name={base}", out=tmp_path / "run")


def test_the_configs_own_delta_and_data_count(plan, config, data):
    config["privacy"]["delta"] = 1e-8
    assert plan(users=60, examples=200)["delta"] == 1e-8
    with pytest.raises(TrainingError, match="private dataset itself"):
        plan(data=None, proxy=data, users=60)


def test_a_seeded_survey_takes_the_guarantee_with_it(tmp_path, plan):
    planned = plan("privacy.seed=1", delta=1e-4)
    trained = usertune.train(planned["config"], "privacy.seed=null", out=tmp_path / "run")
    assert (trained["guarantee"], trained["risk"], planned["risk"]) == (False, None, None)


@pytest.mark.parametrize("reading", ["uncharged", "proxy", "counts"])
def test_planning_outside_the_budget_is_disclosed(tmp_path, plan, reading):
    options = {
        "uncharged": {"uncharged": True},
        "proxy": {"proxy": tiny.write_users(tmp_path / "proxy", tiny.people(20, seed=5)), "users": 60},
        "counts": {"users": 60, "examples": 200},
    }
    planned = plan(**options[reading])
    assert (planned["planning_epsilon"], planned["facts"]["users"]) == (0, 60)
    trained = usertune.train(planned["config"], out=tmp_path / "run")
    assert 7.98 < trained["epsilon"] <= 8 and trained["risk"] == planned["risk"]
    disclosed = " ".join(statement(tmp_path / "run")["not_covered"])
    assert reading in disclosed and "sampling rate" in disclosed


@pytest.mark.slow
def test_counts_alone_give_a_table_and_what_ifs(tmp_path, capsys):
    counts = "--users 20000 --examples 900000 --median-examples 16"
    command = f"plan {counts} --epsilon 1 --steps 50 --budget 256 --out {tmp_path}/p"
    assert main([*command.split(), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert (planned["els"]["group_size"], planned["els"]["batch_size"]) == (16, 256)
    assert planned["uls"]["group_size"] * planned["uls"]["cohort_size"] == 256
    assert 0.01 < planned["risk"]["0.01"] < 0.01 * math.e and planned["estimated_risk"] is None
    for other in planned["what_if"].values():
        assert all(other[method]["expected_noise"] < planned[method]["expected_noise"] for method in ("els", "uls"))
    assert main(command.split()) == 0
    assert f"Recommended: {planned['recommended'].upper()}." in capsys.readouterr().out


def test_a_file_that_is_not_the_plans_own_is_left_alone(tmp_path, plan):
    counts, path = {"users": 60, "examples": 200}, tmp_path / "plan.yaml"
    plan(**counts)
    path.write_text(edited := path.read_text() + "# mine\n")
    with pytest.raises(TrainingError, match="--overwrite"):
        plan(**counts)
    assert path.read_text() == edited
    plan(**counts, overwrite=True)
    assert path.read_text() != edited


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give a dataset"),
        ("DATA --epsilon 0", "--epsilon is 0"),
        ("DATA --share 1", "--share is 1"),
        ("DATA --delta 1e-30", "raise delta"),
        ("DATA --proxy DATA", "give --users"),
        ("DATA --proxy DATA --users 60", "private dataset itself"),
        ("DATA privacy.clip_norm=2", "The plan sets"),
        ("DATA tuning.rnak=2", "tuning.rank"),
        ("--users 100", "--examples too"),
        ("--users 100 --examples 50", "too few"),
        ("nowhere", "nowhere"),
    ],
)
def test_bad_input_spends_and_writes_nothing(tmp_path, data, capsys, options, message):
    command = f"plan --epsilon 1 --steps 5 --budget 8 --out {tmp_path}/p {options.replace('DATA', str(data))}"
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_the_noise_of_a_larger_population_still_reports_the_true_epsilon(tmp_path, config):
    privacy = "privacy={method: uls, epsilon: 1, delta: 1e-5, cohort_size: 12, population_factor: 10}"
    result, run = usertune.train(config, privacy, out=tmp_path), {"method": "uls", "steps": 4, "delta": 1e-5}
    assert result["noise_multiplier"] == usertune.calibrate(**run, rate=12 / 600, epsilon=1)
    assert result["epsilon"] == usertune.epsilon(**run, rate=12 / 60, noise_multiplier=result["noise_multiplier"]) > 3


def test_spent_accounts_the_steps_that_were_saved(tmp_path, config, capsys):
    run = interrupt(config, out=tmp_path / "run")
    expected = usertune.epsilon(method="uls", rate=0.2, steps=2, noise_multiplier=1, delta=60**-1.1)
    assert usertune.spent(run)["epsilon"] == expected
    assert usertune.spent(run)["risk"] == usertune.risk(
        method="uls", rate=0.2, steps=2, noise_multiplier=1, delta=60**-1.1
    )
    assert main(["spent", str(run)]) == 0
    assert "2 of 4 steps" in capsys.readouterr().out
    assert (
        usertune.spent(run)["final_epsilon"]
        == usertune.train(config, out=run)["epsilon"]
        == usertune.spent(run)["epsilon"]
    )
