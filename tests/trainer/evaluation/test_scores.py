"""Scores and their standard errors against plain formulas, and the verdicts that follow from them."""

import numpy as np
import pytest
from scipy import stats

from trainer.data.tasks import with_label
from trainer.evaluation.scores import Scored, classifier_scores, language_scores
from trainer.evaluation.verdict import Verdict, judge_classifier, judge_language_model, with_length_caveat
from trainer.inference.scoring import Score
from trainer.models.encoded import EncodedExample

LABELS = ["negative", "neutral", "positive"]


def classified(truth, predicted, users=None, base=None):
    examples = [with_label(np.array([1, 2], np.int32), label) for label in truth]
    base = np.ones(len(truth), int) if base is None else base
    release, starting = ([Score(1.0, 1, label) for label in labels] for labels in (predicted, base))
    users = np.arange(len(truth)) if users is None else users
    return classifier_scores(Scored(examples, users, release, starting), LABELS)


def modelled(losses, base_losses, users, lengths=None, vocabulary=5000):
    rng = np.random.default_rng(0)
    lengths = [10] * len(losses) if lengths is None else lengths
    examples = [EncodedExample.all_in_loss(rng.integers(vocabulary, size=length + 1)) for length in lengths]
    release, base = ([Score(x * n, n, 0) for x, n in zip(one, lengths, strict=True)] for one in (losses, base_losses))
    return language_scores(Scored(examples, np.asarray(users), release, base), vocabulary)


def test_a_classifiers_scores_are_those_of_a_worked_example():
    truth, predicted = [0] * 6 + [1] * 3 + [2], [0, 0, 0, 0, 1, 2, 1, 1, 0, 2]
    scores = classified(truth, predicted)
    assert scores["confusion"] == [[4, 1, 1], [1, 2, 0], [0, 0, 1]]
    assert (scores["accuracy"], scores["majority_accuracy"], scores["majority_label"]) == (70, 60, "negative")
    assert scores["recall"] == pytest.approx({"negative": 400 / 6, "neutral": 200 / 3, "positive": 100})
    assert scores["macro_f1"] == pytest.approx(100 * np.mean([8 / 11, 4 / 6, 2 / 3]))
    assert scores["standard_errors"]["accuracy"] == pytest.approx(stats.sem(100 * np.equal(truth, predicted)))
    assert scores["standard_errors"]["recall"]["positive"] is None


def test_copies_of_a_users_example_do_not_shrink_the_standard_error():
    losses = np.random.default_rng(0).normal(4, 0.5, 40)
    once = modelled(losses, losses + 0.1, range(40))
    tenfold = modelled(np.repeat(losses, 10), np.repeat(losses, 10) + 0.1, np.repeat(range(40), 10))
    assert once["standard_errors"]["loss"] == pytest.approx(stats.sem(losses))
    assert tenfold["standard_errors"]["loss"] == pytest.approx(stats.sem(losses)) and tenfold["users"] == 40
    assert (once["loss_gain"], once["standard_errors"]["loss_gain"]) == pytest.approx((0.1, 0))


def test_the_mean_over_users_counts_a_long_text_once():
    scores = modelled([2.0, 4.0], [3.0, 3.0], [0, 1], lengths=[90, 10])
    assert (scores["loss"], scores["user_mean_loss"]) == pytest.approx((2.2, 3.0))


@pytest.mark.parametrize(
    ("gain", "spread", "users", "verdict"),
    [
        (0.1, 0.05, 50, "improved"),
        (-0.1, 0.05, 50, "not_improved"),
        (0.02, 1.0, 50, "unclear"),
        (0.002, 0.001, 50, "unclear"),
        (0.5, 0.01, 4, "unclear"),
    ],
)
def test_a_language_model_must_gain_beyond_chance_and_enough_to_notice(gain, spread, users, verdict):
    gains = gain + spread * np.resize([1, -1], users)
    assert judge_language_model(modelled(4 - gains, np.full(users, 4.0), range(users))).verdict == verdict


def test_a_model_that_beats_only_its_random_start_has_not_improved():
    scores = modelled(np.full(50, 3.0), np.full(50, 9.0), range(50), vocabulary=8)
    assert scores["unigram_loss"] == pytest.approx(np.log(8), abs=0.05)
    assert judge_language_model(scores).verdict == "not_improved"
    assert "how common" in judge_language_model(scores).reason


def test_a_collapsed_classifier_has_not_improved_though_it_beats_the_majority():
    truth = np.repeat([0, 1, 2], [78, 24, 18])
    predicted = np.where(np.isin(np.arange(120), [80, 81, 119]), truth, 0)
    scores = classified(truth, predicted)
    assert scores["accuracy"] > scores["majority_accuracy"] > scores["base_accuracy"]
    verdict = judge_classifier(scores)
    assert verdict.verdict == "not_improved" and "'negative' for 117 of 120" in verdict.reason


@pytest.mark.parametrize(
    ("share_right", "size", "verdict"), [(0.8, 600, "improved"), (0.0, 600, "not_improved"), (0.5, 8, "unclear")]
)
def test_a_classifier_must_beat_the_majority_beyond_chance(share_right, size, verdict):
    rng = np.random.default_rng(0)
    truth, guesses = rng.choice(3, (2, size), p=[0.5, 0.3, 0.2])
    predicted = np.where(rng.random(size) < share_right, truth, guesses)
    assert judge_classifier(classified(truth, predicted)).verdict == verdict


def test_a_classifier_that_only_keeps_its_starting_models_skill_has_not_improved():
    truth = np.resize([0, 1, 2], 300)
    good = np.where(np.arange(300) % 10, truth, (truth + 1) % 3)
    assert judge_classifier(classified(truth, good, base=good)).verdict == "not_improved"


def test_the_advice_says_when_the_gain_was_seen_on_only_the_start_of_many_examples():
    improved, worse = Verdict("improved", "Why.", "Read some."), Verdict("not_improved", "Why.", "Do not ship it.")
    advice = with_length_caveat(improved, 64, 0.55).advice
    assert advice.startswith("Read some. ") and "64 tokens at a time, and 55% of these examples are longer" in advice
    assert with_length_caveat(improved, 64, 0.05) == improved and with_length_caveat(worse, 64, 0.55) == worse
