"""User-level privacy accounting: pure functions of public numbers.

The guarantee and the argument for it are in `composition`; `mixture`, `discretization` and `precision` hold
its parts.
"""

from accounting.accountant import NOISE_DIGITS, calibrate, default_delta, epsilon
from accounting.budget import delta, steps
from accounting.comparisons import generic_epsilon, renyi_epsilon
from accounting.composition import composed_epsilon, composed_pld, epsilon_of
from accounting.errors import AccountingError
from accounting.joint import MAX_JOINT_RUNS, joint_epsilon
from accounting.mechanism import Mechanism
from accounting.queries import Query, epsilon_of_queries
from accounting.reach import MAX_NOISE_DRAWS, noise_draws_needed
from accounting.rounding import round_up
from accounting.sampling_method import SamplingMethod, sampling_method

__all__ = [
    "MAX_JOINT_RUNS",
    "MAX_NOISE_DRAWS",
    "NOISE_DIGITS",
    "AccountingError",
    "Mechanism",
    "Query",
    "SamplingMethod",
    "calibrate",
    "composed_epsilon",
    "composed_pld",
    "default_delta",
    "delta",
    "epsilon",
    "epsilon_of",
    "epsilon_of_queries",
    "generic_epsilon",
    "joint_epsilon",
    "noise_draws_needed",
    "renyi_epsilon",
    "round_up",
    "sampling_method",
    "steps",
]
