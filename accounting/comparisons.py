"""Two looser bounds on ε, to compare the accountant's own with. No noise is ever calibrated to them.

Both use Rényi divergences. The divergence of order α > 1 is log E[exp((α − 1) · loss)] / (α − 1), for the privacy
loss of one step. Those of several steps add up, and each order gives a bound on ε. Both bounds are for runs with no
`noise_schedule`: the divergences are computed from `noise_multiplier` alone.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from dp_accounting import rdp
from scipy import special, stats

from accounting.composition import composed_pld, epsilon_of
from accounting.mechanism import Mechanism
from accounting.precision import min_accountable_delta
from accounting.validation import check_delta

_RENYI_ORDERS = 1 + 2 ** np.arange(-6, 14, 1 / 32)
# The limit on an integral's points on each side of 0, times the mixture's components.
_MAX_INTEGRAL_ENTRIES = 2**23
# An integral runs this many standard deviations past the furthest peak of what it integrates.
_INTEGRAL_MARGIN = 12
# The values of ε for one example at which `generic_epsilon` reads the PLD.
_EXAMPLE_EPSILONS = np.geomspace(1e-5, 30, 1500)


def renyi_epsilon(mechanism: Mechanism, delta: float) -> float:
    """Returns the bound on ε from the run's Rényi divergences, at the best order.

    It is infinite when σ is too small for the divergences to be integrated.
    """
    check_delta(delta)
    epsilon_by_order = (
        rdp.compute_epsilon([order], [divergence], delta)[0] for order, divergence in _renyi_divergences(mechanism)
    )
    return _first_minimum(epsilon_by_order)


def generic_epsilon(mechanism: Mechanism, delta: float) -> float:
    """Returns the bound on ε from group privacy, the generic way to extend one example's guarantee to a user's.

    An (ε, δ) for one example gives (Gε, G · exp((G − 1)ε) · δ) for a user with G examples. As G grows, that soon needs
    a δ for one example that is too small for a PLD composed by FFT. Rényi divergences supply those, and the better of
    the two counts.
    """
    group_size = mechanism.units_per_user
    if group_size == 1:
        return epsilon_of(mechanism, delta)
    check_delta(delta)
    one_example = dataclasses.replace(mechanism, group_size=1)
    # One example's (ε, δ) is good enough when log δ + (G − 1)ε is at most this.
    log_limit = math.log(delta / group_size)
    from_pld = _example_epsilon_from_pld(one_example, group_size, log_limit)
    from_renyi = _example_epsilon_from_renyi(one_example, group_size, log_limit)
    return group_size * max(0.0, min(from_pld, from_renyi))


def _example_epsilon_from_pld(one_example: Mechanism, group_size: int, log_limit: float) -> float:
    """Returns the smallest ε tried with log δ(ε) + (G − 1)ε ≤ `log_limit`, or infinity if there is none."""
    pld = composed_pld([one_example], min_accountable_delta(one_example.steps))
    deltas = pld.get_delta_for_epsilon(_EXAMPLE_EPSILONS)
    is_within_limit = np.log(deltas.astype(float)) + (group_size - 1) * _EXAMPLE_EPSILONS <= log_limit
    return float(_EXAMPLE_EPSILONS[is_within_limit].min(initial=math.inf))


def _example_epsilon_from_renyi(one_example: Mechanism, group_size: int, log_limit: float) -> float:
    """Returns the ε at which log δ + (G − 1)ε equals `log_limit`, with δ from the best Rényi order above G."""
    # A divergence R of order α gives δ ≤ exp((α − 1)(R − ε + log(1 − 1/α))) / α (Canonne et al. 2020).
    epsilon_by_order = (
        ((order - 1) * (divergence + math.log1p(-1 / order)) - math.log(order) - log_limit) / (order - group_size)
        for order, divergence in _renyi_divergences(one_example, orders_above=group_size)
    )
    return _first_minimum(epsilon_by_order)


def _first_minimum(bounds: Iterator[float]) -> float:
    """Returns the smallest of values that fall and then rise. It stops at the turn, since higher orders are slower."""
    best = math.inf
    for bound in bounds:
        if bound > best:
            break
        best = float(bound)
    return best


def _renyi_divergences(mechanism: Mechanism, orders_above: int = 1) -> Iterator[tuple[float, float]]:
    """Yields rising orders, each with the whole run's divergence for adding or removing a user, whichever is larger.

    It integrates the two distributions of `accounting.mixture` by the trapezoidal rule, and ends at the first order
    that would take too many points.
    """
    # Every count of sampled units is kept, because the rarest counts decide the high orders.
    counts = np.arange(mechanism.units_per_user + 1)
    log_weights = stats.binom.logpmf(counts, counts[-1], mechanism.rate)
    means = counts / mechanism.noise_multiplier
    spacing = 0.25 * min(1, mechanism.noise_multiplier)

    for order in orders_above - 1 + _RENYI_ORDERS:
        points_each_side = math.ceil((order * means[-1] + _INTEGRAL_MARGIN) / spacing)
        if points_each_side * len(counts) >= _MAX_INTEGRAL_ENTRIES:
            return
        z = spacing * np.arange(-points_each_side, points_each_side + 1)
        log_masses = stats.norm.logpdf(z) + math.log(spacing)
        losses = special.logsumexp(log_weights + means * (z[:, None] - means / 2), axis=1)
        removal = special.logsumexp(log_masses + order * losses)
        addition = special.logsumexp(log_masses + (1 - order) * losses)
        log_moment = max(removal, addition)
        yield float(order), mechanism.steps * max(log_moment, 0.0) / (order - 1)
