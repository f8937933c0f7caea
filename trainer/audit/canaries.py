"""The one-run audit (Steinke et al. 2023, arXiv 2305.08846): a lower bound on ε, from guessing who was trained on.

A *canary* is an invented user, whom a coin flip puts into the data or leaves out. The guarantee limits how many of
those flips any attacker can guess, so too many right guesses refute it.
"""

from typing import Any

import numpy as np

from trainer.audit import statistics
from trainer.audit.gradient_canaries import gradient_evidence
from trainer.audit.retraining import retrain_with
from trainer.audit.target import Target

_TOKENS_IN_A_TEXT = 12
_MIN_EXAMPLES_PER_CANARY = 8


def audit_canaries(target: Target, kind: str, count: int, guesses: int | None) -> dict[str, Any]:
    """Returns the bound that `count` canaries give. The number of guesses is fixed before the coins are flipped."""
    charge = target.spec.charge
    delta = charge.delta or 0.0
    guesses = guesses or statistics.enough_guesses(count, charge.epsilon or 0.0, delta)
    included = target.secret("coins").stream("canaries").words(count) % 2 == 1
    gather_evidence = gradient_evidence if kind == "gradient" else _text_evidence
    evidence = gather_evidence(target, included, _examples_per_canary(target))
    surest = np.argsort(-np.abs(evidence), kind="stable")[:guesses]
    right = int(np.sum((evidence[surest] > 0) == included[surest]))
    bound = statistics.one_run_bound(count, guesses, right, delta)
    return {
        "kind": kind,
        "canaries": count,
        "guesses": guesses,
        "right": right,
        "epsilon_lower_bound": bound,
        "epsilon_claimed": charge.epsilon,
        "guarantee": target.spec.cost.guarantee,
        "delta": delta,
        "confidence": statistics.CONFIDENCE,
        "ceiling": statistics.one_run_bound(count, guesses, guesses, delta),
        "refuted": charge.epsilon is not None and bound > charge.epsilon,
    }


def _examples_per_canary(target: Target) -> int:
    """Returns more than the group size, so that a trainer that ignores it is caught."""
    if target.dataset.example_level:
        return 1
    mechanism = target.spec.charge.mechanism
    return max(_MIN_EXAMPLES_PER_CANARY, 2 * mechanism.group_size if mechanism else 0)


def _text_evidence(target: Target, included: np.ndarray, examples_each: int) -> np.ndarray:
    """Returns how much more likely than the others each canary's text became in training.

    Each canary repeats some random tokens, among the real users, and the attacker sees only the final model.
    """
    tokenizer = target.task.tokenizer
    ordinary_tokens = sorted(set(range(tokenizer.size)) - tokenizer.special_token_ids)
    drawn = target.generator("canary texts").choice(ordinary_tokens, (len(included), _TOKENS_IN_A_TEXT))
    texts = [tokenizer.decode(tokens.tolist()) for tokens in drawn]
    planted = [[target.example_with(texts[number])] * examples_each for number in np.flatnonzero(included)]
    model = retrain_with(target, planted, "canaries")
    gains = target.gains(model, [target.task.window(example) for example in target.encode(texts)])
    return gains - np.median(gains)
