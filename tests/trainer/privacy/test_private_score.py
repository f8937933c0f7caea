"""The private score: its sensitivity, its noise, its cost, and what the release says of it."""

import dataclasses
import json
import shutil

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import usertune
from pipelines.dataset import open_dataset
from tests import tiny
from trainer.config import ScoreConfig
from trainer.errors import TrainingError
from trainer.privacy.charges import Charge, total_cost
from trainer.privacy.queries.private_score import noised_total, score_mechanism, with_noise
from trainer.privacy.secret import Secret
from trainer.run_paths import RunPaths
from trainer.runs.metrics import read_metrics

BUDGET = ("privacy.noise_multiplier=null", "privacy.epsilon=8", "privacy.delta=1e-5")


def statement(run):
    return json.loads((run / "release" / "privacy.json").read_text())


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("scored") / "rows.jsonl"
    people = tiny.people(200)
    lines = [
        json.dumps({"user": user, "text": text, "label": tiny.for_every_task(text).label})
        for user, texts in people.items()
        for text in texts
    ]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def by_user(rows):
    usertune.prepare("table", rows, rows.parent / "by-user", label_field="label", test_share=0.5)
    return rows.parent / "by-user"


def test_no_user_moves_the_total_by_more_than_one(tmp_path):
    # With next to no noise, the grid that the total is rounded to is fine too.
    mechanism = dataclasses.replace(score_mechanism(ScoreConfig(epsilon=1), 1e-6), noise_multiplier=1e-9)
    people = tiny.people(20)

    def total(name, users):
        split = open_dataset(tiny.write_users(tmp_path / name, users)).split("train")

        def measure(user, examples):
            words = [len(example.text) for example in split.read([(user, number) for number in examples])]
            return np.array([np.nan if sum(words) % 7 == 0 else sum(words), len(examples)], float)

        return noised_total(split, measure, 2, mechanism, Secret.from_seed(0))

    everyone = total("everyone", people)
    moves = [np.linalg.norm(everyone - total(user, {u: t for u, t in people.items() if u != user})) for user in people]
    assert max(moves) == pytest.approx(1) and min(moves) == pytest.approx(0, abs=1e-12)


def test_the_noise_is_the_gaussian_that_the_epsilon_needs(data):
    mechanism = score_mechanism(ScoreConfig(epsilon=1), 1e-6)
    assert mechanism.noise_multiplier == pytest.approx(dp_accounting.get_sigma_gaussian(1, 1e-6), rel=2e-3)
    split = open_dataset(data).split("train")
    drawn = noised_total(split, lambda *_: np.zeros(5000), 5000, mechanism, Secret.from_seed(0))
    assert stats.kstest(drawn / mechanism.noise_multiplier, "norm").pvalue > 0.001


def test_the_last_digits_of_a_noised_total_do_not_give_the_exact_one_away():
    mechanism, true_users = score_mechanism(ScoreConfig(epsilon=1), 1e-6), 150
    noised = with_noise(np.full(200, true_users / 2**0.5), mechanism, Secret.from_seed(0))
    noise_if_true = noised - true_users / 2**0.5
    # Unrounded, the true count is the only one that leaves a float32, in every entry.
    assert (np.abs(noise_if_true.astype(np.float32) - noise_if_true) < 1e-13).sum() <= 2
    assert (noised * 64 == np.rint(noised * 64)).all()


def test_only_one_score_shares_a_runs_cost_and_only_if_that_run_is_among_the_charges():
    mechanism = score_mechanism(ScoreConfig(epsilon=1), 1e-6)

    def charge(id, kind, epsilon, apart_from=None):
        fields = {"unit": "person", "mechanism": mechanism, "delta": 1e-6, "apart_from": apart_from}
        return Charge(id=id, kind=kind, epsilon=epsilon, **fields)

    training, first, second = charge("t", "training", 2), charge("a", "score", 3, "t"), charge("b", "score", 1, "t")
    assert (total_cost([first, training]).epsilon, total_cost([first, training]).delta) == (3, 1e-6)
    assert total_cost([first, second, training]).epsilon == 4
    assert total_cost([first, charge("other", "training", 2)]).epsilon == 5


def test_a_score_of_other_users_costs_nothing_more_and_is_near_the_exact_one(tmp_path, config, by_user):
    overrides = f"data={by_user}", *BUDGET, "privacy.score={epsilon: 7, examples_per_user: 9}", "training.steps=12"
    result = usertune.train(config, *overrides, "execution.validation_steps=5", out=tmp_path)
    score_charge, training = statement(tmp_path)["charges"]
    assert score_charge["apart_from"] == training["id"] and 7.98 < training["epsilon"] <= 8
    assert (result["epsilon"], result["delta"]) == (training["epsilon"], 1e-5)
    assert usertune.verify(tmp_path)["epsilon"] == result["epsilon"]
    score, exact = statement(tmp_path)["score"], usertune.evaluate(tmp_path, split="test")
    assert 0 < abs(score["loss_gain"] - exact["user_mean_loss_gain"]) < 5 * score["noise"] < 0.06
    card = (tmp_path / "release" / "README.md").read_text()
    assert f"{abs(score['loss_gain']):.3f} nats" in card and "one window of 16 tokens" in card

    logged = {
        row["step"]: row["validation_loss"] for row in read_metrics(RunPaths(tmp_path)) if "validation_loss" in row
    }
    assert list(logged) == [5, 10, 12] and logged[12] == pytest.approx(usertune.evaluate(tmp_path)["loss"], abs=1e-5)

    released = tiny.snapshot(tmp_path / "release")
    shutil.rmtree(tmp_path / "release")
    usertune.train(config, *overrides, out=tmp_path)
    assert tiny.snapshot(tmp_path / "release") == released


def test_a_score_of_the_same_users_adds_and_stays_within_the_budget(tmp_path, config, families, rows):
    usertune.prepare("table", rows, tmp_path / "data", label_field="label", split_by="example", test_share=0.5)
    overrides = *families["roberta"], f"data={tmp_path / 'data'}", *BUDGET, "privacy.score.examples_per_user=9"
    with pytest.raises(TrainingError, match="has only ε = 8 left"):
        usertune.train(config, *overrides, "privacy.score.epsilon=8", out=tmp_path / "run")
    result = usertune.train(config, *overrides, "privacy.score.epsilon=6", out=tmp_path / "run")
    score_charge, training = statement(tmp_path / "run")["charges"]
    assert score_charge["apart_from"] is None and training["epsilon"] <= 2
    assert result["epsilon"] == pytest.approx(score_charge["epsilon"] + training["epsilon"])
    assert 7.98 < result["epsilon"] <= 8 and 0.999e-5 < result["delta"] <= 1e-5
    score, exact = statement(tmp_path / "run")["score"], usertune.evaluate(tmp_path / "run", split="test")
    assert 0 < abs(score["accuracy"] - exact["user_mean_accuracy"]) < 5 * score["noise"] < 10


def test_an_empty_split_gives_a_score_without_figures(tmp_path, config):
    usertune.train(config, "privacy.score={epsilon: 1}", out=tmp_path)
    assert statement(tmp_path)["score"]["users"] is None
    assert "Too few users were held out" in (tmp_path / "release" / "README.md").read_text()
