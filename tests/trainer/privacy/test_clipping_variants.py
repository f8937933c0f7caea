"""Adaptive clipping and noise schedules, through the real step and into the release, and clipping's compiled size."""

import json

import jax
import numpy as np
import pytest
from scipy import stats

import usertune
from accounting import AccountingError
from tests import tiny
from tests.trainer.harness import Harness, text_unit
from tests.trainer.interruption import interrupt
from trainer.errors import TrainingError
from trainer.privacy.clipping import ClipRule, clip_and_sum

ADAPTIVE = "privacy.clipping=adaptive"


def noised_count(harness, units, step):
    """Read back from the move of the clip norm."""
    harness.noised_sum(units, step)
    privacy = harness.job.config.privacy
    share = privacy.clip_quantile - np.log(harness.state.clip_norm / privacy.clip_norm) / privacy.clip_rate
    return (share - 0.5) * harness.step.averaging.divisor


def test_each_unit_moves_the_count_by_a_half_and_padding_or_a_broken_unit_by_nothing(config):
    probe = Harness(config)
    units = [unit for step in range(3) for unit in probe.draw(step) if len(unit[0]) <= 13]
    norms = np.linalg.norm(list(probe.reference_gradients(units)), axis=1)
    clip_norm = np.sort(norms)[2:4].mean()
    harness = Harness(config, ADAPTIVE, f"privacy.clip_norm={clip_norm}", "privacy.clip_quantile=0.7")
    positions = harness.weights["wpe.weight"].copy()
    positions[12] = np.nan
    harness.weights["wpe.weight"], broken = positions, text_unit(np.arange(15))
    with np.errstate(invalid="ignore"):
        count = noised_count(harness, [*units, broken], 0) - noised_count(harness, [], 0)
    assert count == pytest.approx(3 / 2 - (len(units) - 3) / 2, abs=1e-3)
    assert count < -1


def test_the_count_and_the_sum_share_the_accounted_noise(config):
    harness = Harness(config, ADAPTIVE, "privacy.noise_multiplier=1.2", "privacy.count_noise=1")
    counts = [noised_count(harness, [], step) for step in range(150)]
    assert stats.kstest(counts, "norm", args=(0, 1)).pvalue > 0.001
    assert np.std(counts) == pytest.approx(1, abs=0.15)
    # 1.2⁻² = 1.5⁻² + 2⁻²
    assert np.std([tiny.flat(harness.noised_sum([], step)) for step in range(8)]) == pytest.approx(1.5, rel=0.01)
    assert harness.job.spec.cost == Harness(config, "privacy.noise_multiplier=1.2").job.spec.cost


def test_too_little_noise_on_the_count_is_refused(config):
    with pytest.raises(AccountingError, match="more than half of σ = 3"):
        Harness(config, ADAPTIVE, "privacy.noise_schedule=[1, 3]", "privacy.count_noise=1.5")


@pytest.mark.parametrize("setting", [ADAPTIVE, "privacy.clipping=per_layer", "privacy.clip_norm=1e-5"])
def test_where_rounding_is_magnified_no_newcomer_changes_anothers_shape(config, setting):
    assert Harness(config, setting, "execution.buckets=2", "tuning.method=lora").step.shape_groups == [0, 1]


def test_the_counts_noise_has_as_many_draws_as_the_sums(config):
    one, several = (Harness(config, ADAPTIVE, "privacy.count_noise=1", noise_draws=draws) for draws in (1, 4))
    counts = [[noised_count(harness, [], step) for step in range(40)] for harness in (one, several)]
    assert np.corrcoef(counts)[0, 1] == pytest.approx(0.5, abs=0.3)


def test_the_clip_norm_finds_its_quantile(tmp_path, config):
    settings = ADAPTIVE, "privacy.clip_norm=0.01", "privacy.clip_quantile=0.75", "privacy.clip_rate=0.5"
    slow = "training={steps: 60, learning_rate: 1e-6}", "privacy.cohort_size=30", "privacy.seed=0"
    usertune.train(config, *settings, *slow, out=tmp_path / "run")
    records = [json.loads(line) for path in sorted(tmp_path.glob("run/private/metrics/*")) for line in path.open()]
    assert records[0]["clipped"] == records[0]["units"]
    clipped, units = (sum(record[key] for record in records[30:]) for key in ("clipped", "units"))
    assert clipped / units == pytest.approx(0.25, abs=0.04)


def test_each_step_gets_its_segments_noise(config):
    harness = Harness(config, "privacy.noise_schedule=[3, 1, 2]", "privacy.noise_multiplier=0.8", "training.steps=7")
    deviations = [tiny.flat(harness.noised_sum([], step)).std() for step in range(7)]
    np.testing.assert_allclose(deviations, 0.8 * np.array([3, 3, 1, 1, 2, 2, 2]), rtol=0.03)


def test_a_schedule_is_calibrated_spent_and_verified_by_its_segments(tmp_path, config):
    overrides = "privacy.noise_multiplier=null", "privacy.epsilon=3", "privacy.noise_schedule=[2, 1]"
    run = interrupt(config, *overrides, out=tmp_path / "run")
    halfway = usertune.spent(run)["epsilon"]
    result = usertune.train(config, *overrides, out=run)
    assert 2.99 < result["epsilon"] == usertune.verify(run)["epsilon"] <= 3
    first_half = {"method": "uls", "rate": 0.2, "steps": 2, "delta": result["delta"]}
    assert halfway == usertune.epsilon(**first_half, noise_multiplier=2 * result["noise_multiplier"])
    path = run / "release" / "privacy.json"
    statement = json.loads(path.read_text())
    statement["charges"][0]["mechanism"]["noise_schedule"] = [1, 1]
    path.write_text(json.dumps(statement))
    with pytest.raises(TrainingError, match="for a charge that costs"):
        usertune.verify(run)


@pytest.mark.parametrize("per_layer", [False, True])
def test_the_compiled_program_grows_no_faster_than_the_number_of_tensors(per_layer):
    def instructions(tensors):
        shapes = {f"layer{number}.weight": (16, 1) for number in range(tensors)}
        gradients = {name: np.ones((4, *shape), np.float32) for name, shape in shapes.items()}
        clip = jax.jit(lambda gradients: clip_and_sum(gradients, shapes, ClipRule(1.0, per_layer)))
        return clip.lower(gradients).compile().as_text().count("\n")

    assert instructions(60) < 3.3 * instructions(20)
