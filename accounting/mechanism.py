"""The one immutable description of a private run, which the sampler, the noise and the accountant all read."""

import itertools
import math
from dataclasses import dataclass, replace
from numbers import Real

from accounting.bands import check_bands, check_coefficients
from accounting.sampling_method import SamplingMethod, sampling_method
from accounting.validation import AccountingError, check_count, check_positive, check_rate

# The most factors that a noise schedule may have.
MAX_SEGMENTS = 8


@dataclass(frozen=True)
class Mechanism:
    """The settings that decide how private a run is. *Mechanism* is the field's word for a randomised computation.

    Each of the run's `steps` outputs (the sum of the sampled units' gradients + N(0, σ²I)) / `divisor`, where each
    gradient has a norm of at most 1. A unit is a user under ULS, and one of a user's examples under ELS.

    The fields are stored in files, so their names and their order must stay.
    """

    method: SamplingMethod
    # The average chance that a unit is in a step. Each is sampled independently, when a uniform 64-bit integer is below
    # floor(`rate_in_turn` · 2⁶⁴). The true chance is therefore never higher, and a lower one is only more private.
    rate: float
    # The expected number of units in a step. It does not affect ε.
    divisor: int
    # The most examples of one user in a step. A user with fewer is only more private.
    group_size: int
    # σ, the standard deviation of the noise, on the scale where a unit's norm is at most 1.
    noise_multiplier: float
    steps: int
    # Each noise value is a sum of this many Gaussians, for the reason that `accounting.reach` gives.
    noise_draws: int = 1
    # Cuts the steps into equal *segments*, one for each factor here, and multiplies σ by the factor in each.
    noise_schedule: tuple[float, ...] = ()
    # σ_b, for adaptive clipping. Each unit then also adds ±½ or 0 to a count, which gets noise of this standard
    # deviation. The noise on the sum rises to the σ_g with σ_g⁻² + (2σ_b)⁻² = σ⁻², which makes the sum and the count
    # together one mechanism with noise multiplier σ (Andrew et al. 2021).
    count_noise: float | None = None
    # For banded noise, the coefficients that `accounting.bands` describes: one for each band. Plain noise has none.
    band_coefficients: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", sampling_method(self.method))
        check_rate(self.rate)
        check_count("group_size", self.group_size)
        check_count("steps", self.steps)
        check_count("divisor", self.divisor)
        check_count("noise_draws", self.noise_draws)
        check_positive("noise_multiplier", self.noise_multiplier)
        # Store plain Python numbers. A NumPy float32 would carry its low precision into the sampler and the accountant.
        for name in ("rate", "noise_multiplier"):
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("divisor", "group_size", "steps", "noise_draws"):
            object.__setattr__(self, name, int(getattr(self, name)))
        self._check_and_convert_schedule()
        self._check_and_convert_count_noise()
        self._check_and_convert_bands()

    def _check_and_convert_schedule(self) -> None:
        if not isinstance(self.noise_schedule, tuple | list):
            raise AccountingError(f"noise_schedule is {self.noise_schedule!r}: give a list of factors.")
        for factor in self.noise_schedule:
            check_positive("a factor of noise_schedule", factor)
        object.__setattr__(self, "noise_schedule", tuple(map(float, self.noise_schedule)))
        limit = min(MAX_SEGMENTS, self.steps)
        if len(self.noise_schedule) > limit:
            raise AccountingError(f"noise_schedule has {len(self.noise_schedule)} segments: give at most {limit}.")

    def _check_and_convert_count_noise(self) -> None:
        if self.count_noise is None:
            return
        check_positive("count_noise", self.count_noise)
        object.__setattr__(self, "count_noise", float(self.count_noise))
        # σ_g grows without bound as σ_b falls to σ / 2. The margin keeps rounding error out of σ_g, and refuses only
        # a σ_b that would make σ_g 700 times σ or more.
        if self.count_noise <= (1 + 1e-6) * self.max_noise_multiplier / 2:
            raise AccountingError(
                f"count_noise is {self.count_noise:g}, which leaves no budget for the gradient: "
                f"give more than half of σ = {self.max_noise_multiplier:g}."
            )

    def _check_and_convert_bands(self) -> None:
        coefficients = self.band_coefficients
        if not isinstance(coefficients, tuple | list) or not all(isinstance(one, Real) for one in coefficients):
            raise AccountingError(f"band_coefficients is {coefficients!r}: give a list of numbers.")
        object.__setattr__(self, "band_coefficients", tuple(map(float, coefficients)))
        if not self.band_coefficients:
            return
        check_bands(self.bands, self.rate, self.steps)
        check_coefficients(self.band_coefficients)
        if self.noise_schedule:
            raise AccountingError("bands and noise_schedule do not go together: give one of them.")

    @property
    def bands(self) -> int:
        """The number of turns that the users take. With plain noise it is 1: every step samples from all of them."""
        return max(1, len(self.band_coefficients))

    @property
    def rate_in_turn(self) -> float:
        """The chance that a unit is sampled at a step when it is its user's turn."""
        return min(1.0, self.bands * self.rate)

    @property
    def units_per_user(self) -> int:
        """The most units that one user can have in one step."""
        return self.method.units_per_user(self.group_size)

    @property
    def examples_per_unit(self) -> int:
        """The most examples whose mean gradient is clipped as one unit."""
        return self.method.examples_per_unit(self.group_size)

    @property
    def max_noise_multiplier(self) -> float:
        """The largest σ of any step, with the noise schedule applied."""
        return self.noise_multiplier * max(self.noise_schedule, default=1.0)

    def segments(self, steps: int | None = None) -> list["Mechanism"]:
        """Returns runs that cost what this one does, or its first `steps`. Each has plain noise and a single σ."""
        steps_covered = self.steps if steps is None else steps
        if self.band_coefficients:
            turns_taken = math.ceil(min(steps_covered, self.steps) / self.bands)
            return (
                [replace(self, rate=self.rate_in_turn, steps=turns_taken, band_coefficients=())] if turns_taken else []
            )
        factors = self.noise_schedule if self.noise_schedule else (1.0,)
        edges = [min(self.steps * index // len(factors), steps_covered) for index in range(len(factors) + 1)]
        return [
            replace(self, noise_multiplier=self.noise_multiplier * factor, steps=end - start, noise_schedule=())
            for factor, (start, end) in zip(factors, itertools.pairwise(edges), strict=True)
            if end > start
        ]

    def sum_noise(self, step: int) -> float:
        """Returns the standard deviation of the new noise for the sum of the gradients, at a step counted from 0.

        That is the step's σ, or σ_g if there is `count_noise`. Banded noise is made from it.
        """
        noise_multiplier = self.segments(step + 1)[-1].noise_multiplier
        if self.count_noise is None:
            return noise_multiplier
        # The first factor keeps rounding from leaving less noise than was accounted.
        return (1 + 1e-9) * noise_multiplier / math.sqrt(1 - (noise_multiplier / (2 * self.count_noise)) ** 2)
