"""Everything that takes gradients shares one set-up, and everything that takes steps one loop."""

import itertools

import jax
import numpy as np
import pytest

import usertune
from tests import tiny
from tests.trainer.harness import Harness
from trainer.data.feed import Batch
from trainer.training.loop import Loop
from trainer.training.setup import Setup


class Reached(Exception):
    pass


def raise_reached(*_):
    raise Reached


@pytest.fixture(scope="module")
def run(tmp_path_factory, base, data):
    folder = tmp_path_factory.mktemp("run")
    usertune.train(tiny.settings(base, data), out=folder)
    return folder


USES_OF_THE_LOOP = {
    "train": lambda config, run, out: usertune.train(config, out=out),
    "gradient canaries": lambda config, run, out: usertune.audit(run, attacks=["canaries"], canaries=20),
    "text canaries": lambda config, run, out: usertune.audit(
        run, attacks=["canaries"], canaries=20, canary_kind="text"
    ),
    "personalize": lambda config, run, out: usertune.personalize(run),
}


@pytest.mark.parametrize("use", USES_OF_THE_LOOP.values(), ids=USES_OF_THE_LOOP)
def test_all_steps_are_taken_by_the_one_loop(tmp_path, config, run, monkeypatch, use):
    monkeypatch.setattr(Loop, "run", raise_reached)
    with pytest.raises(Reached):
        use(config, run, tmp_path / "out")


def test_the_survey_starts_from_the_weights_that_training_does(tmp_path, config, data, monkeypatch):
    monkeypatch.setattr(Setup, "starting_weights", raise_reached)
    with pytest.raises(Reached):
        usertune.plan(data, config=config, epsilon=8, steps=4, budget=8, out=tmp_path / "plan.yaml")
    with pytest.raises(Reached):
        usertune.train(config, out=tmp_path / "run")


def test_the_loop_gives_each_step_its_own_noise_and_a_later_start_replays_it(config):
    harness = Harness(config)

    def changes_over(steps):
        loop = Loop(harness.job, harness.step)
        results = loop.run(itertools.repeat(Batch([])), harness.secret, steps)
        weights = [harness.job.base.weights, *(jax.tree.map(np.array, loop.state.weights) for _ in results)]
        return np.diff([tiny.flat(step) for step in weights], axis=0)

    whole = changes_over(range(4))
    assert np.abs(np.corrcoef(whole) - np.eye(4)).max() < 0.06
    np.testing.assert_allclose(changes_over(range(2, 4)), whole[2:], atol=1e-4)
