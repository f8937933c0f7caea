import json

import numpy as np
import pytest
import torch
import transformers

import usertune
from tests import tiny
from trainer.errors import TrainingError
from usertune.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory, base, data):
    folder = tmp_path_factory.mktemp("run")
    usertune.train(tiny.settings(base, data), out=folder)
    return folder


def plain_loop(run, tuned_on, scored_on):
    model = transformers.GPT2LMHeadModel.from_pretrained(run / "release").eval()

    def loss(text):
        ids = torch.tensor([[tiny.VOCABULARY.index(word) for word in f"[BOS] {text} [EOS]".split()]])
        return model(ids, labels=ids).loss

    before, adam = loss(scored_on).item(), torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(3):
        adam.zero_grad()
        loss(tuned_on).backward()
        adam.step()
    return before, loss(scored_on).item()


def test_each_user_is_tuned_from_the_release_on_one_half_and_scored_on_the_other(tmp_path, run):
    users = {"ann": ["w7 w2 w7 w2 w9", "w7 w2 w7"], "bob": ["w20 w5 w11", "w1 w1 w8 w3"], "once": ["w4"]}
    data, before = tiny.write_users(tmp_path / "data", users), tiny.snapshot(run / "release")
    result = usertune.personalize(run, data=data, split="train", tuning="full", steps=3, learning_rate=0.003)
    either_way = [[plain_loop(run, *texts), plain_loop(run, *texts[::-1])] for texts in (users["ann"], users["bob"])]
    outcomes = [np.array([ann, bob]) for ann in either_way[0] for bob in either_way[1]]
    (losses,) = [one for one in outcomes if one[:, 0].mean() == pytest.approx(result["loss_before"], abs=1e-5)]
    change = losses[:, 1] - losses[:, 0]
    assert result["loss_after"] == pytest.approx(losses[:, 1].mean(), abs=1e-4)
    assert result["change"]["deviation"] == pytest.approx(change.std(ddof=1), abs=1e-4)
    assert (result["users"], result["eligible_users"], result["share_improved"]) == (2, 2, np.mean(change < 0))
    assert tiny.snapshot(run / "release") == before


def test_the_command_prints_the_spread_and_keeps_it_private(run, capfd):
    assert main(["personalize", str(run), "--users", "1"]) == 0
    kept = json.loads((run / "private" / "personalization-validation.json").read_text())
    assert f"{kept['loss_after']:.4f}" in capfd.readouterr().out
    assert kept["loss_after"] != kept["loss_before"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"steps": 0}, "--steps at 1"), ({"learning_rate": 0}, "above 0"), ({"tuning": "rgp"}, "lora or full")],
)
def test_a_bad_option_is_named(run, options, message):
    with pytest.raises(TrainingError, match=message):
        usertune.personalize(run, **options)


def test_a_split_with_no_user_of_two_examples_is_refused(tmp_path, run):
    with pytest.raises(TrainingError, match="has two examples"):
        usertune.personalize(run, split="train", data=tiny.write_users(tmp_path / "data", {"once": ["w4"]}))
