"""Each way of choosing a user's examples, against a plain loop over that user alone."""

import random

import numpy as np
import pytest
import torch
import transformers

from pipelines.dataset import open_dataset
from tests import tiny
from tests.trainer.harness import Harness
from trainer.inference import scoring

ULS = ("privacy.group_size=2",)
ELS = ("privacy={method: els, noise_multiplier: 1, batch_size: 2, group_size: 2}",)


def own_words(user):
    """Texts of all lengths from 1 to 13, that begin with the user's own word."""
    rng = random.Random(user)
    return [" ".join([tiny.WORDS[user], *rng.choices(tiny.WORDS, k=more)]) for more in rng.sample(range(13), 13)]


def tokens_of(text):
    return tuple(tiny.VOCABULARY.index(word) for word in f"[BOS] {text} [EOS]".split())


@pytest.mark.parametrize("method", [ULS, ELS], ids=["uls", "els"])
@pytest.mark.parametrize("selection", ["longest", "shortest", "highest_perplexity", "lowest_perplexity"])
def test_a_user_gives_their_best_examples_at_every_step(tmp_path, config, base, method, selection):
    users = {str(user): own_words(user) for user in range(3)} | {"few": ["w9 w9"]}
    dataset = open_dataset(tiny.write_users(tmp_path / "data", users))
    model = transformers.GPT2LMHeadModel.from_pretrained(base)

    def measure(tokens):
        ids = torch.tensor([tokens])
        return model(ids, labels=ids).loss.item() if "perplexity" in selection else len(tokens)

    falling = selection in ("longest", "highest_perplexity")
    best = [one for texts in users.values() for one in sorted(map(tokens_of, texts), key=measure, reverse=falling)[:2]]
    harness = Harness(config, *method, f"privacy.selection={selection}", rate=1.0)
    units_at = harness.units_by_step(dataset.split("train"))
    for step in (0, 5):
        assert sorted(tuple(example.tokens) for unit in units_at(step) for example in unit) == sorted(best)


def test_no_two_users_are_ever_scored_together(tmp_path, config, monkeypatch):
    dataset = open_dataset(tiny.write_users(tmp_path / "data", {str(user): own_words(user) for user in range(4)}))
    calls, score = [], scoring.Scorer.__call__
    monkeypatch.setattr(scoring.Scorer, "__call__", lambda *given: calls.append(given[-1]) or score(*given))
    Harness(config, *ULS, "privacy.selection=lowest_perplexity", rate=1.0).draw(dataset=dataset)
    assert [{example.tokens[1] for example in call} for call in calls] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("selection", ["shortest", "lowest_perplexity", "highest_perplexity"])
def test_an_example_that_the_task_cannot_use_is_chosen_last(tmp_path, config, families, selection):
    def form(text):
        return tiny.for_every_task(text) if text.startswith("w5") else text

    dataset = open_dataset(tiny.write_users(tmp_path / "data", {"one": ["w1", "w5 w6 w7 w8", "w2"]}, form=form))
    harness = Harness(config, *families["llama"], f"privacy.selection={selection}", rate=1.0)
    ((example,),) = harness.draw(dataset=dataset)
    assert example.tokens[example.in_loss].tolist() == [6, 7, 8, 31]


def test_chunks_are_full_windows_at_every_offset_across_a_users_records(tmp_path, config):
    users = {"long": own_words(0)[:6], "short": ["w1 w2", "w3"]}
    split = open_dataset(tiny.write_users(tmp_path / "data", users)).split("train")
    harness = Harness(config, *ULS, "privacy.selection=random_chunk", rate=1.0)
    units_at = harness.units_by_step(split)
    long, short = zip(*map(units_at, range(200)), strict=True)
    whole = tokens_of(" [EOS] ".join(users["long"]))
    windows = {whole[start : start + tiny.LENGTH + 1] for start in range(len(whole) - tiny.LENGTH)}
    assert {len(unit) for unit in long} == {2}
    assert {tuple(window.tokens) for unit in long for window in unit} == windows
    assert all(np.array_equal([window.tokens for window in unit], [tokens_of("w1 w2 [EOS] w3")]) for unit in short)
