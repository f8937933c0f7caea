"""The technical part of a card or a report: each use of the data that a release pays for, and the field's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from accounting import Mechanism
from trainer.privacy.charges import Charge, added_groups, level_of

GLOSSARY = {
    "ε (epsilon), δ (delta)": "The usual summary of a guarantee, in which smaller is stronger. Adding or removing "
    "what is protected changes the probability of any outcome by at most a factor of e^ε, plus δ. The detection "
    "figures come from all the pairs of ε and δ that hold for a release, so they can be far lower than one pair "
    "suggests.",
    "Charge": "One use of the data, with its ε and δ. The guarantee and the detection figures include every charge.",
    "ULS, ELS": "User-level and example-level sampling: whether each step of training draws users or their examples. "
    "Both protect whole users, if the data names them.",
    "Poisson sampling, sampling rate": "Each step draws each user or example by its own coin flip, with this chance.",
    "Group size": "The most examples of one user that a step can use.",
    "Clipping, σ (sigma)": "Each contribution to a step is clipped, which means scaled down to a fixed size. Random "
    "noise of σ times that size is added to their sum.",
    "Sweep": "Several runs that try different settings, all fixed and paid for before the first began.",
}


@dataclass(frozen=True)
class DataUse:
    """A charge in words."""

    charge: Charge
    what: str
    # What else there is to say about how it counts, if anything. It names other rows by their number, from 1.
    counting: str | None
    settings: str | None


def uses_of(charges: Sequence[Charge]) -> list[DataUse]:
    """Returns the rows of the table of a release's charges."""
    row_of = {charge.id: row for row, charge in enumerate(charges, 1)}
    group_of = {charge.id: group for group in added_groups(charges) for charge in group}

    def counting(charge: Charge) -> str | None:
        if charge.epsilon is None:
            return None
        if charge.kind == "planning":
            return "The detection figures are for the settings that it chose. Other noise could have led to others."
        if charge.id not in group_of:
            return f"Adds nothing: row {row_of[charge.part_of or '']} has paid for it."
        others = [row_of[other.id] for other in group_of[charge.id] if other.id != charge.id]
        return f"Its users are not those of row {others[0]}, so only the larger of the two counts." if others else None

    return [DataUse(charge, _what(charge, charges), counting(charge), _settings(charge)) for charge in charges]


def is_prepaid(charges: Sequence[Charge]) -> bool:
    """Returns whether a sweep paid for a release's own training before it began, so that its steps added nothing."""
    own = charges[-1]
    return own.part_of is not None and not any(own in group for group in added_groups(charges))


def _what(charge: Charge, charges: Sequence[Charge]) -> str:
    last_run = next(each for each in reversed(charges) if each.kind != "votes")
    model = "this model" if charge.id == last_run.id else "a model that this one started from"
    match charge.kind:
        case "training":
            what = f"Private training of {model}"
        case "score":
            what = "A private score: a measure of quality, with noise"
        case "votes":
            what = "The users' votes, with noise, on which synthetic texts to keep"
        case "planning":
            what = "Private planning: counts or measurements, with noise, to choose the settings"
        case "sweep":
            is_of_scores = charge.apart_from or any(one.part_of == charge.id and one.kind == "score" for one in charges)
            count = len(charge.all_mechanisms)
            what = f"A sweep's {'private scores' if is_of_scores else 'training runs'}, {count:,} in all"
        case "public":
            what = f"Training of {model} on public data, without privacy"
        case "non_private":
            what = f"Training of {model} on users' data, without privacy"
        case _:
            assert_never(charge.kind)
    return what + (", with a fixed seed" if charge.fixed_seed else "")


def _settings(charge: Charge) -> str | None:
    mechanism = charge.mechanism
    if mechanism is None:
        return None
    sigma = "σ = " + " then ".join(f"{segment.noise_multiplier:.6g}" for segment in mechanism.segments())
    if charge.kind in ("score", "votes"):
        return sigma
    method = "Example-level" if level_of(charge.unit) == "example" else mechanism.method.upper()
    return ", ".join([method, *_sampling(mechanism), sigma, *_variants(mechanism), f"{mechanism.steps:,} steps"])


def _sampling(mechanism: Mechanism) -> list[str]:
    return [
        f"Poisson sampling at rate {mechanism.rate:.6g}",
        f"{mechanism.divisor:,} expected in a step",
        f"group size {mechanism.group_size:,}",
    ]


def _variants(mechanism: Mechanism) -> list[str]:
    bands = [f"noise in {mechanism.bands} bands"] if mechanism.band_coefficients else []
    return bands + (["adaptive clipping"] if mechanism.count_noise else [])
