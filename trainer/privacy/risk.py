"""What a list of charges lets an attacker detect. `accounting.risk` has the method.

Guarantee: the curve is an upper bound over all the charges, which combine by the same rules as in `total_cost`.
"""

import math
from collections.abc import Sequence

from accounting.risk import PrivacyCurve, curve_of, larger_of_curves, sum_of_curves
from trainer.privacy.charges import Charge, added_groups, total_cost


def privacy_curve(charges: Sequence[Charge]) -> PrivacyCurve | None:
    """Returns the curve of the charges together, or None if they have no ε.

    With a fixed seed it is the curve that a secret one would give.
    """
    cost = total_cost(charges)
    if cost.epsilon is None or cost.delta is None:
        return None
    curves, epsilons_of_queries = [], []
    for group in added_groups(charges):
        if group[0].queries is None:
            curves.append(larger_of_curves([curve_of(charge.all_mechanisms, charge.delta or 0.0) for charge in group]))
        else:
            epsilons_of_queries.append(group[0].epsilon or 0.0)
    return sum_of_curves(curves).shifted(math.fsum(epsilons_of_queries)).with_point(cost.epsilon, cost.delta)


def risk_of(charges: Sequence[Charge]) -> dict[str, float] | None:
    """Returns the most that an attacker can detect at each share of false accusations, or None without a guarantee."""
    curve = privacy_curve(charges) if total_cost(charges).guarantee else None
    return curve.risk() if curve else None
