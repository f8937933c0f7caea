"""How many guesses the canary audit makes, and which. The number follows from public settings, before any coin."""

import bisect
from typing import NamedTuple

import numpy as np
from scipy import stats

from accounting import Mechanism
from accounting.risk import PrivacyCurve, curve_of
from trainer.audit import curve_audit, likelihood, statistics
from trainer.audit.curve_audit import Guesses

# The shares of the canaries that may get a guess by default.
_PERCENTS_GUESSED = (*range(10, 30, 2), *range(30, 101, 5))
# The fault that the number of guesses is chosen to catch: a trainer that adds this share of its noise.
_NOISE_SHARE_TO_CATCH = 0.5
# The canaries that are simulated for that choice: as many as this many terms of their likelihoods allow, within limits.
_SIMULATED_TERMS = 20_000_000
_SIMULATED_CANARIES = (1_000, 50_000)
# Fewer guesses give a higher bound on a sound trainer, so they are preferred if they lose no more power than this.
_POWER_TO_SPARE = 0.01
# Guessing about more than half of the canaries lowers that bound so much that it must buy this much power.
_POWER_WORTH_OVER_HALF = 0.25


class PrivacyClaim(NamedTuple):
    """What a private run says of its own training."""

    mechanism: Mechanism
    epsilon: float
    delta: float

    @property
    def curve(self) -> PrivacyCurve:
        """The δ that it claims for every ε."""
        return curve_of([self.mechanism], self.delta)


def right_among_surest(evidence: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Returns whether each guess is right, from the surest down. Evidence above 0 is taken for an included canary."""
    surest = np.argsort(-np.abs(evidence), kind="stable")
    return (evidence[surest] > 0) == included[surest]


def right_to_refute(claim: PrivacyClaim, canaries: int, guesses: int) -> int | None:
    """Returns the fewest right guesses that refute a run's ε or its curve, or None if even all of them would not.

    Both tests count the same guesses, and each rejects from some count on, which a sound trainer reaches in at most one
    audit in twenty. This is the lower of the two counts, so using both raises that share by nothing.
    """

    def is_refuted(right: int) -> bool:
        if curve_audit.rejects(claim.curve, Guesses(canaries, guesses, right)):
            return True
        p_value = statistics.one_run_p_value(canaries, guesses, right, claim.epsilon, claim.delta)
        return p_value < 1 - statistics.CONFIDENCE

    fewest = bisect.bisect_left(range(guesses + 1), True, key=is_refuted)
    return fewest if fewest <= guesses else None


def guesses_with_most_power(claim: PrivacyClaim, canaries: int) -> int:
    """Returns the number of guesses, a tenth of the canaries or more, that best catches half the noise.

    Too few guesses cannot refute the run even if all are right, and too many include unsure ones. *Power* is the chance
    of catching that fault. If no number could refute the run, this returns a tenth.
    """
    is_right = _simulated_guesses(claim.mechanism)
    powers = {}
    for guesses in sorted({canaries * percent // 100 for percent in _PERCENTS_GUESSED}):
        needed = right_to_refute(claim, canaries, guesses)
        if needed is None:
            continue
        accuracy = is_right[: len(is_right) * guesses // canaries].mean()
        power = stats.binom.sf(needed - 1, guesses, accuracy)
        if guesses <= canaries // 2 or power >= _POWER_WORTH_OVER_HALF:
            powers[guesses] = power
    enough_power = max(powers.values(), default=0.0) - _POWER_TO_SPARE
    return min((guesses for guesses, power in powers.items() if power >= enough_power), default=canaries // 10)


def _simulated_guesses(mechanism: Mechanism) -> np.ndarray:
    """Returns whether each guess is right, from the surest down, against a simulated trainer with too little noise."""
    terms_per_canary = mechanism.steps * (mechanism.units_per_user + 1)
    included = np.arange(np.clip(_SIMULATED_TERMS // terms_per_canary, *_SIMULATED_CANARIES)) % 2 == 1
    # A fixed seed gives the same settings the same number of guesses.
    sums_TxC = likelihood.simulated_sums(mechanism, included, _NOISE_SHARE_TO_CATCH, np.random.default_rng(0))
    return right_among_surest(likelihood.log_likelihood_ratios(sums_TxC, mechanism, _NOISE_SHARE_TO_CATCH), included)
