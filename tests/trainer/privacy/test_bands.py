"""Banded noise: who is sampled when, how the noise is correlated, and what a release states."""

import json
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import accounting
import usertune
from accounting import Mechanism
from pipelines.dataset import open_dataset
from tests import tiny
from tests.trainer.interruption import interrupt
from trainer.errors import TrainingError
from trainer.privacy import noise, sampling
from trainer.privacy.secret import Secret

COEFFICIENTS = accounting.best_coefficients(4, 40)
BANDED = ("privacy.bands=3", "training.steps=7")


def banded(method="uls", rate=0.1, group_size=1, noise_multiplier=1.0, steps=40):
    return Mechanism(method, rate, 1, group_size, noise_multiplier, steps, band_coefficients=COEFFICIENTS)


def noises(mechanism, size, steps, first=0):
    transformation, found = noise.noise_for(mechanism), []
    state = transformation.init(Secret.from_seed(0), {"w": jnp.zeros(size)}, first)
    for _ in range(first, steps):
        noised, state = transformation.update({"w": jnp.zeros(size)}, state)
        found.append(np.array(noised["w"]))
    return np.array(found)


def test_one_gaussian_echoes_as_the_reference_says(monkeypatch):
    def only_at_first(sums, deviation, secret, step, draws):
        return {name: total + (step == 0) for name, total in sums.items()}

    monkeypatch.setattr(noise, "add_noise", only_at_first)
    assert noises(banded(), 1, 5)[:, 0] == pytest.approx(
        [1.358202, -0.856070, -0.156762, -0.045820, 0.477046], abs=3e-6
    )


@pytest.mark.gpu
def test_the_noise_has_the_covariance_of_the_inverse_matrix():
    drawn = noises(banded(noise_multiplier=2.0), 200_000, 10).astype(np.float64)
    strategy = linalg.toeplitz(np.pad(COEFFICIENTS, (0, 6)), np.zeros(10))
    inverse = np.linalg.inv(strategy)
    np.testing.assert_allclose(np.cov(drawn), 4 * inverse @ inverse.T, atol=0.15)
    np.testing.assert_allclose(np.cov(strategy @ drawn), 4 * np.eye(10), atol=0.05)


def test_a_resume_gets_the_same_noise():
    assert np.array_equal(noises(banded(), 16, 9)[6:], noises(banded(), 16, 9, first=6))


def test_removing_a_user_changes_nobody_elses_turn(tmp_path):
    people = tiny.people(200)

    def turns(name, users):
        split = open_dataset(tiny.write_users(tmp_path / name, users)).split("train")
        by_turn = sampling.users_by_turn(split, 4, Secret.from_seed(0))
        return {split.user_id(user): turn for turn, members in enumerate(by_turn) for user in members}

    everyone = turns("everyone", people)
    assert len(everyone) == 200 and stats.chisquare(list(Counter(everyone.values()).values())).pvalue > 0.001
    for removed in ("user0", "user7", "user150"):
        others = turns(removed, {user: texts for user, texts in people.items() if user != removed})
        assert len(others) == 199 and others.items() <= everyone.items()


@pytest.mark.parametrize("method", ["uls", "els"])
def test_a_user_is_sampled_only_in_their_turn_and_at_its_rate(data, method):
    split, steps = open_dataset(data).split("train"), 2000
    sample = sampling.private_sampler(split, banded(method, group_size=3, steps=steps), Secret.from_seed(0))
    draws = [(step, draw) for step in range(steps) for draw in sample(step)]
    turns = {(draw.user, step % 4) for step, draw in draws}
    assert len(turns) == split.users
    units = Counter(draw.user if method == "uls" else draw for _, draw in draws)
    assert len(units) == (split.users if method == "uls" else sampling.pooled_counts(split, 3).sum())
    # Each unit has 500 chances of 0.4.
    assert stats.kstest((np.array(list(units.values())) - 200) / np.sqrt(120), "norm").pvalue > 0.001


def test_a_banded_run_resumes_on_another_mesh_and_verify_checks_its_coefficients(tmp_path, config):
    seeded = *BANDED, "privacy.seed=1", "training.optimizer=sgd", "training.learning_rate=0.1"
    usertune.train(config, *seeded, out=tmp_path / "whole")
    interrupt(config, *seeded, out=tmp_path / "resumed", after=4)
    usertune.train(config, *seeded, "execution.mesh={data: 2, fsdp: 2}", out=tmp_path / "resumed")
    whole, resumed = (tiny.flat(tiny.released_weights(tmp_path / name)) for name in ("whole", "resumed"))
    np.testing.assert_allclose(resumed, whole, atol=1e-5)

    run = interrupt(config, *BANDED, out=tmp_path / "run", after=4)
    common = {"method": "uls", "rate": 0.6, "noise_multiplier": 1, "delta": 60**-1.1}
    assert usertune.spent(run)["epsilon"] == pytest.approx(usertune.epsilon(steps=2, **common))
    assert usertune.train(config, *BANDED, out=run)["epsilon"] == pytest.approx(usertune.epsilon(steps=3, **common))
    assert usertune.verify(run)["guarantee"] and "noise in 3 bands" in (run / "release" / "README.md").read_text()
    statement_file = run / "release" / "privacy.json"
    stated = json.loads(statement_file.read_text())
    for coefficients, message in [([0.8, 0.6, 0.1], "norm"), ([0.2**0.5] * 5, "states ε")]:
        stated["charges"][0]["mechanism"]["band_coefficients"] = coefficients
        statement_file.write_text(json.dumps(stated))
        with pytest.raises(TrainingError, match=message):
            usertune.verify(run)


@pytest.mark.slow
def test_the_audit_passes_banded_noise_and_catches_a_sampler_that_ignores_the_turns(tmp_path, config, monkeypatch):
    settings = "privacy.bands=8", "training.steps=8", "privacy.cohort_size=7", "privacy.delta=1e-6"
    usertune.train(config, *settings, "privacy.noise_multiplier=null", "privacy.epsilon=1", out=tmp_path)
    options = {"attacks": ["canaries"], "canaries": 2000, "seed": 0}
    assert not usertune.audit(tmp_path, **options)["refuted"]
    monkeypatch.setattr(sampling, "users_by_turn", lambda split, bands, secret: [np.arange(split.users)] * bands)
    assert usertune.audit(tmp_path, **options)["refuted"]
