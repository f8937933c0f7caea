import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import usertune
from accounting import composed_epsilon
from tests import tiny
from trainer.errors import TrainingError
from trainer.runs.statement import read_statement
from usertune.cli import main
from usertune.sweeps import job
from usertune.sweeps.grid import SweepGrid

ONE_RUN = "sweep.methods=[uls]"
CONFIGS = Path(__file__).parents[2] / "configs"


def table_of(folder):
    with (folder / "private" / "results.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def charge_of(folder, name):
    return read_statement(folder / "runs" / name / "release").charges[-1]


def test_it_chooses_on_validation_and_only_the_chosen_meet_the_test_users(swept):
    folder, _, result = swept
    table = table_of(folder)
    assert [(one["method"], one["budget"], one["learning_rate"], len(one["runs"])) for one in result["chosen"]] == [
        ("els", 12, 0.01, 2),
        ("uls", 12, 0.01, 2),
        ("els", 124, 0.01, 2),
    ]
    chosen = {name for one in result["chosen"] for name in one["runs"]}
    assert {name for name, row in table.items() if row["test_loss"]} == chosen
    best = result["chosen"][1]
    scores = [usertune.evaluate(folder / "runs" / name, split="test") for name in best["runs"]]
    assert best["test_loss"] == pytest.approx((scores[0]["loss"] + scores[1]["loss"]) / 2)
    assert result["base_loss"]["test"] == scores[0]["base_loss"] and scores[0]["loss"] != scores[1]["loss"]
    assert (
        float(table[best["runs"][0]]["validation_loss"]) == usertune.evaluate(folder / "runs" / best["runs"][0])["loss"]
    )


def test_both_methods_get_the_same_compute(swept):
    folder, _, result = swept
    els, uls = (charge_of(folder, one["runs"][0]).mechanism for one in result["chosen"][:2])
    assert (els.divisor, uls.divisor * uls.group_size, els.steps) == (12, 12, uls.steps)


def test_a_setting_that_cannot_run_is_a_row_with_its_reason(swept):
    folder, _, result = swept
    assert len(result["failed"]) == 2 and result["runs"] == len(table_of(folder)) == 11
    assert all(
        table_of(folder)[name]["status"].startswith("failed: `privacy.cohort_size` is 62") for name in result["failed"]
    )


def test_the_grid_composes_and_the_repeats_chosen_after_it_add(swept):
    folder, _, result = swept
    charges = {run.name: charge_of(folder, run.name) for run in (folder / "runs").iterdir()}
    stages = [[one.mechanism for name, one in charges.items() if name.endswith(end)] for end in ("repeat1", "repeat2")]
    delta, spent = 60**-1.1, result["spent"]
    assert list(map(len, stages)) == [6, 3] and spent["guarantee"] and spent["delta"] == pytest.approx(2 * delta)
    assert 1 <= spent["epsilon"] / sum(composed_epsilon(stage, delta) for stage in stages) < 1.001
    added = usertune.verify(*(folder / "runs" / name for name in charges))
    assert spent["epsilon"] < added["epsilon"] == pytest.approx(sum(one.epsilon for one in charges.values()))
    assert "not show that the training was honest" in added["checked"]


def test_a_finished_sweep_trains_nothing_again(swept, sweep_settings, monkeypatch):
    folder, overrides, result = swept
    monkeypatch.delattr(job, "train")
    assert usertune.sweep(sweep_settings, *overrides, out=folder) == result


def test_it_survives_a_failure_and_an_interruption_and_pays_once(tmp_path, sweep_settings, monkeypatch):
    true_train, trained = job.train, []
    faults = iter([RuntimeError("=out of memory\nmore"), None, KeyboardInterrupt()])

    def train(config, out, **options):
        if fault := next(faults, None):
            raise fault
        trained.append(config.training.learning_rate)
        return true_train(config, out, **options)

    monkeypatch.setattr(job, "train", train)
    grid = ONE_RUN, "sweep.learning_rates=[0.01, 0.02, 1]"
    with pytest.raises(KeyboardInterrupt):
        usertune.sweep(sweep_settings, *grid, out=tmp_path)
    assert [row["status"] for row in table_of(tmp_path).values()] == ["failed: =out of memory", "done", "waiting"]
    result = usertune.sweep(sweep_settings, *grid, out=tmp_path)
    assert (trained, result["failed"], result["spent"]["delta"]) == ([0.02, 0.01, 1], {}, pytest.approx(60**-1.1))


def test_a_deleted_run_and_a_wider_grid_cost_on_top(tmp_path, sweep_settings):
    first = usertune.sweep(sweep_settings, ONE_RUN, out=tmp_path)["spent"]
    shutil.rmtree(tmp_path / "runs")
    assert usertune.sweep(sweep_settings, ONE_RUN, out=tmp_path)["spent"]["epsilon"] == pytest.approx(
        2 * first["epsilon"]
    )
    result = usertune.sweep(sweep_settings, "sweep.methods=[uls, none]", out=tmp_path)
    assert (result["spent"]["guarantee"], result["spent"]["epsilon"]) == (False, None)
    assert result["spent_by_private_runs"]["epsilon"] == pytest.approx(2 * first["epsilon"])
    with pytest.raises(TrainingError, match=r"`training\.steps` has changed"):
        usertune.sweep(sweep_settings, "training.steps=5", out=tmp_path)


def test_a_run_that_was_killed_at_work_and_then_deleted_costs_again(tmp_path, sweep_settings, monkeypatch):
    state_file, states_at_work = tmp_path / "private/sweep.json", []

    def loss_of(*_, **__):
        states_at_work.append(state_file.read_bytes())
        return 1.0

    monkeypatch.setattr(job, "loss_of", loss_of)
    first = usertune.sweep(sweep_settings, ONE_RUN, out=tmp_path)["spent"]
    state_file.write_bytes(states_at_work[0])
    assert usertune.sweep(sweep_settings, ONE_RUN, out=tmp_path)["spent"] == first
    state_file.write_bytes(states_at_work[0])
    shutil.rmtree(tmp_path / "runs")
    assert usertune.sweep(sweep_settings, ONE_RUN, out=tmp_path)["spent"]["epsilon"] == 2 * first["epsilon"]


@pytest.mark.slow
def test_a_private_starting_model_is_charged_once_and_a_fixed_seed_voids_all(tmp_path, sweep_settings):
    settings = {key: value for key, value in sweep_settings.items() if key != "sweep"}
    start = usertune.train(
        settings, "privacy={method: uls, epsilon: 1, cohort_size: 6, group_size: 2}", out=tmp_path / "a"
    )
    result = usertune.sweep(
        sweep_settings, ONE_RUN, "sweep.repeats=2", f"model.name={tmp_path / 'a'}", "privacy.seed=0", out=tmp_path / "b"
    )
    both = [charge_of(tmp_path / "b", name).mechanism for name in result["chosen"][0]["runs"]]
    assert result["spent"]["epsilon"] == pytest.approx(start["epsilon"] + composed_epsilon(both, 60**-1.1), rel=1e-3)
    (row,) = result["chosen"]
    assert (row["target_epsilon"], row["guarantee"]) == (8, False) and row["epsilon"] == pytest.approx(9, rel=0.01)
    assert "fixed seed" in result["spent"]["why_no_guarantee"][0]


@pytest.mark.slow
def test_a_run_that_kills_the_process_twice_is_given_up(tmp_path, sweep_settings):
    script = f"""
import os, usertune
from usertune.sweeps import job
true_train = job.train
job.train = lambda config, out, **kw: os._exit(9) if config.privacy.method == "els" else true_train(config, out, **kw)
print(*usertune.sweep({sweep_settings!r}, out={str(tmp_path)!r})["failed"].values())
"""
    attempts = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True) for _ in range(3)]
    assert [attempt.returncode for attempt in attempts] == [9, 9, 0]
    assert "took the process down twice" in attempts[-1].stdout


def test_a_plans_cost_stays_and_its_count_serves_only_its_own_method(sweep_settings):
    planned = {"method": "els", "group_size": 2, "population": 99, "planning": {"uncharged": ["data"]}}
    grid = SweepGrid(sweep_settings | {"privacy": planned}, ["sweep.group_sizes=[1, 2]"])
    configs = [grid.config_for(point, 1).privacy for point in grid.points]
    assert [config.population for config in configs] == [None, 99, None, None]
    grid = SweepGrid(sweep_settings | {"privacy": planned}, ["privacy={}"])
    assert all(grid.config_for(point, 1).privacy.planning.uncharged == ("data",) for point in grid.points)


def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, sweep_settings, data, capsys):
    (config := tmp_path / "sweep.yaml").write_text(json.dumps(sweep_settings))
    cases = {
        "sweep.group_sizes=[5]": "cannot spend a budget of 12 gradients in groups of 5",
        "sweep.epsilon=[1]": "nearest valid one is `sweep.epsilons`",
        "sweep.budgets=[]": "`sweep.budgets`",
        "sweep.epsilons=null": "Give `sweep.epsilons`",
        "sweep.budgets=[1000]": "No run of this grid can start",
        "sweep.clip_norms=[1e-9]": "privacy.clip_norm",
        "execution.hosts=auto": "one host",
        f"data={data}": "no test examples",
    }
    for override, message in cases.items():
        assert main(["sweep", str(config), override, "--out", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
    many = [f"sweep.{key}={list(range(1, 101))}" for key in ("epsilons", "learning_rates", "clip_norms")]
    assert main(["sweep", str(config), *many, "--out", str(tmp_path / "out")]) == 2
    assert "at most 1,000 runs" in capsys.readouterr().err
    before = tiny.snapshot(tmp_path)
    assert main(["sweep", str(config), "--out", str(tmp_path)]) == 2
    assert "not a sweep" in capsys.readouterr().err and tiny.snapshot(tmp_path) == before


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("**/*sweep.yaml")), ids=lambda path: path.stem)
def test_shipped_sweeps_compare_both_methods(path):
    assert {"els", "uls"} <= {point.method for point in SweepGrid(path, []).points}
