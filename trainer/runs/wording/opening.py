"""What a guarantee means, for a reader who has never heard of differential privacy."""

from collections.abc import Sequence
from dataclasses import dataclass

from accounting.risk import FALSE_ACCUSATION_RATES, PrivacyCurve
from trainer.config import Level
from trainer.privacy.disclosures import reveals_a_count
from trainer.privacy.risk import as_percent
from trainer.runs.statement import Statement

# The share of false accusations at which the sentences state the risk.
HEADLINE_RATE = 0.01
# A guarantee is called weak if it lets an attacker detect more than this at that rate.
WEAK_DETECTION = 0.5

RISK_TITLES = ("False accusations", "Detected by blind guessing", "Detected by the best attack, at most")
HOW_TO_READ_THE_LIMITS = (
    "These are the exact limits that were recorded with the release. “Charged” means counted in the figures above, so "
    "whatever is not charged could add to the risk. "
    "ε, δ and the sampling rate are numbers that the technical details explain."
)

_LEFT_OUT_AT_LEVEL: dict[Level, tuple[str, ...]] = {
    "user": (
        "General patterns. A model is meant to learn what many users have in common, and that can say something "
        "about a person whether or not their own data was used.",
        "What other users wrote about a person. Only a user's own contribution is protected, and someone who counts "
        "as several users, as with several accounts, is protected less.",
    ),
    "example": (
        "General patterns. A model is meant to learn what many examples have in common. Whatever a person repeats "
        "in many examples may be learnt, and reproduced.",
    ),
}
_EXACT_COUNTS = (
    "The size of the data. The published settings give away an exact count, such as the number of users or of "
    "examples. Someone who already knows all the rest of the data might tell from that alone whether one more {level} "
    "was there."
)
_ALWAYS_LEFT_OUT = (
    "Everything but what was released: the training data itself, logs, and whatever the model had learnt from "
    "public or other sources before this training.",
    "Other uses of the same data. Each further model or trial that is not listed in the technical details adds to "
    "the risk. Only the owner can say whether there were any.",
)
_STANDING = (
    "The figures are mathematical upper limits, worked out from the recorded settings of the training. They are not "
    "proof that it was carried out as recorded, and they are not legal advice. The training software, usertune, wrote "
    "them, and nobody independent has checked them. Anyone with the release can work them out again, with the command "
    "“usertune verify”."
)


@dataclass(frozen=True)
class Answer:
    """A question and its answer. `quoted` is the owner's name for a user, which ends the answer."""

    question: str
    text: str
    quoted: str | None = None


@dataclass(frozen=True)
class Opening:
    """The first sentences of a model card or a report, in the order in which they are read."""

    headline: str
    # Whether the headline is bad news: the guarantee is missing, weak, or not for people.
    is_warning: bool
    answers: tuple[Answer, ...]
    # The rows of the table under RISK_TITLES.
    risk: tuple[tuple[str, str, str], ...] = ()
    left_out: tuple[str, ...] = ()
    standing: str | None = None


def opening_of(statements: Sequence[Statement], curves: Sequence[PrivacyCurve]) -> Opening:
    """Returns the sentences that hold for each of some releases, whose figures are those of the least protected.

    All must protect the same unit and come with their curves, or none may have a guarantee.
    """
    first, is_one = statements[0], len(statements) == 1
    subject = "This model" if is_one else "Each of these models"
    if first.synthetic:
        subject = "The model that wrote these texts"
    if not first.guarantee or first.level is None:
        return _without_guarantee(statements, subject)
    detection = {rate: max(curve.detection(rate) for curve in curves) for rate in FALSE_ACCUSATION_RATES}
    is_weak = detection[HEADLINE_RATE] > WEAK_DETECTION
    shows_counts = any(reveals_a_count(statement.not_covered) for statement in statements)
    return Opening(
        headline=_headline(subject, first.level, is_weak),
        is_warning=is_weak or first.level == "example",
        answers=(_who(first), _from_what(first.level), _how_strongly(first.level, detection[HEADLINE_RATE], is_one)),
        risk=tuple((as_percent(rate), as_percent(rate), as_percent(most)) for rate, most in detection.items()),
        left_out=(
            *_LEFT_OUT_AT_LEVEL[first.level],
            *([_EXACT_COUNTS.format(level=first.level)] if shows_counts else []),
            *_ALWAYS_LEFT_OUT,
        ),
        standing=_STANDING,
    )


def provenance_of(statement: Statement) -> dict[str, str]:
    """Returns when and with what a release was made, by title. An old release did not record it."""
    return {
        "Sampling began" if statement.synthetic else "Training began": statement.date.isoformat()
        if statement.date
        else "not recorded",
        "Version of usertune": statement.usertune_version or "not recorded",
    }


def _without_guarantee(statements: Sequence[Statement], subject: str) -> Opening:
    reasons = dict.fromkeys(reason for statement in statements for reason in statement.why_no_guarantee)
    preface = "" if len(statements) == 1 else "For each, at least one of these is true. "
    return Opening(
        headline=f"{subject} has no privacy guarantee.",
        is_warning=True,
        answers=(
            Answer(
                "Who is protected?",
                "Nobody. The model may reproduce its training text word for word, and show whose data was used. "
                "Treat it as being as sensitive as that data.",
            ),
            Answer("Why?", preface + " ".join(reasons)),
        ),
    )


def _headline(subject: str, level: Level, is_weak: bool) -> str:
    if level == "example":
        weakness = " Even that guarantee may be too weak to hide them." if is_weak else ""
        return f"{subject} has a privacy guarantee for single examples only. It does not protect people.{weakness}"
    if is_weak:
        return f"{subject} has a privacy guarantee, but it may be too weak to hide whose data was used."
    return f"{subject} was trained in a way that limits what it can reveal about any one user's data."


def _who(statement: Statement) -> Answer:
    if statement.level == "example":
        return Answer(
            "Who is protected?",
            "No person as such, only each single training example, such as one message. Someone who wrote or appears "
            "in several examples is protected less, and with many not at all.",
        )
    return Answer(
        "Who is protected?",
        "Each user whose data was used in this training, whatever and however much they wrote. One user here means one",
        quoted=statement.unit,
    )


def _from_what(level: Level) -> Answer:
    one = "one user's data" if level == "user" else "one example"
    return Answer(
        "From what?",
        f"From someone who uses or inspects the model to find out whether {one} was used to train it, or what it "
        f"says. Random noise was added in training to mask each {level}'s own contribution. The method is called "
        "differential privacy.",
    )


def _how_strongly(level: Level, detection: float, is_one_model: bool) -> Answer:
    given = "a given user's data" if level == "user" else "a given example"
    rate = as_percent(HEADLINE_RATE)
    alone = "" if is_one_model else " The figures are for the least protected of these models, taken alone."
    in_short = "The risk may be high." if detection > WEAK_DETECTION else "The risk is limited, but it is not zero."
    return Answer(
        "How strongly?",
        f"{in_short} Suppose that an attacker tests whether {given} was used, and that "
        f"the test wrongly says yes {rate} of the time when it was not (a false accusation). Then the test can rightly "
        f"say yes at most {as_percent(detection)} of the time when it was (a detection). Blind guessing would get "
        f"{rate}, and with no protection it could be 100%. Apart from what is left out below, this limit holds for "
        f"every attack, known today or not, even by someone who has a full copy of the model. It covers what the data "
        f"says too: something that an attacker would guess {rate} of the time without that data, they can guess "
        f"at most {as_percent(detection)} of the time with it.{alone}",
    )
