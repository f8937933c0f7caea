import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import usertune
from pipelines.dataset import DataError
from trainer.errors import TrainingError
from usertune.cli import main
from usertune.scaling.surface import LossCurves, LossSurface, left_out_errors

SIZES, RATIOS = [10_000, 40_000, 160_000], [0.001, 0.004, 0.016, 0.064]


def law(size, ratio, steps):
    return 6 - 0.1 * np.log(size) + 0.2 * np.log(ratio) + 8 / (steps + 1) ** 0.5


@pytest.fixture(scope="module")
def curves():
    losses = law(np.reshape(SIZES, (3, 1, 1, 1)), np.reshape(RATIOS, (4, 1, 1)), np.arange(400)) + np.array(
        [[0.5], [0]]
    )
    losses += np.random.default_rng(0).normal(0, 0.02, losses.shape)
    shape = {"sequence_length": 16, "batch_size": 8, "sizes": SIZES, "ratios": RATIOS, "learning_rates": [0.1, 0.2]}
    return LossCurves(**shape, losses=losses.tolist())


@pytest.fixture
def grid(tmp_path, curves):
    (tmp_path / "curves.json").write_text(curves.model_dump_json())
    return tmp_path


def test_the_fit_recovers_a_known_law_between_and_past_its_runs(curves):
    surface = LossSurface.fit(curves)
    for point in itertools.product([10_000, 70_000], [0.002, 0.064], [100, 333, 1200]):
        assert surface.loss(*point) == pytest.approx(law(*point), abs=0.05)
    assert np.all(np.diff([surface.loss(20_000, 0.01, steps) for steps in range(20, 600, 7)]) <= 0)


def test_the_error_is_measured_on_runs_that_the_fit_did_not_see(curves):
    assert left_out_errors(curves)["size"]["worst"] < 0.03
    odd = np.array(curves.losses)
    odd[1] += 0.5
    assert left_out_errors(curves.model_copy(update={"losses": odd.tolist()}))["size"]["rms"] == pytest.approx(
        0.5, abs=0.02
    )


@pytest.mark.slow
def test_a_query_picks_the_least_loss_that_spends_the_compute(grid):
    best = usertune.scaling_query(grid, compute=2e10, epsilon=4, users=5000)
    assert 0.95 * 2e10 < 6 * best["parameters"] * best["batch_size"] * 16 * best["steps"] <= 2e10
    run = {"method": "uls", "rate": best["batch_size"] / 5000, "steps": best["steps"], "delta": 5000**-1.1}
    assert 3.99 < usertune.epsilon(**run, noise_multiplier=best["noise_multiplier"]) <= 4
    truths = [law(one["parameters"], one["noise_batch_ratio"], one["steps"]) for one in best["candidates"]]
    assert truths[0] < min(truths) + 0.02
    assert not best["extrapolated"] and best["outside_the_grid"]


def test_nothing_is_extrapolated_silently(grid):
    asked = {"compute": 4e12, "epsilon": 8, "users": 300}
    with pytest.raises(TrainingError, match=r"more steps than the grid ran.*--extrapolate"):
        usertune.scaling_query(grid, **asked | {"compute": 4e11 * 5})
    best = usertune.scaling_query(grid, **asked | {"compute": 5e11}, extrapolate=True)
    assert best["extrapolated"] == (best["steps"] > 380) == any("extrapolated" in one for one in best["warnings"])
    assert best["extrapolated"]


@pytest.fixture
def settings(base, data):
    models = [{"layers": 1, "width": width, "heads": 1} for width in (16, 8)]
    return {
        "data": str(data),
        "model": {"tokenizer": str(base), "sequence_length": 8},
        "training": {"steps": 40, "learning_rate": 0.02},
        "execution": {"mesh": {"data": 1}, "buckets": 1},
        "scaling": {"batch_size": 8, "noise_batch_ratios": [1, 0.001], "models": models},
    }


def test_the_shipped_grid_is_valid_and_gets_as_far_as_its_data(tmp_path, base):
    shipped = Path(__file__).parents[2] / "configs" / "scaling.yaml"
    with pytest.raises(DataError, match="nowhere"):
        usertune.scaling_grid(shipped, f"model.tokenizer={base}", f"data={tmp_path}/nowhere", out=tmp_path / "grid")


def test_a_grid_trains_each_model_at_each_ratio(tmp_path, settings, capsys):
    (tmp_path / "grid.yaml").write_text(json.dumps(settings))
    assert main(["scaling", "run", str(tmp_path / "grid.yaml"), "--out", str(tmp_path / "grid")]) == 0
    assert "second half of the steps (4 curves)" in capsys.readouterr().out
    curves = json.loads((tmp_path / "grid" / "curves.json").read_text())
    final = np.array(curves["losses"])[:, :, 0, -10:].mean(-1)
    assert curves["sizes"][0] < curves["sizes"][1] and np.all(final[:, 0] + 0.3 < final[:, 1])
    stated = [json.loads(path.read_text()) for path in tmp_path.glob("grid/runs/*/release/privacy.json")]
    assert sorted(one["charges"][0]["mechanism"]["noise_multiplier"] for one in stated) == [0.008, 0.008, 8, 8]
    assert not any(one["guarantee"] for one in stated)


@pytest.mark.parametrize(
    ("override", "message"),
    [("training.decay=cosine", "must be none"), ("training.steps=5", "at least 40"), ("privacy.epsilon=1", "itself")],
)
def test_a_grid_that_cannot_be_fitted_is_refused(tmp_path, settings, override, message):
    with pytest.raises(TrainingError, match=message):
        usertune.scaling_grid(settings, override, out=tmp_path)
    assert not any(tmp_path.iterdir())
