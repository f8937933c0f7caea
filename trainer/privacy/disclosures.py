"""The sentences in which a release says what its guarantee does not cover.

They follow from the run's settings alone. A sentence that appeared only for some data would itself leak that data.
"""

from collections.abc import Sequence
from typing import assert_never

from accounting import SamplingMethod
from pipelines.dataset.disclosures import EARLIER_READERS, without_data_dependent
from trainer.config import Level, PlanningConfig, PrivacyConfig
from trainer.privacy.calibration import stated_group_size

_PEOPLE_NOT_COVERED: dict[Level, tuple[str, ...]] = {
    "user": (
        "A person with several accounts counts as several users, and is protected less.",
        "People who share an account, or whose ids differ only in case or formatting, count as one user: "
        "the guarantee is for them together.",
        "People quoted or described in other users' text are not protected.",
    ),
    "example": (
        "The guarantee is for single examples, not for users: a person who wrote or appears in several is "
        "protected less, and with many not at all.",
    ),
}
_UNCHARGED_CHOICE = "Choosing this run, or its settings, by scores on private data is not charged."
_CHARGED_CHOICE = (
    "A sweep's choice among its runs, by scores with privacy noise, is charged as listed. Any other choice of a run or "
    "its settings by scores on private data is not."
)
_NEVER_COVERED = (
    "The accounting assumes real arithmetic; training uses floating point.",
    _UNCHARGED_CHOICE,
    "The pretrained model, its vocabulary and any data declared public are taken to hold no private text.",
)
OTHER_RELEASES = (
    "This ε and δ are for this release alone. Those of other releases that were trained on the same people add to them."
)
# Stored releases hold these words, by which `reveals_a_count` knows them.
_REVEALS_IT = "which reveals it."
_MEDIAN_GROUP_SIZE = "The group size is the median number of examples per user."
_UNCHARGED_PLANNING = {
    "data": "The method, its sizes and the clip norm were chosen from an uncharged read of the data.",
    "counts": "The method and its sizes were chosen from counts of the data that were taken to be public.",
    "proxy": "The method, its sizes and the clip norm were chosen on a proxy dataset that was taken to be public.",
}


def not_covered_by(privacy: PrivacyConfig) -> list[str]:
    """Returns what a run with these settings leaves out. Its data and its starting model may add more."""
    sentences = []
    if privacy.sampling:
        sentences += _uncharged_counts(privacy.sampling, privacy)
        sentences += _epsilon_chosen_late(privacy)
        sentences += _PEOPLE_NOT_COVERED[privacy.level]
        sentences += [*_NEVER_COVERED, OTHER_RELEASES]
    return sentences + _uncharged_planning(privacy.planning)


def not_covered_by_synthetic_data(is_resampled: bool) -> list[str]:
    """Returns what a release of synthetic texts leaves out, beyond what its model does."""
    embedder = ["The model that embedded the texts is taken to hold no private text."] if is_resampled else []
    return [
        "A text may repeat whatever the model has learnt, such as what many users wrote, and may name a real person. "
        "No text was compared with the real ones, since that would itself reveal them.",
        "Choosing these texts, or how they were made, by comparing them with the real data is not charged.",
        *embedder,
    ]


def with_charged_choice(sentences: Sequence[str]) -> list[str]:
    """Returns the sentences for a run whose charges include its whole sweep, and the scores that chose it."""
    return list(dict.fromkeys(_CHARGED_CHOICE if each == _UNCHARGED_CHOICE else each for each in sentences))


def up_to_date(sentences: Sequence[str]) -> list[str]:
    """Returns the sentences of a run or a release as this version words them. An earlier one may have stored them.

    Earlier versions stored some sentences for some data only. One that holds for any data takes their place.
    """
    current = without_data_dependent(sentences)
    is_from_earlier_version = _NEVER_COVERED[0] in sentences and OTHER_RELEASES not in sentences
    return [*current, EARLIER_READERS, OTHER_RELEASES] if is_from_earlier_version else current


def reveals_a_count(sentences: Sequence[str]) -> bool:
    """Returns whether a release's sentences say that one of its settings is an exact count of the data."""
    return any(sentence.endswith(_REVEALS_IT) or sentence == _MEDIAN_GROUP_SIZE for sentence in sentences)


def _uncharged_counts(method: SamplingMethod, privacy: PrivacyConfig) -> list[str]:
    """Returns a sentence for each count that `calibration` uses without paying for it."""
    protected = f"training {privacy.level}s"
    match method:
        case SamplingMethod.ULS:
            population = protected
        case SamplingMethod.ELS:
            population = "pooled examples"
        case _:
            assert_never(method)
    is_paid_for = any(privacy.population in charge.populations for charge in privacy.planning.charges)
    sentences = []
    is_from_exact_read = "data" in privacy.planning.uncharged and not is_paid_for
    if privacy.population is None or is_from_exact_read:
        sentences.append(f"The number of {population} set the sampling rate, {_REVEALS_IT}")
    elif not is_paid_for:
        sentences.append(f"A stated number of {population} set the sampling rate, and is taken to be public.")
    if privacy.delta is None:
        sentences.append(f"The number of {protected} set δ, {_REVEALS_IT}")
    if stated_group_size(method, privacy) is None:
        sentences.append(_MEDIAN_GROUP_SIZE)
    return sentences


def _epsilon_chosen_late(privacy: PrivacyConfig) -> list[str]:
    """Returns the bound that was fixed beforehand, if the run's own ε followed from a survey's noisy answers."""
    target = privacy.target
    # An ε above the plan's limit, or a σ, is the user's own choice.
    if not (target and privacy.planning.charges and privacy.epsilon and privacy.epsilon <= target.max_epsilon):
        return []
    return [
        "The noise was set for a target risk after a noisy look at the data, and another look could have led to "
        f"another ε. The bound that was fixed beforehand, for that planning and its run together, is ε = "
        f"{target.max_epsilon}."
    ]


def _uncharged_planning(planning: PlanningConfig) -> list[str]:
    sentences = []
    if planning.charges:
        sentences.append("Planning is charged as listed. Other plans that were made on this data are not.")
    return sentences + [_UNCHARGED_PLANNING[source] for source in planning.uncharged]
