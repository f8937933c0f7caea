"""The one immutable description of a private run, which feeds the sampler, the noise and the accountant."""

import itertools
import math
from dataclasses import dataclass, replace

from accounting.errors import AccountingError
from accounting.sampling_method import SamplingMethod, sampling_method
from accounting.validation import check_count, check_positive, check_sampling

MAX_SEGMENTS = 8


@dataclass(frozen=True)
class Mechanism:
    """`steps` releases of (sum of sampled units, each of norm at most 1, + N(0, σ²I)) / divisor.

    A unit is a user under ULS, and one of a user's at most `group_size` examples under ELS. Each is sampled
    independently at each step, when a uniform 64-bit integer is below floor(rate · 2⁶⁴). The true rate
    therefore never exceeds `rate`, and a lower rate or a smaller user is only more private. Each noise value
    is a sum of `noise_draws` Gaussians, for the reason that `accounting.reach` gives.

    A `noise_schedule` cuts the steps into equal segments, and multiplies σ by one factor in each. With
    `count_noise`, σ_b, each unit also adds ±½ or 0 to a count that gets noise of that deviation. The sum's
    noise σ_g then rises until σ_g⁻² + (2σ_b)⁻² = σ⁻², which makes the two one mechanism (Andrew et al. 2021).
    """

    method: SamplingMethod
    rate: float
    divisor: int
    group_size: int
    noise_multiplier: float
    steps: int
    noise_draws: int = 1
    noise_schedule: tuple[float, ...] = ()
    count_noise: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", sampling_method(self.method))
        check_sampling(self.rate, self.group_size, self.steps)
        check_count("divisor", self.divisor)
        check_count("noise_draws", self.noise_draws)
        check_positive("noise_multiplier", self.noise_multiplier)
        # Plain Python numbers: a NumPy float32 would carry its precision into the sampler and the accountant.
        for name in ("rate", "noise_multiplier"):
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("divisor", "group_size", "steps", "noise_draws"):
            object.__setattr__(self, name, int(getattr(self, name)))
        self._check_schedule()
        self._check_count_noise()

    def _check_schedule(self) -> None:
        if not isinstance(self.noise_schedule, tuple | list):
            raise AccountingError(f"noise_schedule is {self.noise_schedule!r}: give a list of factors.")
        for factor in self.noise_schedule:
            check_positive("a factor of noise_schedule", factor)
        object.__setattr__(self, "noise_schedule", tuple(map(float, self.noise_schedule)))
        if len(self.noise_schedule) > (most := min(MAX_SEGMENTS, self.steps)):
            raise AccountingError(f"noise_schedule has {len(self.noise_schedule)} segments: give at most {most}.")

    def _check_count_noise(self) -> None:
        if self.count_noise is None:
            return
        check_positive("count_noise", self.count_noise)
        object.__setattr__(self, "count_noise", float(self.count_noise))
        # The margin keeps σ_g clear of rounding, and refuses only what would multiply it by 700 or more.
        if self.count_noise <= (1 + 1e-6) * self.largest_noise / 2:
            raise AccountingError(
                f"count_noise is {self.count_noise:g}, which leaves no budget for the gradient: "
                f"give more than half of σ = {self.largest_noise:g}."
            )

    @property
    def largest_noise(self) -> float:
        return self.noise_multiplier * max(self.noise_schedule, default=1.0)

    def segments(self, steps: int | None = None) -> list["Mechanism"]:
        """The run, or its first `steps`, as consecutive runs of one σ each."""
        factors, last = self.noise_schedule or (1.0,), self.steps if steps is None else steps
        edges = [min(self.steps * number // len(factors), last) for number in range(len(factors) + 1)]
        return [
            replace(self, noise_multiplier=self.noise_multiplier * factor, steps=end - start, noise_schedule=())
            for factor, (start, end) in zip(factors, itertools.pairwise(edges), strict=True)
            if end > start
        ]

    def sum_noise(self, step: int) -> float:
        """The deviation of the noise on the sum of the gradients, at a step counted from 0."""
        noise = self.segments(step + 1)[-1].noise_multiplier
        if self.count_noise is None:
            return noise
        return (1 + 1e-9) * noise / math.sqrt(1 - (noise / (2 * self.count_noise)) ** 2)

    @property
    def units_per_user(self) -> int:
        """The most units that one user can have in one step."""
        return self.method.units_per_user(self.group_size)

    @property
    def examples_per_unit(self) -> int:
        """The most examples whose mean gradient is clipped as one unit."""
        return self.method.examples_per_unit(self.group_size)
