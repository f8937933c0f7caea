"""What a list of charges lets an attacker detect. `accounting.risk` has the method.

Guarantee: the curve is an upper bound over all the charges, which combine by the same rules as in `total_cost`.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context, Decimal

from accounting import Mechanism
from accounting.risk import PrivacyCurve, curve_of, curve_of_point, larger_of_curves, sum_of_curves
from trainer.config import Level
from trainer.privacy.charges import Charge, added_groups, charges_after, total_cost

# The share of false accusations at which a risk is put into words, and a target is set unless another is given.
USUAL_FALSE_ACCUSATIONS = 0.01


def privacy_curve(charges: Sequence[Charge], steps: int | None = None) -> PrivacyCurve | None:
    """Returns the curve of the charges together, or None if they have no ε.

    With a fixed seed it is the curve that a secret one would give. With `steps`, the last charge is that of a run
    which has stopped after so many.
    """
    charges = charges if steps is None else charges_after(charges, steps)

    def curve_of_charge(charge: Charge) -> PrivacyCurve:
        mechanisms: Sequence[Mechanism] = charge.all_mechanisms
        if steps is not None and charge is charges[-1] and charge.mechanism and steps < charge.mechanism.steps:
            mechanisms = charge.mechanism.segments(steps)
        return curve_of(mechanisms, charge.delta or 0.0) if mechanisms else curve_of_point(0, 0)

    cost = total_cost(charges)
    if cost.epsilon is None or cost.delta is None:
        return None
    curves, epsilons_of_queries = [], []
    for group in added_groups(charges):
        if group[0].queries is None:
            curves.append(larger_of_curves([curve_of_charge(charge) for charge in group]))
        else:
            epsilons_of_queries.append(group[0].epsilon or 0.0)
    return sum_of_curves(curves).shifted(math.fsum(epsilons_of_queries)).with_point(cost.epsilon, cost.delta)


def risk_of(charges: Sequence[Charge], steps: int | None = None) -> dict[str, float] | None:
    """Returns the most that an attacker can detect at each share of false accusations, or None without a guarantee."""
    curve = privacy_curve(charges, steps) if total_cost(charges).guarantee else None
    return curve.risk() if curve else None


def describe_risk(risk: Mapping[str, float], level: Level | None = "user") -> str:
    """Returns one plain sentence on a risk as `risk_of` gives it."""
    protected = "examples that" if level == "example" else "people who"
    detected = as_percent(risk[str(USUAL_FALSE_ACCUSATIONS)])
    return (
        f"An attacker who wrongly accuses {as_percent(USUAL_FALSE_ACCUSATIONS)} of the {protected} are not in the data "
        f"can detect at most {detected} of those {protected.split()[1]} are."
    )


def as_percent(share: float) -> str:
    """Returns a share as a percentage, rounded up: to two digits below 10%, and to one decimal place from there."""
    # Through repr, so that 0.07 is 7% and not the 7.000000000000001% of floating point.
    percent = Decimal(repr(float(share))) * 100
    rounded = Context(prec=2 if percent < 10 else 3, rounding=ROUND_CEILING).normalize(percent)
    return f"{rounded:f}%"
