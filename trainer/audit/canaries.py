"""The one-run audit (Steinke et al. 2023, arXiv 2305.08846): a lower bound on ε, from guessing who was trained on.

A *canary* is an invented user, whom a coin flip puts into the data or leaves out. The guarantee limits how many of
those flips any attacker can guess, so too many right guesses refute it.
"""

from typing import Any

from trainer.audit import curve_audit, guessing, statistics
from trainer.audit.curve_audit import Guesses
from trainer.audit.gradient_canaries import gradient_evidence
from trainer.audit.guessing import PrivacyClaim
from trainer.audit.target import Target
from trainer.audit.text_canaries import text_evidence

_MIN_EXAMPLES_PER_CANARY = 8


def audit_canaries(target: Target, kind: str, count: int, guesses: int | None) -> dict[str, Any]:
    """Returns the bounds that `count` canaries give. The number of guesses is fixed before the coins are flipped."""
    charge = target.spec.charge
    delta = charge.delta or 0.0
    claim = (
        PrivacyClaim(charge.mechanism, charge.epsilon, delta)
        if charge.mechanism and charge.epsilon is not None
        else None
    )
    if guesses is None:
        guesses = guessing.guesses_with_most_power(claim, count) if claim else count // 10
    included = target.secret("coins").stream("canaries").words(count) % 2 == 1
    if kind == "gradient":
        scores, noise_share = gradient_evidence(target, included, _examples_per_canary(target))
    else:
        scores, noise_share = text_evidence(target, included, _examples_per_canary(target)), None
    right = int(guessing.right_among_surest(scores, included)[:guesses].sum())
    right_to_refute = guessing.right_to_refute(claim, count, guesses) if claim else None
    return {
        "kind": kind,
        "canaries": count,
        "guesses": guesses,
        "right": right,
        "epsilon_lower_bound": statistics.one_run_bound(count, guesses, right, delta),
        "epsilon_claimed": charge.epsilon,
        "guarantee": target.spec.cost.guarantee,
        "delta": delta,
        "confidence": statistics.CONFIDENCE,
        "ceiling": statistics.one_run_bound(count, guesses, guesses, delta),
        "right_to_refute": right_to_refute,
        "refuted": right_to_refute is not None and right >= right_to_refute,
        "noise_share_measured": noise_share,
        "assuming": _bounds_with_assumptions(claim, Guesses(count, guesses, right)) if claim else None,
    }


def _bounds_with_assumptions(claim: PrivacyClaim, guesses: Guesses) -> dict[str, Any]:
    """Returns the higher bounds on ε that follow if the trainer's true curve has a known shape. They refute nothing."""
    noise = curve_audit.noise_bound(claim.mechanism, claim.delta, guesses)
    return {
        "own_sampling": {
            "epsilon_lower_bound": noise.epsilon if noise else 0.0,
            "noise_share_upper_bound": noise.share if noise else None,
        },
        "gaussian_curve": {"epsilon_lower_bound": curve_audit.gaussian_epsilon_bound(guesses, claim.delta)},
    }


def _examples_per_canary(target: Target) -> int:
    """Returns more than the group size, so that a trainer that ignores it is caught."""
    if target.dataset.example_level:
        return 1
    mechanism = target.spec.charge.mechanism
    return max(_MIN_EXAMPLES_PER_CANARY, 2 * mechanism.group_size if mechanism else 0)
