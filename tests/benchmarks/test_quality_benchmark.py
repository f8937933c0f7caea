"""The quality benchmark, on a tiny model."""

import pytest

from benchmarks.quality import __main__ as benchmark
from benchmarks.quality.tasks import TASKS, QualityTask
from tests import tiny
from trainer.config_file import load_config


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_the_first_recipe_gets_the_same_model_and_compute(task):
    config = load_config(task.first_config, task.first_overrides)
    assert config.training.steps * config.privacy.expected_units == task.gradients
    model = task.without_privacy["model"]
    assert (config.model.name, config.model.sequence_length) == (model["name"], model["sequence_length"])


@pytest.mark.slow
def test_it_compares_three_kinds_of_run_and_repeats_none_of_them(tmp_path, base, monkeypatch):
    tiny.prepare_users(tmp_path / "data", count=600)
    model = {"name": str(base), "sequence_length": tiny.LENGTH}
    same_model = tuple(f"model.{key}={value}" for key, value in model.items())
    task = QualityTask(
        gradients=2560,
        gain="loss_gain",
        fit_overrides=same_model,
        first_config=TASKS["shakespeare"].first_config,
        first_overrides=same_model,
        without_privacy={"model": model},
        batch_size=32,
        learning_rates=(1e-6, 0.01),
    )
    results = benchmark.measure(task, tmp_path / "data", tmp_path / "runs", repeats=1)
    assert results.without_privacy["learning_rate"] == 0.01
    share = results.fits[0]["loss_gain"] / results.without_privacy["loss_gain"]
    assert 0 < share < 1 and benchmark.table_row("tiny", task, results).endswith(f"| {share:.0%} |")
    monkeypatch.setattr(benchmark, "usertune", None)
    assert benchmark.measure(task, tmp_path / "data", tmp_path / "runs", repeats=1) == results
