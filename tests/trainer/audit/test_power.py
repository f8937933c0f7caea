"""The canary audit must flag a broken trainer, and pass the true one. The faults exist only here."""

import json

import numpy as np
import pytest

import usertune
from tests import tiny
from trainer.audit import statistics
from trainer.privacy import noise, sampling
from trainer.step import averaging, step
from usertune.cli import main

# Every user is in every step, and a canary has 32 examples with one gradient, far above the clip norm.
ULS = "privacy={method: uls, epsilon: 1, delta: 1e-6, cohort_size: 60, group_size: 16}"
AUDIT = {"attacks": ["canaries"], "canaries": 200, "guesses": 50, "seed": 0}


def trained(folder, base, data, *overrides):
    usertune.train(
        tiny.settings(base, data), "training.steps=2", "execution.microbatch_size=16", *overrides, out=folder
    )
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, base, data):
    return trained(tmp_path_factory.mktemp("uls"), base, data, ULS, "tuning.method=lora")


def cut_the_noise(monkeypatch, factor=10):
    true_noise = noise.add_noise
    monkeypatch.setattr(noise, "add_noise", lambda sums, sigma, *rest: true_noise(sums, sigma / factor, *rest))


def remove_the_clipping(monkeypatch):
    monkeypatch.setattr(
        "trainer.privacy.private_mean.sum_clipped_gradients", lambda *given: averaging.sum_plain_gradients(*given[:3])
    )


def clip_examples_and_account_for_users(monkeypatch):
    true_step = step.Step.__call__

    def one_unit_for_each_example(self, state, noise_state, frozen, units, *rest):
        return true_step(self, state, noise_state, frozen, [(example,) for unit in units for example in unit], *rest)

    monkeypatch.setattr(step.Step, "__call__", one_unit_for_each_example)


def test_the_true_trainer_passes(run):
    result = usertune.audit(run, **AUDIT)
    found = result["canaries"]
    assert not result["refuted"]
    assert found["epsilon_lower_bound"] <= found["epsilon_claimed"] == usertune.verify(run)["epsilon"] <= 1
    assert found["ceiling"] > 2.5
    assert found["right"] < found["right_to_refute"] <= found["guesses"]
    assert found["noise_share_measured"] == pytest.approx(1, abs=0.05)
    assert all(bound["epsilon_lower_bound"] <= 1 for bound in found["assuming"].values())


@pytest.mark.parametrize("fault", [cut_the_noise, remove_the_clipping, clip_examples_and_account_for_users])
def test_a_broken_trainer_is_flagged(run, monkeypatch, capsys, fault):
    fault(monkeypatch)
    status = main(["audit", str(run), "--attacks=canaries", "--canaries=200", "--guesses=50", "--seed=0", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (status, result["refuted"]) == (1, True)
    assert result["canaries"]["epsilon_lower_bound"] > 2


def test_els_passes_and_is_flagged_if_it_samples_more_of_a_user_than_it_accounts(tmp_path, base, data, monkeypatch):
    els = "privacy={method: els, epsilon: 1, delta: 1e-6, batch_size: 60, group_size: 1}"
    run = trained(tmp_path, base, data, els, "tuning.method=lora")
    assert not usertune.audit(run, **AUDIT)["refuted"]

    def without_the_cap(split, *_):
        return lambda _: [
            sampling.Draw(user, (n,)) for user, count in enumerate(split.examples_per_user) for n in range(count)
        ]

    monkeypatch.setattr("trainer.data.selection.private_sampler", without_the_cap)
    assert usertune.audit(run, **AUDIT)["refuted"]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(("tuning.method=full", "execution.clipping=ghost"), id="ghost"),
        pytest.param(("tuning.method=rgp", "tuning.rank=2", "privacy.clipping=adaptive"), marks=pytest.mark.slow),
        pytest.param(("privacy.clipping=per_layer", "execution.mesh={data: 2, fsdp: 2}"), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_with_little_noise_and_a_rate_below_one_the_attack_is_near_perfect(tmp_path, base, data, overrides):
    run = trained(tmp_path, base, data, "privacy.noise_multiplier=0.04", "privacy.cohort_size=30", *overrides)
    found = usertune.audit(run, **AUDIT)["canaries"]
    assert found["right"] >= 49 and not found["refuted"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("privacy.method=els", "privacy.batch_size=60"),
        ("privacy.noise_schedule=[2, 1]",),
        ("privacy.clipping=per_layer",),
        # The clip norm passes 10,000 times its first value after the first step.
        ("privacy.clipping=adaptive", "privacy.clip_rate=10"),
    ],
    ids=str,
)
def test_at_epsilon_eight_the_true_trainer_passes_and_half_the_noise_is_caught(
    tmp_path, base, data, monkeypatch, capsys, overrides
):
    privacy = "privacy={method: uls, epsilon: 8, delta: 1e-6, cohort_size: 60, group_size: 1}"
    run = trained(tmp_path, base, data, privacy, "tuning.method=lora", *overrides)
    sound = usertune.audit(run, attacks=["canaries"], seed=0)["canaries"]
    assert not sound["refuted"]
    # A tenth of the canaries is the best number of guesses for the bound that assumes nothing.
    plain = usertune.audit(run, attacks=["canaries"], guesses=100, seed=0)["canaries"]
    assert plain["epsilon_lower_bound"] < sound["assuming"]["own_sampling"]["epsilon_lower_bound"] < 8

    cut_the_noise(monkeypatch, factor=2)
    assert main(["audit", str(run), "--attacks=canaries", "--seed=0"]) == 1
    assert "REFUTED" in capsys.readouterr().out
    broken = json.loads((run / "private/audit-canaries.json").read_text())["result"]
    assert broken["refuted"] and broken["ceiling"] < broken["epsilon_claimed"]
    assert broken["assuming"]["own_sampling"]["epsilon_lower_bound"] >= broken["epsilon_claimed"]
    assert broken["noise_share_measured"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("bands", [1, 3])
def test_the_true_trainer_passes_over_many_seeds(tmp_path, base, data, bands):
    privacy = f"privacy={{method: uls, epsilon: 2, delta: 1e-6, cohort_size: 15, bands: {bands}}}"
    run = trained(tmp_path, base, data, privacy, "tuning.method=lora", "training.steps=6")
    found = [usertune.audit(run, **AUDIT | {"seed": seed})["canaries"] for seed in range(20)]
    assert sum(one["refuted"] for one in found) <= 1
    assert np.mean([one["noise_share_measured"] for one in found]) == pytest.approx(1, abs=0.01)
    # The attack does work: together, the audits are right far more often than chance.
    assert statistics.one_run_bound(20 * 200, 20 * 50, sum(one["right"] for one in found), 0) > 0.1


@pytest.mark.slow
def test_half_of_banded_noise_is_caught(tmp_path, base, data, monkeypatch):
    privacy = "privacy={method: uls, epsilon: 8, delta: 1e-6, cohort_size: 20, bands: 3}"
    run = trained(tmp_path, base, data, privacy, "tuning.method=lora", "training.steps=6")
    options = {"attacks": ["canaries"], "canaries": 2000, "seed": 0}
    assert not usertune.audit(run, **options)["refuted"]
    cut_the_noise(monkeypatch, factor=2)
    assert usertune.audit(run, **options)["refuted"]
