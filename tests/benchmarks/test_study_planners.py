"""The study's comparison of the planners with a sweep, on a tiny model."""

import json

import pytest

import usertune
from benchmarks import study_planners
from tests import tiny
from usertune.sweeps.state import SweepFolder


@pytest.mark.slow
def test_each_planner_gets_the_guarantee_and_the_compute_of_the_sweep(tmp_path, base, monkeypatch):
    tiny.prepare_users(tmp_path / "data", count=600)
    config = {
        "data": str(tmp_path / "data"),
        "model": {"name": str(base), "sequence_length": tiny.LENGTH},
        "privacy": {"delta": 1e-5},
        "training": {"steps": 4},
        "sweep": {"methods": ["uls", "none"], "epsilons": [4], "budgets": [64], "learning_rates": [1e-6, 0.003]},
    }
    usertune.sweep(config, out=tmp_path / "sweep")
    (comparison,) = study_planners.comparisons_in(SweepFolder(tmp_path / "sweep"))
    assert comparison.config["training"]["learning_rate"] == 0.003

    results = {}
    for planner in study_planners.PLANNERS:
        results[planner] = study_planners.planned_runs(comparison, planner, tmp_path / "planned")
        run = tmp_path / "planned" / f"{planner}-eps4-budget64-repeat1" / "run"
        spent = usertune.spent(run)
        assert 3.9 < spent["epsilon"] <= 4 and spent["delta"] == 1e-5
        trained = json.loads((run / "private" / "run.json").read_text())["config"]
        privacy = trained["privacy"]
        per_step = privacy["batch_size"] or privacy["cohort_size"] * privacy["group_size"]
        assert 0.95 * 4 * 64 < trained["training"]["steps"] * per_step <= 4 * 64
        assert results[planner][0]["test_loss"] == pytest.approx(usertune.evaluate(run, split="test")["loss"])

    row = study_planners.table_row(comparison, list(results.values()))
    assert row.startswith(f"| 64 | 4 | {comparison.best['test_loss']:.3f}, ULS at G = ")
    assert all(f"| {runs[0]['test_loss']:.3f}, " in row for runs in results.values())

    monkeypatch.setattr(study_planners, "usertune", None)
    assert study_planners.planned_runs(comparison, "recipe", tmp_path / "planned") == results["recipe"]
