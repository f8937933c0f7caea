"""Says in plain words how good the synthetic texts are.

They are `better_than_floor` only if they lead it on every main measure by more than chance would explain, and
`no_better_than_floor` if they lead it on none. Anything between is `unclear`.
"""

import math
from collections.abc import Mapping
from typing import Any

from trainer.synthesis.quality.bootstrap import MIN_USERS

Scores = Mapping[str, Any]

# A share of copied or repeated texts is named if it is this far above the real texts' share, and beyond chance.
_NOTABLE_EXCESS = 0.01
# The median length is named if it differs from the real one by this factor.
_NOTABLE_LENGTH_RATIO = 1.5
_MEASURE_NAMES = {"distance": "distance", "macro_f1": "macro-F1"}


def judge(scores: Scores) -> dict[str, Any]:
    """Returns the `verdict`, its `headline`, the `reasons` for it, and `warnings` of what those measures miss."""
    verdict, headline = _outcome(scores)
    reasons = [_distance_reason(scores), _classifier_reason(scores), _resampling_reason(scores)]
    warnings = [_copying_warning(scores), _repeats_warning(scores), _length_warning(scores)]
    return {
        "verdict": verdict,
        "headline": headline,
        "reasons": list(filter(None, reasons)),
        "warnings": list(filter(None, warnings)),
    }


def _outcome(scores: Scores) -> tuple[str, str]:
    users, texts, gains = scores["held_out_users"], scores["texts"], scores["gain_over_floor"]
    if texts < MIN_USERS:
        return "unclear", f"There are too few texts to tell how good they are: {texts}, where it takes {MIN_USERS}."
    if users < MIN_USERS:
        return "unclear", (
            f"There are too few held-out users to tell how good the synthetic texts are: {users}, where it takes "
            f"{MIN_USERS}."
        )
    if gains is None:
        return "unclear", "Without the starting model's samples, it is unclear what training added to these texts."
    if all((gain["difference"] or 0) <= 0 for gain in gains.values()):
        return "no_better_than_floor", "The synthetic texts are no better than the starting model's."
    is_ahead = [_is_beyond_chance(gain) for gain in gains.values()]
    if not any(is_ahead):
        return "unclear", "The synthetic texts are not clearly better than the starting model's."
    if not all(is_ahead) or not _beats_guessing(scores):
        return "unclear", "The synthetic texts are clearly better than the starting model's by one measure only."
    if None in scores["progress"].values():
        return "better_than_floor", "The synthetic texts are better than the starting model's."
    shares = " to ".join(dict.fromkeys(map(_percent_of_the_way, sorted(scores["progress"].values()))))
    return "better_than_floor", (
        f"By these measures, the synthetic texts get {shares} of the way from the starting model's texts to real ones."
    )


def _is_beyond_chance(gain: Scores) -> bool:
    return gain["interval"] is not None and gain["interval"][0] > 0


def _beats_guessing(scores: Scores) -> bool:
    """Returns whether any classifier from the synthetic texts beats both ways to answer without reading a text."""
    if not (classifier := scores["classifier"]):
        return True
    own = classifier["sources"]["synthetic"]
    # Guessing each label as often as it occurs has a macro-F1 of one over the number of labels.
    guessing = max(100 / classifier["tested_labels"], classifier["sources"]["commonest_label"]["macro_f1"])
    return own["macro_f1_interval"] is not None and own["macro_f1_interval"][0] > guessing


def _percent_of_the_way(progress: float) -> str:
    return f"{math.floor(100 * min(progress, 1))}%"


def _distance_reason(scores: Scores) -> str | None:
    distances = {name: row["distance"] for name, row in scores["sources"].items()}
    if distances["synthetic"] is None:
        return None
    return (
        f"In meaning, they lie at a distance of {distances['synthetic']:.3f} from the held-out texts, "
        f"{_against(distances, '.3f')}.{_standing(scores, 'distance')}"
    )


def _classifier_reason(scores: Scores) -> str | None:
    if not scores["classifier"]:
        return None
    f1 = {name: row["macro_f1"] for name, row in scores["classifier"]["sources"].items()}
    return (
        f"A classifier that learns from them gets a macro-F1 of {f1['synthetic']:.1f} on the held-out users, "
        f"{_against(f1, '.1f')}.{_standing(scores, 'macro_f1')}"
        + ("" if _beats_guessing(scores) else " It does not clearly beat guessing.")
    )


def _against(values: Mapping[str, float | None], format_spec: str) -> str:
    names = {"floor": "the starting model's texts (the floor)", "ceiling": "real ones (the ceiling)"}
    known = [f"{values[key]:{format_spec}} for {name}" for key, name in names.items() if values.get(key) is not None]
    return "against " + " and ".join(known) if known else "with nothing to set beside it"


def _standing(scores: Scores, measure: str) -> str:
    """Returns the sentence, after a space, that places one score between the floor and the ceiling."""
    if not scores["gain_over_floor"]:
        return ""
    gain, progress = scores["gain_over_floor"][measure], scores["progress"][measure]
    if (gain["difference"] or 0) <= 0:
        return " That is no better than the floor."
    if not _is_beyond_chance(gain):
        return " The lead over the floor could be chance."
    if progress is None:
        return " That beats the floor, but real texts do not clearly, so this measure says little here."
    return f" That is {_percent_of_the_way(progress)} of the way from floor to ceiling."


def _resampling_reason(scores: Scores) -> str | None:
    findings = []
    for measure, gain in (scores["gain_from_resampling"] or {}).items():
        if gain["interval"] is None:
            continue
        low, high = gain["interval"]
        outcome = "helped" if low > 0 else "did harm" if high < 0 else "made no clear difference"
        digits = 3 if measure == "distance" else 1
        findings.append(
            f"by {_MEASURE_NAMES[measure]} it {outcome} (a gain of {gain['difference']:+.{digits}f}, with a 95% "
            f"interval of {low:+.{digits}f} to {high:+.{digits}f})"
        )
    return f"Resampling by the users' votes: {', and '.join(findings)}." if findings else None


def _is_notably_above(share: float, count: int, real_share: float, real_count: int) -> bool:
    pooled = (share * count + real_share * real_count) / (count + real_count)
    error = math.sqrt(max(0, pooled * (1 - pooled)) * (1 / count + 1 / real_count))
    return share - real_share > max(_NOTABLE_EXCESS, 2 * error)


def _copying_warning(scores: Scores) -> str | None:
    kinds = {
        "copied_whole": "equal a training text",
        "copied_passage": f"copy a training text, or {scores['passage_words']} words in a row of one",
    }
    for field, what in kinds.items():
        own, real = (scores["sources"][name][field] for name in ("synthetic", "held_out"))
        if _is_notably_above(own, scores["texts"], real, scores["held_out_texts"]):
            return (
                f"{own:.1%} of the synthetic texts {what}, against {real:.1%} of the held-out texts. "
                "They may be stock phrases, or the model may have memorized its data. Copying also flatters the scores."
            )
    return None


def _repeats_warning(scores: Scores) -> str | None:
    own, real = (scores["sources"][name]["repeated"] for name in ("synthetic", "ceiling"))
    if not _is_notably_above(own, scores["texts"], real, scores["texts"]):
        return None
    return f"{own:.1%} of the synthetic texts repeat another, against {real:.1%} of as many real ones."


def _length_warning(scores: Scores) -> str | None:
    own, real = (scores["sources"][name]["length_median"] for name in ("synthetic", "held_out"))
    if max(own, real) <= _NOTABLE_LENGTH_RATIO * min(own, real):
        return None
    return f"The median synthetic text has {own:,g} words, and the median real one {real:,g}."
