"""Applies every measure to every source, and compares the synthetic texts with the others."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from trainer.synthesis.quality.bootstrap import Replicated, difference, redraws_of
from trainer.synthesis.quality.classifier import LabellingScores, LabellingTest
from trainer.synthesis.quality.distance import EmbeddedTexts, energy_distance
from trainer.synthesis.quality.overlap import PASSAGE_WORDS, copied_shares
from trainer.synthesis.quality.sources import MAX_TRAINING_TEXTS, ComparedSources
from trainer.synthesis.quality.texts import ComparedText
from trainer.synthesis.quality.word_counts import distinct_shares, length_scores, repeated_share

log = logging.getLogger("usertune")

Embed = Callable[[Sequence[str]], np.ndarray]


def score_sources(
    sources: ComparedSources, labels: Sequence[str], embed: Embed, training_texts: Iterable[str]
) -> dict[str, Any]:
    """Returns the scores that docs/reference/synthetic-scores.md lists. The same texts get the same ones."""
    rng = np.random.default_rng(0)
    rows = _word_scores(sources, training_texts)
    distances = _distances(sources, embed, rng)
    for name, distance in distances.items():
        rows[name] |= _fields("distance", distance)
    # Each of these is better where it is higher.
    merits = {"distance": {name: Replicated(-distance.values_R) for name, distance in distances.items()}}
    classifier = None
    if labels:
        with threadpool_limits(1):  # The fits are small, and more threads only wait for each other.
            classifier, merits["macro_f1"] = _classifier_scores(sources, labels, rng)
    return {
        "texts": len(sources.equal["synthetic"]),
        "held_out_texts": len(sources.held_out),
        "held_out_users": len({text.writer for text in sources.held_out}),
        "passage_words": PASSAGE_WORDS,
        "sources": rows,
        "classifier": classifier,
        "progress": {measure: _progress(by_source) for measure, by_source in merits.items()},
        "gain_over_floor": _gains_over("floor", merits),
        "gain_from_resampling": _gains_over("unresampled", merits),
    }


def _word_scores(sources: ComparedSources, training_texts: Iterable[str]) -> dict[str, dict[str, Any]]:
    everything = sources.equal | {"held_out": sources.held_out}
    words, pairs = distinct_shares(everything, 1), distinct_shares(everything, 2)
    log.info("Reading the training text, to find copies of it.")
    # The ceiling is training text itself.
    copied = copied_shares({name: texts for name, texts in everything.items() if name != "ceiling"}, training_texts)
    # More texts have more repeats, so those are compared only among equally many.
    size = len(sources.equal["synthetic"])
    return {
        name: {
            **dict.fromkeys(("distance", "distance_interval", "copied_whole", "copied_passage")),
            **length_scores(texts, sources.held_out),
            "distinct_words": words[name],
            "distinct_pairs": pairs[name],
            "repeated": repeated_share(texts[:size]) if len(texts) >= size else None,
            **copied.get(name, {}),
        }
        for name, texts in everything.items()
    }


def _distances(sources: ComparedSources, embed: Embed, rng: np.random.Generator) -> dict[str, Replicated]:
    def embedded(texts: Sequence[ComparedText]) -> EmbeddedTexts:
        writers = np.array([text.writer for text in texts])
        return EmbeddedTexts(embed([text.text for text in texts]), writers, redraws_of(writers, rng))

    log.info("Embedding %s texts.", f"{len(sources.held_out) + sum(map(len, sources.equal.values())):,}")
    held_out = embedded(sources.held_out)
    return {name: energy_distance(embedded(texts), held_out) for name, texts in sources.equal.items()}


def _classifier_scores(
    sources: ComparedSources, labels: Sequence[str], rng: np.random.Generator
) -> tuple[dict[str, Any], dict[str, Replicated]]:
    """Returns the result's `classifier`, and the macro-F1 of each source as it is compared with another's."""
    log.info("Training a classifier on each source.")
    test, training = LabellingTest(sources.test, len(labels), rng), sources.equal | sources.larger
    scores: dict[str, LabellingScores] = {"commonest_label": test.score_commonest_label()}
    scores |= {name: test.score_source(texts) for name, texts in training.items()}
    compared = {name: scores[name].macro_f1 for name in sources.equal}
    for name in [name for name in compared if name != "ceiling"]:
        compared[name] = compared[name]._replace(further_noise=test.luck_of_the_draw(training[name]))
    result = {
        "tested_texts": len(sources.test),
        "tested_users": len({text.writer for text in sources.test}),
        "tested_labels": len({text.label_number for text in sources.test}),
        "commonest_label": labels[test.commonest_label],
        "max_training_texts": MAX_TRAINING_TEXTS,
        "sources": {
            name: {"texts": len(training.get(name, ()))} | _fields("accuracy", accuracy) | _fields("macro_f1", f1)
            for name, (accuracy, f1) in scores.items()
        },
    }
    return result, compared


def _fields(name: str, score: Replicated) -> dict[str, Any]:
    return {name: score.value, f"{name}_interval": score.interval}


def _progress(merits: Mapping[str, Replicated]) -> float | None:
    """Returns how far the synthetic texts are from the floor, at 0, to the ceiling, at 1.

    It is None unless the ceiling is above the floor beyond chance, since otherwise there is no scale.
    """
    if "floor" not in merits:
        return None
    span = difference(merits["ceiling"], merits["floor"])
    if not span["interval"] or span["interval"][0] <= 0:
        return None
    return difference(merits["synthetic"], merits["floor"])["difference"] / span["difference"]


def _gains_over(other: str, merits: Mapping[str, Mapping[str, Replicated]]) -> dict[str, Any] | None:
    """Returns how much better the synthetic texts are than another source by each measure, if there is that source."""
    if other not in merits["distance"]:
        return None
    return {measure: difference(by_source["synthetic"], by_source[other]) for measure, by_source in merits.items()}
