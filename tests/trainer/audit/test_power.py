"""The canary audit must flag a broken trainer, and pass the true one. The faults exist only here."""

import json

import pytest

import usertune
from tests import tiny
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


def cut_the_noise(monkeypatch):
    true_noise = noise.add_noise
    monkeypatch.setattr(noise, "add_noise", lambda sums, sigma, *rest: true_noise(sums, sigma / 10, *rest))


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
def test_with_little_noise_and_a_rate_below_one_the_attack_is_near_perfect(tmp_path, base, data, overrides):
    run = trained(tmp_path, base, data, "privacy.noise_multiplier=0.04", "privacy.cohort_size=30", *overrides)
    found = usertune.audit(run, **AUDIT)["canaries"]
    assert found["right"] >= 49 and not found["refuted"]
