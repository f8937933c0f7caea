"""The privacy cost of the noisy statistics that private planning reads from a dataset, such as its number of users.

Each is a *query* with an ε and no δ, so their costs simply add up. A query that sees only a secret random sample of the
users costs less than its own ε, which is called *amplification by sampling*.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from accounting.validation import AccountingError, check_positive

# A relative margin, far above the rounding error of the formulas in `_amplified_epsilon`.
_ROUNDING_MARGIN = 1e-12


@dataclass(frozen=True)
class Query:
    """A statistic that is `epsilon`-differentially private, of a sample that takes each user with probability `rate`.

    The fields are stored in files, so their names and their order must stay.
    """

    name: str
    epsilon: float
    rate: float = 1.0

    def __post_init__(self) -> None:
        check_positive("epsilon", self.epsilon)
        if not 0 < self.rate <= 1:
            raise AccountingError(f"rate is {self.rate!r}: give a sampling probability above 0 and at most 1.")

    @classmethod
    def with_cost(cls, name: str, cost: float, rate: float = 1.0) -> "Query":
        """Returns a query whose ε after amplification is just under `cost`."""
        # This margin outweighs the one that `epsilon_of_queries` adds.
        target = cost * (1 - 1000 * _ROUNDING_MARGIN)
        return cls(name, _amplified_epsilon(target, 1 / rate), rate)


def epsilon_of_queries(queries: Iterable[Query]) -> float:
    """Returns an upper bound on the ε of all the queries together.

    It holds even when a query depends on earlier answers, as long as its cost does not.
    """
    total = math.fsum(_amplified_epsilon(query.epsilon, query.rate) for query in queries)
    return total * (1 + _ROUNDING_MARGIN)


def _amplified_epsilon(epsilon: float, rate: float) -> float:
    """Returns log(1 + rate · (exp(ε) − 1)), the cost of an ε on a Poisson sample. Calling it at 1 / rate undoes it."""
    if epsilon < 100:
        return math.log1p(rate * math.expm1(epsilon))
    # The same value, in a form that cannot overflow.
    return epsilon + math.log(rate + (1 - rate) * math.exp(-epsilon))
