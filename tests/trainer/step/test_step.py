"""The privacy rules, through the real training step."""

import itertools
import random

import jax
import numpy as np
import pytest
from scipy import stats

from pipelines.dataset import open_dataset
from tests import tiny
from tests.trainer import combinations
from tests.trainer.harness import Harness, text_unit

ULS = ("privacy.group_size=3",)
# A user's examples do not fit one microbatch.
ULS_IN_PIECES = ("privacy.group_size=9", "execution.microbatch_size=2")
ELS = ("privacy.method=els", "privacy.cohort_size=null", "privacy.batch_size=20", "privacy.group_size=3")
FULL = ()
LORA = ("tuning.method=lora", "tuning.rank=2", "tuning.alpha=3", "tuning.targets=[c_attn, mlp.c_proj]")
VARIANTS = {
    "uls-full": ULS + FULL,
    "uls-pieces-full": ULS_IN_PIECES + FULL,
    "els-full": (*ELS, *FULL, "execution.buckets=2"),
    "uls-lora": ULS + LORA,
    "els-lora": ELS + LORA,
}
variants = pytest.mark.parametrize(
    "variant", [*(pytest.param(one, id=name) for name, one in VARIANTS.items()), *combinations.ALL], indirect=True
)
# The sum is read back from float32 weights.
ROUNDING = 2e-5


@pytest.fixture
def variant(request, families):
    return combinations.resolved(request.param, families)


def blocks_of(gradient, per_layer):
    layers = itertools.groupby(sorted(gradient), lambda name: name.rpartition(".")[0] if per_layer else "")
    return [tiny.flat({name: gradient[name] for name in names}) for _, names in layers]


@variants
def test_the_clipped_sum_equals_a_plain_loop_over_units(config, variant):
    probe = Harness(config, *variant)
    units = probe.draw()
    probe.noised_sum([])
    per_layer = probe.job.config.privacy.clipping == "per_layer"
    gradients = [blocks_of(gradient, per_layer) for gradient in probe.named_reference_gradients(units)]
    assert (len(gradients[0]) > 1) == per_layer
    norms = np.array([max(map(np.linalg.norm, blocks)) for blocks in gradients])
    clip_norm = float(np.mean(np.sort(norms)[len(norms) // 2 :][:2]))
    harness = Harness(config, *variant, f"privacy.clip_norm={clip_norm}")
    expected = sum(
        np.concatenate([block / max(np.linalg.norm(block), clip_norm) for block in blocks]) / np.sqrt(len(blocks))
        for blocks in gradients
    )
    np.testing.assert_allclose(harness.total(units), expected, atol=ROUNDING)
    assert 0 < harness.statistics.clipped == np.sum(norms > clip_norm) < len(units) == harness.statistics.units


def test_the_sum_without_privacy_equals_a_plain_loop(config):
    units = Harness(config, *ELS).draw()
    harness = Harness(config, "privacy={method: none, batch_size: 20}")
    expected = sum(harness.reference_gradients(units))
    np.testing.assert_allclose(tiny.flat(harness.noised_sum(units)), expected, atol=ROUNDING)


def newcomers():
    rng = random.Random(0)
    return {
        "brief": ["w1"],
        "prolific": [f"{tiny.sentence(rng, 200)} {number}" for number in range(300)],
        "repetitive": [" ".join(["w7"] * (40 + number)) for number in range(50)],
    }


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@variants
def test_one_user_moves_the_sum_by_at_most_their_share(tmp_path, config, variant, dtype):
    harness = Harness(config, *variant, "privacy.clip_norm=1e-3", f"execution.dtype={dtype}", rate=1.0)
    others = tiny.people(7)

    def draw(name, users):
        return harness.draw(dataset=open_dataset(tiny.write_users(tmp_path / name, users, form=tiny.for_every_task)))

    without = draw("without", others)
    before = harness.total(without)
    for name, texts in newcomers().items():
        units = draw(name, others | {name: texts})
        share = len(units) - len(without)
        assert share == (1 if harness.mechanism.method == "uls" else min(3, len(texts)))
        moved = np.linalg.norm(harness.total(units) - before)
        assert 0.99 < moved <= share * (1 + 1e-4)


@pytest.mark.gpu
def test_a_long_newcomer_does_not_change_how_the_others_are_rounded(config):
    settings = "execution={mesh: {data: 1}, dtype: bfloat16, microbatch_size: 32, buckets: 2}"
    harness, rng = Harness(config, "privacy.clip_norm=1e-3", settings), np.random.default_rng(0)
    short, long = (
        [text_unit(rng.integers(0, 29, 6)) for _ in range(200)],
        text_unit(rng.integers(0, 29, tiny.LENGTH + 1)),
    )
    moved = harness.total([*short, long]) - harness.total(short)
    np.testing.assert_allclose(moved, harness.total([long]), atol=ROUNDING)


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "variant", [*VARIANTS.values(), (*ULS, *LORA, "privacy.clipping=per_layer")], ids=[*VARIANTS, "per-layer"]
)
def test_a_unit_with_no_finite_gradient_contributes_nothing(config, variant, poison):
    harness = Harness(config, *variant)
    # Only examples of more than 12 tokens reach the poisoned position.
    positions = harness.weights["wpe.weight"].copy()
    positions[12] = poison
    harness.weights["wpe.weight"] = positions
    units = [unit for step in range(3) for unit in harness.draw(step)]
    healthy = [unit for unit in units if max(map(len, unit)) <= 13]
    assert 0 < len(healthy) < len(units)
    with np.errstate(invalid="ignore"):
        expected, total = harness.total(healthy), harness.total(units)
    assert harness.statistics.non_finite == len(units) - len(healthy)
    assert np.sum(~np.isfinite(total)) <= positions.shape[1]
    assert np.nanmax(np.abs(total)) > 0.01
    np.testing.assert_allclose(total, expected, atol=ROUNDING)


MESHES = {"8x1": "{data: 8}", "2x4": "{data: 2, fsdp: 4}"}


@variants
def test_one_and_eight_devices_give_the_same_update(config, variant):
    assert_same_update_as_on_one_device(config, variant, MESHES["2x4"])


@pytest.mark.slow
@variants
def test_so_do_eight_devices_that_each_hold_all_the_weights(config, variant):
    assert_same_update_as_on_one_device(config, variant, MESHES["8x1"])


def assert_same_update_as_on_one_device(config, variant, mesh):
    one, eight = Harness(config, *variant), Harness(config, *variant, f"execution.mesh={mesh}")
    assert (one.step.mesh.size, eight.step.mesh.size) == (1, 8)
    units = [unit for step in range(3) for unit in one.draw(step)]
    np.testing.assert_allclose(tiny.flat(eight.noised_sum(units)), tiny.flat(one.noised_sum(units)), atol=ROUNDING)
    assert eight.statistics.units == len(units)
    np.testing.assert_allclose(eight.state.clip_norm, one.state.clip_norm, rtol=1e-6)
    if one.carriers:
        np.testing.assert_allclose(tiny.flat(eight.state.weights), tiny.flat(one.state.weights), atol=1e-3)


@pytest.mark.parametrize("mesh", ["{data: 1}", *MESHES.values()])
def test_noise_has_variance_sigma_squared_and_is_uncorrelated(config, mesh):
    harness = Harness(config, "privacy.noise_multiplier=1.7", f"execution.mesh={mesh}")
    steps = [harness.noised_sum([], number) for number in range(24)]
    by_step = np.array([tiny.flat(step) for step in steps])
    assert abs(by_step.var() / 1.7**2 - 1) < 4 * np.sqrt(2 / by_step.size)
    assert stats.kstest(by_step.ravel(), "norm", args=(0, 1.7)).pvalue > 0.001
    by_name = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    by_parameter = np.array([values.reshape(24, -1)[:, :16].ravel() for values in by_name.values()])
    by_device = np.array([part.ravel() for part in np.split(by_name["wte.weight"], 8, axis=1)])
    for series in (by_step, by_parameter, by_device):
        assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 5 / np.sqrt(series.shape[1])


def test_noise_is_added_once_whatever_the_microbatches(config):
    small, large = (Harness(config, f"execution.microbatch_size={size}") for size in (1, 4))
    units = small.draw()
    np.testing.assert_allclose(tiny.flat(small.noised_sum(units)), tiny.flat(large.noised_sum(units)), atol=ROUNDING)


def test_a_cpu_finishes_each_microbatch_before_it_lays_out_the_next(config, monkeypatch):
    harness, events = Harness(config, *ULS, "execution.microbatch_size=1"), []
    microbatches, wait = harness.step.microbatches, jax.block_until_ready

    def watched_microbatches(units):
        for rows in microbatches(units):
            events.append("lay out")
            yield rows

    monkeypatch.setattr(harness.step, "microbatches", watched_microbatches)
    monkeypatch.setattr(jax, "block_until_ready", lambda sums: events.append("wait") or wait(sums))
    harness.take_step([text_unit(range(tiny.LENGTH))] * 3 * harness.step.mesh.size)
    assert events[events.index("lay out") :][:6] == ["lay out", "wait"] * 3


def test_the_divisor_is_the_expected_size_and_no_draw_is_too_large(config):
    harness = Harness(config, "privacy.clip_norm=1e-3")
    assert harness.step.averaging.divisor == config["privacy"]["cohort_size"]
    unit = harness.draw()[0]
    for copies in (1, 101):
        assert np.linalg.norm(harness.total(list(itertools.repeat(unit, copies)))) == pytest.approx(copies, rel=1e-4)
