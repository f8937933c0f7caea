"""The figures of the docs, each from a few points."""

import re
import sys

import matplotlib.image
import pytest

import usertune
from benchmarks.figures import __main__ as command
from benchmarks.figures import accountants, mean_estimation, study, synthetic, variance
from tests import tiny


def is_drawn(path):
    return matplotlib.image.imread(path).std() > 0


@pytest.fixture
def draw(tmp_path, monkeypatch, capsys):
    """Runs the command for one figure, with some constants replaced, and returns the lines that it printed."""

    def draw(name, module, **constants):
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        monkeypatch.setattr(sys, "argv", ["figures", "--only", name, "--out", str(tmp_path)])
        command.main()
        assert is_drawn(tmp_path / f"{name}.png")
        return capsys.readouterr().out.splitlines()

    return draw


def test_the_tight_accountant_is_below_the_other_bounds(draw):
    lines = draw("accountants", accountants, GROUP_SIZES=(2,), STEPS=20)[-9:]
    epsilons = {(noise, bound): float(epsilon) for noise, bound, epsilon in map(str.split, lines)}
    for noise in "124":
        assert 0 < epsilons[noise, "tight"] < min(epsilons[noise, "Rényi"], epsilons[noise, "generic"])


def test_independent_gradients_divide_the_variance_of_uls_by_the_group_size(draw):
    lines = draw("variance", variance, GROUP_SIZES=(1, 4), EPSILONS=(4,), STEPS=20)
    alike, independent = ([float(word) for word in line.split()[1:]] for line in lines if line.startswith("4 "))
    assert independent == pytest.approx([alike[0], alike[1] / 4], rel=0.01)


def test_every_method_learns_the_mean_of_the_synthetic_task(draw, monkeypatch):
    for module in (mean_estimation, synthetic):
        monkeypatch.setattr(module, "TRIALS", 4)
    monkeypatch.setattr(mean_estimation, "STEPS", 8)
    monkeypatch.setattr(mean_estimation, "GROUP_SIZES", (1, 2))
    usual = {field: (field, (value,)) for field, value in mean_estimation.Setting()._asdict().items()}
    printed = "\n".join(draw("synthetic", synthetic, VARIED=usual))
    errors = dict(re.findall(r"(ELS|ULS, G = \d) +([\d.]+) ±", printed))
    assert list(errors) == ["ELS", "ULS, G = 1", "ULS, G = 2"] and "The planner picks G = " in printed
    # The estimate starts at 0, with an error of about 1 in each dimension.
    assert all(0 < float(error) < mean_estimation.DIMENSIONS / 2 for error in errors.values())


def test_the_studys_chart_comes_with_the_test_loss_of_each_chosen_run(tmp_path, base, monkeypatch, capsys):
    tiny.prepare_users(tmp_path / "data", count=200)
    grid = {"methods": ["uls"], "epsilons": [4], "budgets": [12, 16], "group_sizes": [1], "learning_rates": [0.01]}
    config = tiny.settings(base, tmp_path / "data") | {"privacy": {"delta": 1e-5}, "sweep": grid}
    chosen = usertune.sweep(config, out=tmp_path / "sweep")["chosen"]
    monkeypatch.setattr(sys, "argv", ["study", str(tmp_path / "sweep"), "--out", str(tmp_path / "study.png")])
    study.main()
    losses = [line.split()[-3] for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 2 and losses == [f"{one['test_loss']:.4f}" for one in chosen]
    assert is_drawn(tmp_path / "study.png")
