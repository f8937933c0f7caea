"""The one-run audit (Steinke et al. 2023, arXiv 2305.08846): a lower bound on ε from guessing who was in."""

from typing import Any

import numpy as np

from trainer.audit import statistics
from trainer.audit.gradient_canaries import gradient_evidence
from trainer.audit.rehearsal import trained_with
from trainer.audit.subject import Subject

_TOKENS_IN_A_TEXT = 12
_LEAST_EXAMPLES = 8


def audit_canaries(subject: Subject, kind: str, count: int, guesses: int | None) -> dict[str, Any]:
    """The mechanism and the number of guesses are fixed before the coins are flipped."""
    charge = subject.plan.charge
    delta = charge.delta or 0.0
    guesses = guesses or statistics.enough_guesses(count, charge.epsilon or 0.0, delta)
    # More than the group size, so that a trainer that ignores it is caught.
    examples_each = max(_LEAST_EXAMPLES, 2 * charge.mechanism.group_size if charge.mechanism else 0)
    examples_each = 1 if subject.dataset.example_level else examples_each
    included = subject.secret("coins").stream("canaries").words(count) % 2 == 1
    evidence = (gradient_evidence if kind == "gradient" else _text_evidence)(subject, included, examples_each)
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
        "guarantee": subject.plan.cost.guarantee,
        "delta": delta,
        "confidence": statistics.CONFIDENCE,
        "ceiling": statistics.one_run_bound(count, guesses, guesses, delta),
        "refuted": charge.epsilon is not None and bound > charge.epsilon,
    }


def _text_evidence(subject: Subject, included: np.ndarray, examples_each: int) -> np.ndarray:
    """Each canary repeats some random tokens among the real users, and the attacker sees the last model alone."""
    task, rng = subject.task, subject.generator("canary texts")
    ordinary = sorted(set(range(task.tokenizer.size)) - task.tokenizer.marker_ids)
    drawn = rng.choice(ordinary, (len(included), _TOKENS_IN_A_TEXT))
    texts = [subject.written(task.tokenizer.decode(tokens.tolist())) for tokens in drawn]
    model = trained_with(subject, [[texts[number]] * examples_each for number in np.flatnonzero(included)], "canaries")
    gains = subject.gains(model, [task.window(tokens) for tokens in task.encode(texts)])
    return gains - np.median(gains)
