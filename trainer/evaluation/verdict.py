"""Says whether a release beats the best that needs no training, and what to try next.

A release has `improved` only if it leads every such baseline by more than chance would explain, at 95% confidence over
users. It has `not_improved` if it trails one of them. Anything between is `unclear`.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats

Outcome = Literal["improved", "unclear", "not_improved"]

# In nats per token. It is 1% of the perplexity, and nobody would notice less.
_MIN_LOSS_GAIN = 0.01
_MIN_USERS = 10
# If this share of the examples is longer than what was scored, the advice says so.
_NOTABLE_SHARE_CUT = 0.1
# A classifier has collapsed if it gives the other labels less than this share of the times that they are right.
_COLLAPSED_SHARE = 0.2
# A label with a lower recall, in percent, is named.
_POOR_RECALL = 30

_TRY_MORE = "Train for longer, or on more users, or with a larger ε. Each new run adds to the privacy cost."
_SCORE_MORE = "Score more held-out users (--max-examples 0), or train for longer, on more users or with a larger ε."


class Verdict(NamedTuple):
    """The outcome, the reason for it, and what to do next. The last two are sentences."""

    verdict: Outcome
    reason: str
    advice: str


def judge_language_model(scores: Mapping[str, Any]) -> Verdict:
    """Compares a release's loss with the lower of its starting model's and that of guessing tokens by frequency."""
    if scores["base_loss"] <= scores["unigram_loss"]:
        lead, baseline = "loss_gain", f"the starting model's {scores['base_loss']:.3f}"
    else:
        lead, baseline = (
            "gain_over_unigram",
            f"{scores['unigram_loss']:.3f} for guessing each token by how common it is",
        )
    comparison = f"Its loss is {scores['loss']:.3f}, against {baseline}"
    if scores[lead] <= 0:
        advice = f"Do not ship it. If you set the learning rate yourself, lower it. Otherwise: {_lower(_TRY_MORE)}"
        return Verdict("not_improved", f"{comparison}. Lower is better.", advice)
    if not _is_beyond_chance(scores, lead):
        return Verdict("unclear", f"{comparison}, but {_too_few(scores)}.", _SCORE_MORE)
    if scores[lead] < _MIN_LOSS_GAIN:
        return Verdict("unclear", f"{comparison}. That gain is real, but too small to notice.", _TRY_MORE)
    if scores["user_mean_loss_gain"] <= 0:
        return Verdict("unclear", f"{comparison}, but the average user gains nothing: a few long texts do.", _TRY_MORE)
    advice = "A lower loss does not show that its text is good. Read some with `usertune generate` before you ship it."
    return Verdict("improved", f"{comparison}, and the gain is beyond chance.", advice)


def with_length_caveat(judged: Verdict, sequence_length: int, share_cut: float) -> Verdict:
    """Adds to the advice on a language model that its gain was seen on only a part of many examples, if so."""
    if judged.verdict == "not_improved" or share_cut < _NOTABLE_SHARE_CUT:
        return judged
    caveat = (
        f"It was trained and scored on {sequence_length} tokens at a time, and {share_cut:.0%} of these examples are "
        "longer. Expect less gain further into a text, or none. To use longer texts, raise model.sequence_length."
    )
    return judged._replace(advice=f"{judged.advice} {caveat}")


def judge_classifier(scores: Mapping[str, Any]) -> Verdict:
    """Compares a release with its starting model, with always giving the commonest label, and with guessing."""
    confusion_KxK = np.array(scores["confusion"])
    true_K, predicted_K = confusion_KxK.sum(axis=1), confusion_KxK.sum(axis=0)
    total, favourite = true_K.sum(), int(predicted_K.argmax())
    if total - predicted_K[favourite] < _COLLAPSED_SHARE * (total - true_K[favourite]):
        reason = (
            f"It answers {scores['labels'][favourite]!r} for {predicted_K[favourite]:,} of {total:,} examples, of "
            f"which {true_K[favourite]:,} have that label. It has not learnt to tell the labels apart."
        )
        return Verdict("not_improved", reason, f"Do not ship it. {_TRY_MORE}")

    if scores["majority_accuracy"] >= scores["base_accuracy"]:
        lead = "gain_over_majority"
        baseline = f"{scores['majority_accuracy']:.1f}% for always answering {scores['majority_label']!r}"
    else:
        lead, baseline = "accuracy_gain", f"the starting model's {scores['base_accuracy']:.1f}%"
    comparison = f"Its accuracy is {scores['accuracy']:.1f}%, against {baseline}"
    # Guessing each label as often as it occurs has a macro-F1 of one over the number of labels.
    baseline_f1 = max(100 / np.count_nonzero(true_K), scores["base_macro_f1"])
    f1_lead = scores["macro_f1"] - baseline_f1
    f1_comparison = f"its macro-F1 is {scores['macro_f1']:.1f}, against {baseline_f1:.1f} with no training"
    is_f1_better = _exceeds_margin(f1_lead, scores["standard_errors"]["macro_f1"], scores["users"])
    if scores[lead] <= 0 and is_f1_better:
        advice = "It finds the rarer labels at the cost of the common one. Check in `recall` whether that suits you."
        return Verdict("unclear", f"{comparison}, but {f1_comparison}.", advice)
    if scores[lead] <= 0 or f1_lead <= 0:
        return Verdict("not_improved", f"{comparison}, and {f1_comparison}.", f"Do not ship it. {_TRY_MORE}")
    if not (_is_beyond_chance(scores, lead) and is_f1_better):
        return Verdict("unclear", f"{comparison}, but {_too_few(scores)}.", _SCORE_MORE)
    return Verdict("improved", f"{comparison}, and {f1_comparison}. Both are beyond chance.", _weakest_label(scores))


def _weakest_label(scores: Mapping[str, Any]) -> str:
    recall, label = min((recall, label) for label, recall in scores["recall"].items() if recall is not None)
    if recall < _POOR_RECALL:
        return f"It finds only {recall:.0f}% of the examples of {label!r}. If that label matters: {_lower(_TRY_MORE)}"
    return f"Its weakest label is {label!r}, of which it finds {recall:.0f}%. Check that this is enough for your use."


def _is_beyond_chance(scores: Mapping[str, Any], lead: str) -> bool:
    return _exceeds_margin(scores[lead], scores["standard_errors"][lead], scores["users"])


def _exceeds_margin(lead: float, standard_error: float | None, users: int) -> bool:
    if standard_error is None or users < _MIN_USERS:
        return False
    return lead > stats.t.ppf(0.975, users - 1) * standard_error


def _too_few(scores: Mapping[str, Any]) -> str:
    return f"with {scores['users']:,} held-out users that could be chance"


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
