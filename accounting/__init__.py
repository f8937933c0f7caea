"""The privacy accountant, which computes how much a training run can reveal about any one user.

It sees only public numbers, such as the sampling rate and the number of steps, and never the data.

What it guarantees
------------------
Take any two datasets that are the same except that one has all the data of one user, and the other has none of it.
A run is *(ε, δ)-differentially private* if, for every such pair in either order and every set S of outcomes,

    P[the run on the first dataset ends in S] ≤ exp(ε) · P[the run on the second ends in S] + δ.

An outcome is the noised update of every step, and so covers the trained model and all that is computed from it.
A small ε means that nobody can tell well from the model whether the user was in the data, even someone who knows all
the other data. δ is a small probability that the factor exp(ε) does not cover, and should be below 1 / users.
Every ε and δ computed here is an upper bound: each approximation errs toward reporting less privacy.

What it assumes
---------------
The accountant cannot check these. The code in `trainer.privacy` makes them true.

- Sampling. A *unit* is what is sampled and clipped as one: a user under user-level sampling (ULS), or one of a user's
  at most `group_size` examples under example-level sampling (ELS). At each step, each unit is taken independently,
  with probability at most `rate` (*Poisson sampling*). Shuffled batches of a fixed size do not qualify.
- Clipping. A unit's gradient depends on no other unit's data, and is scaled to a norm of at most 1 before the sum.
- Noise. At each step, even one that samples nothing, every entry of the sum gets new Gaussian noise. Its standard
  deviation is the *noise multiplier*, σ. The sum is then divided by a fixed number, never by the number sampled.
- Secrecy. Nobody learns which units were sampled, or what the noise was.

How it works
------------
The *privacy loss* of an outcome is the log of how much likelier it is on one dataset than on the other. Since the
outcome is random, so is the loss, and its *privacy loss distribution* (PLD) gives the δ for every ε, written δ(ε).
*Composition* is finding the cost of several steps or runs together. Their losses add, so their PLDs are convolved.
*Post-processing* is any computation on an outcome that does not read the data again. It cannot make privacy worse.

An order to read in
-------------------
1. `sampling_method` and `mechanism` describe a run. `bands` reduces a run with banded noise to one with plain noise.
2. `accountant` finds one of ε, σ, δ and the number of steps from the other three.
3. `composition` computes the PLD of a run, and lists the reasons why the result is an upper bound. Its parts are
   `mixture` (the worst case of one step), `discretization` (that step on a grid), `precision` (rounding error) and
   `search` (solving for ε). `grid` chooses the grid, which decides only how tight the bound is.
4. `reach` allows for a computer's Gaussian noise having a largest value.
5. `queries` adds up the cost of private statistics about a dataset, and `planner` chooses settings from them.
6. `risk` turns δ(ε) into the share of users that an attacker can detect.
7. `comparisons` has two looser bounds, and `validation` has the checks on arguments.
"""

import importlib
from typing import TYPE_CHECKING, Any

from accounting.bands import MAX_BANDS, best_coefficients
from accounting.mechanism import Mechanism
from accounting.queries import Query, epsilon_of_queries
from accounting.sampling_method import SamplingMethod, sampling_method
from accounting.validation import AccountingError

if TYPE_CHECKING:
    from accounting.accountant import NOISE_DIGITS, calibrate, default_delta, delta, epsilon, round_up, steps
    from accounting.comparisons import generic_epsilon, renyi_epsilon
    from accounting.composition import MAX_JOINT_RUNS, composed_epsilon, composed_pld, epsilon_of, joint_epsilon
    from accounting.reach import MAX_NOISE_DRAWS, noise_draws_needed

# These take a second to import, which a command that only reads a config or a model should not wait for.
_MODULES_IMPORTED_ON_USE = ("composition", "accountant", "comparisons", "reach")

__all__ = [
    "MAX_BANDS",
    "MAX_JOINT_RUNS",
    "MAX_NOISE_DRAWS",
    "NOISE_DIGITS",
    "AccountingError",
    "Mechanism",
    "Query",
    "SamplingMethod",
    "best_coefficients",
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


def __getattr__(name: str) -> Any:
    """Imports the rest of the exports when one is first used."""
    if name in __all__:
        for module_name in _MODULES_IMPORTED_ON_USE:
            module = importlib.import_module(f"accounting.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'accounting' has no attribute {name!r}")
