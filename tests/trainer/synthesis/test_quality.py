"""Each measure of synthetic texts against an independent reference, and the verdict on made-up sources."""

import collections
import itertools
import math
import random
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics
from threadpoolctl import threadpool_limits

from pipelines.dataset import Example, Message, open_dataset
from pipelines.dataset.writer import write_corpus, write_dataset
from trainer.synthesis.quality import distance, overlap
from trainer.synthesis.quality.bootstrap import Replicated, difference, redraws_of
from trainer.synthesis.quality.classifier import LabellingTest, predict_labels
from trainer.synthesis.quality.distance import EmbeddedTexts, energy_distance
from trainer.synthesis.quality.real_texts import draw_across_users, share_users
from trainer.synthesis.quality.scores import score_sources
from trainer.synthesis.quality.sources import ComparedSources
from trainer.synthesis.quality.texts import TextForm, words_of
from trainer.synthesis.quality.verdict import judge
from trainer.synthesis.quality.word_counts import distinct_shares, length_scores, repeated_share

PLAIN = TextForm(None, conversations=False)
LABELS = ["a", "b", "c"]
VOCABULARY = 90


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, more make these small sums several times slower."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def as_texts(texts, labels=None):
    return [PLAIN.of_text(text, labels[at] if labels else 0, at) for at, text in enumerate(texts)]


def embedded(vectors, writers, rng):
    return EmbeddedTexts(vectors, np.array(writers), redraws_of(writers, rng))


def made_up(count, realism, seed):
    """A real word is one of the first 60, and hints at the label. Any other is one of the last 30."""
    rng = random.Random(seed)

    def word(label):
        if rng.random() >= realism:
            return rng.randrange(60, VOCABULARY)
        return 20 * (label if rng.random() < 0.35 else rng.randrange(3)) + rng.randrange(20)

    labels = [rng.choice([0, 0, 1, 2]) for _ in range(count)]
    return as_texts([" ".join(f"w{word(label)}" for _ in range(10)) for label in labels], labels)


def mislabelled(texts):
    return [text._replace(label_number=number % 3) for number, text in enumerate(texts)]


def bag_of_words(texts):
    counts = np.array([np.bincount([int(word[1:]) for word in text.split()], minlength=VOCABULARY) for text in texts])
    return counts / np.linalg.norm(counts, axis=1, keepdims=True)


def judged(synthetic, held_out_users=200, labels=(), floor_realism=0.02, **more):
    size, held_out = len(synthetic), made_up(held_out_users, 1, "held out")
    ceiling = made_up(size, 1, "ceiling")
    equal = {"floor": made_up(size, floor_realism, "floor"), **more, "synthetic": synthetic, "ceiling": ceiling}
    sources = ComparedSources(equal, {}, held_out, held_out, {})
    scores = score_sources(sources, labels, bag_of_words, (text.text for text in ceiling))
    return scores | judge(scores)


def test_the_energy_distance_of_two_normals_is_the_closed_form(rng):
    first, second = (
        EmbeddedTexts(rng.normal(mean, 1, (size, 1)), np.arange(size), np.ones((1, size)))
        for mean, size in ((0, 2000), (1, 1500))
    )
    # The mean of a folded normal, whose variance before folding is 2.
    between, within = 2 / math.sqrt(math.pi) * math.exp(-1 / 4) + math.erf(1 / 2), 2 / math.sqrt(math.pi)
    assert energy_distance(first, second).value == pytest.approx(math.sqrt(2 * between - 2 * within), abs=0.05)


def test_each_replicate_of_the_distance_is_a_plain_loop_over_the_redrawn_users(rng, monkeypatch):
    monkeypatch.setattr(distance, "_TEXTS_IN_A_BLOCK", 16)
    first = embedded(rng.normal(0, 1, (50, 3)), [number % 31 for number in range(50)], rng)
    second = embedded(rng.normal(1, 1, (35, 3)), range(35), rng)
    found = energy_distance(first, second)

    def mean(pairs):
        return np.mean([math.dist(one, other) for one, other in pairs])

    for replicate in (0, 1, 1000):
        drawn = [
            [(texts.writers_N[at], texts.vectors_NxD[at]) for at in np.repeat(range(len(weights)), weights.astype(int))]
            for texts in (first, second)
            for weights in [texts.weights_RxN[replicate]]
        ]
        between = mean((x, y) for (_, x), (_, y) in itertools.product(*drawn))
        within = [mean((x, y) for (a, x), (b, y) in itertools.combinations(one, 2) if a != b) for one in drawn]
        assert found.values_R[replicate] == pytest.approx(math.sqrt(2 * between - sum(within)))
    assert energy_distance(first, embedded(second.vectors_NxD, [0] * 35, rng)).value is None


def test_lengths_and_diversity_are_as_counted_by_hand():
    assert words_of("It's @United, 你好!") == ["it", "s", "united", "你", "好"]
    short, long = as_texts(["a b", "A, b!", "c", "🙂", "🙁"]), as_texts(["a b c d e f g", "a a a"])
    scores = length_scores(long, as_texts(["x", "x y"]))
    assert (scores["length_median"], scores["length_gap"]) == (5, ((3 - 1) + (7 - 2)) / 2)
    assert repeated_share(short) == pytest.approx(1 / 5)
    # Both are taken over the five words, and the two pairs, that the shorter one has.
    assert distinct_shares({"short": short, "long": long}, 1) == {"short": 3 / 5, "long": 1}
    assert distinct_shares({"short": short, "long": long}, 2) == {"short": 1 / 2, "long": 1}
    assert distinct_shares({"short": short, "long": long}, 3) == {"short": None, "long": None}


def test_copies_are_those_that_a_plain_search_finds(monkeypatch):
    monkeypatch.setattr(overlap, "_HASHES_AT_ONCE", 50)
    rng = random.Random(0)
    training, texts = ([" ".join(rng.choices("abc", k=rng.randint(3, 16))) for _ in range(200)] for _ in range(2))

    def holds_a_passage(text):
        passages = [" ".join(text.split()[start : start + 8]) for start in range(len(text.split()) - 7)]
        return any(passage in other for passage in passages for other in training)

    expected = {
        "copied_whole": np.mean([text in training for text in texts]),
        "copied_passage": np.mean([text in training or holds_a_passage(text) for text in texts]),
    }
    assert 0 < expected["copied_whole"] < expected["copied_passage"] < 1
    shouted = as_texts([f"{text.upper()}!" for text in texts])
    assert overlap.copied_shares({"own": shouted, "new": as_texts(["z"])}, iter(training)) == {
        "own": expected,
        "new": {"copied_whole": 0, "copied_passage": 0},
    }


def test_the_search_for_copies_does_not_hold_the_training_text(monkeypatch):
    monkeypatch.setattr(overlap, "_HASHES_AT_ONCE", 500)
    words = " ".join(f"w{number}" for number in range(207))
    tracemalloc.start()
    overlap.copied_shares({"own": as_texts(["a"])}, itertools.repeat(words, 250))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 200 * 250  # what the passages' hashes alone would take


def test_accuracy_and_macro_f1_are_sklearns(rng):
    held_out = made_up(300, 1, 0)
    truth, answers = [text.label_number for text in held_out], predict_labels(made_up(100, 1, 1), held_out)
    answers[:20] = 3  # a label that no held-out text has
    test = LabellingTest(held_out, 4, rng)
    for scores, given in ((test.score_answers(answers), answers), (test.score_commonest_label(), [0] * 300)):
        assert scores.accuracy.value == pytest.approx(100 * metrics.accuracy_score(truth, given))
        assert scores.macro_f1.value == pytest.approx(
            100 * metrics.f1_score(truth, given, labels=[0, 1, 2], average="macro", zero_division=0)
        )
    assert set(predict_labels(as_texts(["a", "b"], [2, 2]), held_out)) == {2}
    assert set(predict_labels(as_texts(["!", "?", "."], [0, 1, 1]), held_out)) == {1}


def test_an_interval_counts_users_and_not_texts(rng):
    # Each of 100 users has five texts, which are all labelled rightly or all wrongly.
    held_out = [PLAIN.of_text("x", 0, number // 5) for number in range(500)]
    accuracy = LabellingTest(held_out, 2, rng).score_answers(np.arange(500) // 250).accuracy
    margin = 1.96 * 100 * math.sqrt(0.5 * 0.5 / 100)
    assert accuracy.interval == pytest.approx([50 - margin, 50 + margin], abs=1.3)
    assert LabellingTest(held_out[:100], 2, rng).score_commonest_label().accuracy.interval is None

    # A paired difference has none of the noise that both scores share.
    ahead = Replicated(accuracy.values_R + 2)
    assert difference(ahead, accuracy) == {"difference": 2, "interval": pytest.approx([2, 2])}
    widened = difference(ahead._replace(further_noise=3), accuracy._replace(further_noise=4))
    assert widened["interval"] == pytest.approx([2 - 1.96 * 5, 2 + 1.96 * 5])


@pytest.mark.slow
def test_two_sources_that_are_alike_seldom_seem_to_differ(rng):
    test = LabellingTest(made_up(1500, 1, "held out"), 3, rng)
    sources = [made_up(100, 1, seed) for seed in range(20)]
    bare = [test.score_source(source).macro_f1 for source in sources]
    widened = [f1._replace(further_noise=test.luck_of_the_draw(one)) for f1, one in zip(bare, sources, strict=True)]

    def share_that_differ(scores):
        return np.mean([math.prod(difference(*pair)["interval"]) > 0 for pair in itertools.combinations(scores, 2)])

    assert share_that_differ(widened) <= 0.05 < share_that_differ(bare)


def test_a_good_source_lies_between_the_floor_and_the_ceiling():
    scores = judged(made_up(200, 0.75, "good"), 400, LABELS, unresampled=mislabelled(made_up(200, 0.3, "worse")))
    order = "floor", "unresampled", "synthetic", "ceiling"
    distances = [scores["sources"][name]["distance"] for name in order]
    floor, unresampled, own, ceiling = (scores["classifier"]["sources"][name]["macro_f1"] for name in order)
    assert distances == sorted(distances, reverse=True) and floor < own < ceiling
    assert scores["progress"] == pytest.approx(
        {
            "distance": (distances[0] - distances[2]) / (distances[0] - distances[3]),
            "macro_f1": (own - floor) / (ceiling - floor),
        }
    )
    assert scores["gain_from_resampling"]["macro_f1"]["difference"] == pytest.approx(own - unresampled)
    assert (scores["verdict"], scores["warnings"]) == ("better_than_floor", [])
    assert f"get {int(100 * min(scores['progress'].values()))}% to" in scores["headline"]
    assert "by distance it helped" in scores["reasons"][-1] and "by macro-F1 it helped" in scores["reasons"][-1]


def test_the_verdict_does_not_flatter():
    worse = judged(made_up(60, 0.1, 1), floor_realism=0.5, unresampled=made_up(60, 0.9, 2))
    assert worse["verdict"] == "no_better_than_floor" and worse["progress"]["distance"] < 0
    assert "did harm" in worse["reasons"][-1]
    assert all(judged(made_up(60, 0.5, seed), floor_realism=0.5)["verdict"] != "better_than_floor" for seed in range(4))
    for few, words in ((judged(made_up(60, 1, 1), 12), "held-out users"), (judged(made_up(1, 1, 1)), "texts")):
        assert few["verdict"] == "unclear" and f"too few {words}" in few["headline"]
        assert few["progress"] == {"distance": None}

    useless = judged(mislabelled(made_up(60, 1, 1)), labels=LABELS)
    assert useless["verdict"] == "unclear" and "does not clearly beat guessing" in useless["reasons"][1]

    copied = judged(made_up(60, 1, "ceiling")[:30] * 2)["warnings"]
    assert "100.0% of the synthetic texts equal a training text" in copied[0] and "50.0%" in copied[1]
    (warning,) = judged(as_texts([f"w{number} w0" for number in range(60)]))["warnings"]
    assert "has 2 words, and the median real one 10" in warning


def test_no_user_dominates_the_real_texts(tmp_path, rng):
    def texts(user, count, label="a"):
        return [Example(f"{user} {number}", label=label) for number in range(count)]

    people = {f"u{user}": texts(user, 3) for user in range(40)} | {"busy": texts("busy", 900)}
    others = {f"v{user}": texts("other", 1, "unheard of") for user in range(9)}
    write_dataset(
        tmp_path / "users", {"train": people | others, "test": {"u3": ["x"]}, "validation": {"new": ["x"]}}, "p"
    )
    dataset, form = open_dataset(tmp_path / "users"), TextForm(["A"], conversations=False)
    train = dataset.split("train")

    drawn = draw_across_users(train, form, 1000, rng)
    by_user = collections.Counter(text.text.split()[0] for text in drawn)
    assert len({text.text for text in drawn}) == len(drawn) == 120 + by_user["busy"]
    assert 3 < by_user["busy"] <= 0.05 * len(drawn)
    assert len({(text.writer, text.text.split()[0]) for text in drawn}) == len(by_user) == 41
    assert len({text.writer for text in draw_across_users(train, form, 41, rng)}) == 41
    assert share_users(dataset.split("test"), train) and not share_users(dataset.split("validation"), train)

    write_corpus(tmp_path / "corpus", {"train": ["x", "y", "z"]})
    corpus = open_dataset(tmp_path / "corpus")
    assert sorted(text.text for text in draw_across_users(corpus.split("train"), PLAIN, 9, rng)) == ["x", "y", "z"]
    assert draw_across_users(corpus.split("test"), PLAIN, 9, rng) == []


def test_a_real_conversation_gets_the_form_of_a_sampled_one():
    form, turns = TextForm(None, conversations=True), (Message("user", "Hi"), Message("assistant", "Hello"))
    real = form.of_example(Example("user: Hi\n\nassistant: Hello", messages=turns), 0)
    assert real == form.of_text("Hi\nassistant:Hello\nuser:", 0, 0) and real.text == "user: Hi\nassistant: Hello"
    assert form.of_example(Example("No turns"), 0) is None
