"""Two looser bounds on ε, to compare the tight one with. Nothing is ever calibrated to them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
from dp_accounting import rdp
from scipy import special, stats

from accounting.composition import composed_pld, epsilon_of
from accounting.mechanism import Mechanism
from accounting.precision import least_delta
from accounting.validation import check_delta

_ORDERS = 1 + 2 ** np.arange(-6, 14, 1 / 32)
_MOST_ENTRIES = 2**23
_GAUSSIAN_REACH = 12
_CANDIDATES = np.geomspace(1e-5, 30, 1500)


def renyi_epsilon(mechanism: Mechanism, delta: float) -> float:
    """From the run's Rényi divergences, at the best order. Infinite when σ is too small to integrate."""
    check_delta(delta)
    return _least(rdp.compute_epsilon([order], [cost], delta)[0] for order, cost in _divergences(mechanism))


def generic_epsilon(mechanism: Mechanism, delta: float) -> float:
    """Group privacy: an example-level (ε, δ) gives (Gε, G·exp((G − 1)ε)·δ) for a user of G examples.

    That soon asks for an example-level δ too small for any FFT, and Rényi divergences supply those.
    """
    size = mechanism.units_per_user
    if size == 1:
        return epsilon_of(mechanism, delta)
    check_delta(delta)
    one_example, allowed = dataclasses.replace(mechanism, group_size=1), math.log(delta / size)
    deltas = composed_pld([one_example], least_delta(mechanism.steps)).get_delta_for_epsilon(_CANDIDATES)
    by_distribution = _CANDIDATES[np.log(deltas.astype(float)) + (size - 1) * _CANDIDATES <= allowed]
    # δ ≤ exp((α − 1)(R − ε + log(1 − 1/α))) / α (Canonne et al. 2020), solved for the ε that is allowed.
    by_order = (
        ((order - 1) * (cost + math.log1p(-1 / order)) - math.log(order) - allowed) / (order - size)
        for order, cost in _divergences(one_example, above=size)
    )
    return size * max(0.0, min(float(by_distribution.min(initial=math.inf)), _least(by_order)))


def _least(bounds: Iterator[float]) -> float:
    """Of values that fall and then rise. Higher orders cost more to compute, so it stops at the turn."""
    best = math.inf
    for bound in bounds:
        if bound > best:
            break
        best = float(bound)
    return best


def _divergences(mechanism: Mechanism, above: int = 1) -> Iterator[tuple[float, float]]:
    """Rising orders, each with the run's divergence in the worse direction, by the trapezoidal rule."""
    counts = np.arange(mechanism.units_per_user + 1)
    # No count is cut: a high order is all about the rare ones.
    log_weights, means = stats.binom.logpmf(counts, counts[-1], mechanism.rate), counts / mechanism.noise_multiplier
    spacing = 0.25 * min(1, mechanism.noise_multiplier)

    def points(order: float) -> int:
        return math.ceil((order * means[-1] + _GAUSSIAN_REACH) / spacing)

    for order in itertools.takewhile(lambda order: points(order) * len(counts) < _MOST_ENTRIES, above - 1 + _ORDERS):
        z = spacing * np.arange(-points(order), points(order) + 1)
        log_masses = stats.norm.logpdf(z) + math.log(spacing)
        losses = special.logsumexp(log_weights + means * (z[:, None] - means / 2), axis=1)
        worse = max(special.logsumexp(log_masses + power * losses) for power in (order, 1 - order))
        yield float(order), mechanism.steps * max(worse, 0.0) / (order - 1)
