"""`usertune scaling query`: finds the model size, batch size and steps with the lowest predicted loss.

A *candidate* is a model size with a batch size. The compute then fixes its steps, and the privacy budget its noise.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import accounting
from accounting import SamplingMethod
from accounting.validation import check_count, check_delta, check_positive
from trainer.errors import TrainingError
from trainer.files import as_path
from usertune.scaling.surface import LossCurves, LossSurface, left_out_errors, read_curves

# The usual estimate of what a forward and a backward pass cost.
_FLOPS_PER_PARAMETER_AND_TOKEN = 6
# With --extrapolate, a candidate may have this many times the steps of the grid's smoothed curves.
_MAX_EXTRAPOLATION_FACTOR = 10
_MAX_CANDIDATES_SHOWN = 5
# Each reason to reject a candidate, by its key in the JSON result, with the words that messages use for it.
_REJECTION_PHRASES = {
    "too_few_steps": "with fewer steps than the grid resolves",
    "too_many_steps": "with more steps than the grid ran",
    "too_little_noise": "with less noise than any run",
    "too_much_noise": "with more noise than any run",
    "not_accountable": "that cannot be calibrated to this ε and δ",
}


class _Constraints(NamedTuple):
    """What every candidate has to work with."""

    compute: float
    epsilon: float
    delta: float
    users: int
    sequence_length: int
    max_steps: float


def best_use_of(
    grid: str, compute: float, epsilon: float, users: int, delta: float | None, extrapolate: bool
) -> dict[str, Any]:
    """Returns the best candidate for `compute` floating-point operations, with the runners-up and any warnings.

    It assumes ULS with one example per user. A candidate outside the grid is counted and left out, never guessed.
    """
    check_positive("compute", compute)
    check_positive("epsilon", epsilon)
    check_count("users", users, minimum=2)
    if delta is None:
        delta = accounting.default_delta(users)
    check_delta(delta)
    curves = read_curves(as_path(grid))
    surface = LossSurface.fit(curves)
    max_steps = surface.steps[-1] * (_MAX_EXTRAPOLATION_FACTOR if extrapolate else 1)
    constraints = _Constraints(compute, epsilon, delta, users, curves.sequence_length, max_steps)

    sizes = _candidate_sizes(surface)
    batch_sizes = [1 << power for power in range(users.bit_length())]
    predictions = []
    rejections = {}
    for size, batch_size in itertools.product(sizes, batch_sizes):
        outcome = _predict(surface, constraints, size, batch_size)
        if isinstance(outcome, str):
            rejections[size, batch_size] = outcome
        else:
            predictions.append(outcome)
    if not predictions:
        raise _no_candidate_error(rejections.values(), extrapolate)

    predictions.sort(key=lambda prediction: prediction["loss"])
    best = predictions[0]
    return best | {
        "epsilon": epsilon,
        "delta": delta,
        "candidates": predictions[:_MAX_CANDIDATES_SHOWN],
        "outside_the_grid": dict(collections.Counter(rejections.values())),
        "left_out_error": left_out_errors(curves),
        "warnings": _warnings_about(best, rejections, sizes, curves, surface),
    }


def _candidate_sizes(surface: LossSurface) -> list[int]:
    """Returns the grid's model sizes and the geometric mean of each neighbouring pair, in ascending order."""
    midpoints = np.sqrt(surface.sizes[:-1] * surface.sizes[1:].astype(float))
    return sorted({*surface.sizes.tolist(), *np.rint(midpoints).astype(int).tolist()})


def _predict(surface: LossSurface, constraints: _Constraints, size: int, batch_size: int) -> dict[str, Any] | str:
    """Returns a candidate's steps, noise and predicted loss, or else the key of the reason to reject it."""
    flops_per_step = _FLOPS_PER_PARAMETER_AND_TOKEN * size * batch_size * constraints.sequence_length
    steps = math.floor(constraints.compute / flops_per_step)
    if steps < surface.steps[0]:
        return "too_few_steps"
    if steps > constraints.max_steps:
        return "too_many_steps"
    try:
        noise_multiplier = accounting.calibrate(
            method=SamplingMethod.ULS,
            rate=batch_size / constraints.users,
            steps=steps,
            epsilon=constraints.epsilon,
            delta=constraints.delta,
        )
    except accounting.AccountingError:
        return "not_accountable"
    ratio = noise_multiplier / batch_size
    if ratio < surface.ratios[0]:
        return "too_little_noise"
    if ratio > surface.ratios[-1]:
        return "too_much_noise"
    return {
        "parameters": size,
        "batch_size": batch_size,
        "steps": steps,
        "noise_multiplier": noise_multiplier,
        "noise_batch_ratio": ratio,
        "loss": surface.loss(size, ratio, steps),
        "extrapolated": bool(steps > surface.steps[-1]),
    }


def _no_candidate_error(reasons: Iterable[str], extrapolate: bool) -> TrainingError:
    counts = collections.Counter(reasons)
    why = ", ".join(f"{count} {_REJECTION_PHRASES[reason]}" for reason, count in counts.items())
    other_remedy = "" if extrapolate else ", or pass --extrapolate to go up to ten times past its steps"
    return TrainingError(f"No use of that compute lies within the grid ({why}). Run a wider grid{other_remedy}.")


def _warnings_about(
    best: dict[str, Any],
    rejections: Mapping[tuple[int, int], str],
    sizes: Sequence[int],
    curves: LossCurves,
    surface: LossSurface,
) -> list[str]:
    """Returns each reason why something outside the grid may beat the best candidate, or its loss may be off."""
    warnings = []
    for neighbouring_batch_size in (best["batch_size"] // 2, best["batch_size"] * 2):
        reason = rejections.get((best["parameters"], neighbouring_batch_size))
        if reason:
            phrase = _REJECTION_PHRASES[reason]
            warnings.append(f"The next batch size lies outside the grid, {phrase}, and might be better.")
    if best["parameters"] in (sizes[0], sizes[-1]):
        warnings.append("The best size is at the edge of the grid, and one beyond it might be better.")
    if best["batch_size"] < curves.batch_size:
        warnings.append(f"The batch is below the grid's {curves.batch_size}, so the loss will be higher than shown.")
    if best["extrapolated"]:
        warnings.append(f"The loss is extrapolated past step {surface.steps[-1]:.0f}, where the smoothed curves end.")
    return warnings
