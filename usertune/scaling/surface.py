"""Fits the loss as a function of model size, noise-batch ratio σ / B and steps, from a grid's loss curves.

Each curve is smoothed by a rolling mean over a tenth of its steps. Isotonic regression then makes the loss fall with
the steps, and rise with the ratio. Size, ratio and steps are interpolated on logarithmic axes.

In the names of arrays, N counts model sizes, R ratios, L learning rates and T steps.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel
from scipy import interpolate, optimize
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import read_versioned

FORMAT_VERSION = 1
CURVES_FILE = "curves.json"

# A curve is smoothed by a rolling mean whose window is the run's length divided by this.
_WINDOWS_PER_RUN = 10
# The exponents that the fit of a power law tries.
_POWER_LAW_EXPONENTS = np.geomspace(0.02, 3, 120)
# The most steps of one curve at which a fit's error is measured.
_MAX_CHECKED_STEPS = 10


class LossCurves(BaseModel):
    """The content of curves.json: the training loss at every step of every run of a grid."""

    format_version: int = FORMAT_VERSION
    sequence_length: int
    batch_size: int
    # The models' numbers of parameters, and the noise-batch ratios. Both are in ascending order.
    sizes: list[int]
    ratios: list[float]
    learning_rates: list[float]
    # Indexed by size, ratio, learning rate and step.
    losses: list[list[list[list[float]]]]


def read_curves(folder: UPath) -> LossCurves:
    """Reads the loss curves of the finished grid in a folder."""
    if not (folder / CURVES_FILE).is_file():
        raise TrainingError(f"{folder} holds no finished grid. Make one with `usertune scaling run`.")
    return read_versioned(folder / CURVES_FILE, LossCurves, FORMAT_VERSION)


class LossSurface:
    """Predicts the loss between the runs of a grid, and past their last step."""

    def __init__(self, sizes: np.ndarray, ratios: np.ndarray, steps: np.ndarray, losses_NxRxT: np.ndarray) -> None:
        self.sizes = sizes
        self.ratios = ratios
        self.steps = steps
        # Measured losses are noisy, so they are first made to fall with the steps, and then to rise with the ratio.
        falling_NxRxT = np.apply_along_axis(_nearest_decreasing, 2, losses_NxRxT)
        self._losses_NxRxT = np.apply_along_axis(_nearest_increasing, 1, falling_NxRxT)
        self._power_laws_NxRx2 = np.apply_along_axis(self._fit_power_law, 2, self._losses_NxRxT)

    @classmethod
    def fit(cls, curves: LossCurves) -> Self:
        """Returns the surface of a grid's curves, after smoothing them."""
        return cls(*_smooth(curves))

    def loss(self, size: float, ratio: float, steps: float) -> float:
        """Returns the predicted loss, interpolated on logarithmic axes.

        The size and the ratio must lie within the grid. Past the last step, each curve goes on as a power law.
        """
        axes = (np.log(self.sizes), np.log(self.ratios))
        return float(interpolate.interpn(axes, self._losses_after(steps), np.log([size, ratio]))[0])

    def _losses_after(self, steps: float) -> np.ndarray:
        """Returns every curve's loss after this many steps, as an N x R array."""
        last_step = self.steps[-1]
        if steps > last_step:
            amplitude_NxR, exponent_NxR = np.moveaxis(self._power_laws_NxRx2, 2, 0)
            # Only the power law's change since the last step is used, so that the curve has no jump there.
            return self._losses_NxRxT[..., -1] + amplitude_NxR * ((steps / last_step) ** -exponent_NxR - 1)
        losses_TxNxR = np.moveaxis(self._losses_NxRxT, 2, 0)
        return interpolate.interpn((np.log(self.steps),), losses_TxNxR, np.log([steps]))[0]

    def _fit_power_law(self, losses_T: np.ndarray) -> np.ndarray:
        """Returns A and α of the E + A / t^α that best fits a curve, where t is the step divided by the last step.

        The first quarter of the curve is left out. For each α that is tried, E and A come from non-negative least
        squares.
        """
        is_late = self.steps >= self.steps[-1] / 4
        relative_steps = self.steps[is_late] / self.steps[-1]
        amplitudes = []
        residuals = []
        for exponent in _POWER_LAW_EXPONENTS:
            terms = np.stack([np.ones_like(relative_steps), relative_steps**-exponent], axis=1)
            (_, amplitude), residual = optimize.nnls(terms, losses_T[is_late])
            amplitudes.append(amplitude)
            residuals.append(residual)
        best = int(np.argmin(residuals))
        return np.array([amplitudes[best], _POWER_LAW_EXPONENTS[best]])


def _nearest_decreasing(values: np.ndarray) -> np.ndarray:
    return optimize.isotonic_regression(values, increasing=False).x


def _nearest_increasing(values: np.ndarray) -> np.ndarray:
    return optimize.isotonic_regression(values, increasing=True).x


class _SmoothedCurves(NamedTuple):
    sizes: np.ndarray
    ratios: np.ndarray
    # The middle of each window of the rolling mean, as a number of updates.
    steps: np.ndarray
    losses_NxRxT: np.ndarray


def _smooth(curves: LossCurves) -> _SmoothedCurves:
    """Returns the rolling mean of the losses, taking at each step the learning rate whose mean is lowest."""
    losses_NxRxLxT = np.array(curves.losses)
    run_length = losses_NxRxLxT.shape[-1]
    window = run_length // _WINDOWS_PER_RUN

    def rolling_mean(values: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(values, window, axis=-1).mean(axis=-1)

    # A step's loss is measured before its update, so the first loss is that after 0 updates.
    steps = rolling_mean(np.arange(run_length))
    losses_NxRxT = rolling_mean(losses_NxRxLxT).min(axis=2)
    return _SmoothedCurves(np.array(curves.sizes), np.array(curves.ratios), steps, losses_NxRxT)


def left_out_errors(curves: LossCurves) -> dict[str, Any]:
    """Returns how far, in nats, a fit to part of the grid is from the smoothed losses of the part that was left out.

    It leaves out each inner size, each inner ratio, and the second half of the steps, in turn. An axis with only two
    values has no inner one, and is missing from the result. Errors are measured in the second half of the steps.
    """
    sizes, ratios, steps, losses_NxRxT = _smooth(curves)
    half = len(steps) // 2
    checked_steps = np.unique(np.linspace(half, len(steps) - 1, _MAX_CHECKED_STEPS).astype(int))

    def errors_of(surface: LossSurface, size_indices: Iterable[int], ratio_indices: Iterable[int]) -> list[float]:
        return [
            surface.loss(sizes[n], ratios[r], steps[t]) - losses_NxRxT[n, r, t]
            for n, r, t in itertools.product(size_indices, ratio_indices, checked_steps)
        ]

    all_sizes = range(len(sizes))
    all_ratios = range(len(ratios))
    errors_by_axis: dict[str, list[float]] = {"size": [], "ratio": []}
    for n in all_sizes[1:-1]:
        without_size = LossSurface(np.delete(sizes, n), ratios, steps, np.delete(losses_NxRxT, n, axis=0))
        errors_by_axis["size"] += errors_of(without_size, [n], all_ratios)
    for r in all_ratios[1:-1]:
        without_ratio = LossSurface(sizes, np.delete(ratios, r), steps, np.delete(losses_NxRxT, r, axis=1))
        errors_by_axis["ratio"] += errors_of(without_ratio, all_sizes, [r])
    without_later_steps = LossSurface(sizes, ratios, steps[:half], losses_NxRxT[..., :half])
    errors_by_axis["later_steps"] = errors_of(without_later_steps, all_sizes, all_ratios)
    return {axis: _summarize_errors(errors, len(checked_steps)) for axis, errors in errors_by_axis.items() if errors}


def _summarize_errors(errors: list[float], errors_per_curve: int) -> dict[str, Any]:
    return {
        "runs": len(errors) // errors_per_curve,
        "rms": math.sqrt(np.mean(np.square(errors))),
        "worst": float(np.abs(errors).max()),
    }
