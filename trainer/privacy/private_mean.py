"""The mechanism of one private step: clip each unit's gradient, add them up, add noise once, and divide.

Guarantee: for units that `sampling` drew, the mean and the next clip norm are one step of the `Mechanism` that the
accountant bounds. The optimizer sees nothing else of the data, so the weights cost no further privacy.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from accounting import Mechanism
from trainer.config import PrivacyConfig
from trainer.models.network import Rows, Weights
from trainer.privacy.adaptive_clipping import next_clip_norm
from trainer.privacy.clipping import ClipRule, Gradients
from trainer.privacy.gradients import GhostMatrices, RowLoss, StepStatistics, sum_clipped_gradients
from trainer.privacy.noise import NoiseState, noise_for
from trainer.privacy.secret import Secret

# The clip norm -> the total of `sum_microbatch` over all of a step's microbatches, devices and hosts.
SumOverUnits = Callable[[jax.Array], tuple[Gradients, StepStatistics]]

# A smaller clip norm would scale up gradients that are nothing but rounding error.
_MIN_CLIP_NORM_TO_TOP_UP = 1e-3


class MeanGradient(NamedTuple):
    """One step's gradient for the optimizer, with what the next step and the private log need."""

    gradient: Gradients
    next_clip_norm: jax.Array
    next_noise_state: Any
    statistics: StepStatistics


class PrivateMean:
    """Averages the gradients of a step's units with differential privacy."""

    # A unit's examples count equally in its loss, whatever their lengths.
    weighs_by_token = False

    def __init__(self, mechanism: Mechanism, settings: PrivacyConfig) -> None:
        self._mechanism = mechanism
        self._settings = settings
        self._noise = noise_for(mechanism)
        self.divisor = mechanism.divisor
        self.examples_per_unit = self.examples_per_row = mechanism.examples_per_unit
        # How many arrays of the gradient's size the noise holds at once, beside the sum itself.
        self.noise_copies = mechanism.bands if mechanism.band_coefficients else 0
        self.first_clip_norm = settings.clip_norm
        self.clips_per_layer = settings.clipping == "per_layer"

    def __call__(self, sum_over_units: SumOverUnits, clip_norm: jax.Array, noise_state: NoiseState) -> MeanGradient:
        """Returns the step's noised mean gradient. A step with no units gets its noise like any other."""
        # 1. Each unit moves this sum by at most 1.
        sums, statistics = sum_over_units(clip_norm)
        # 2. The noise goes on the whole sum, once.
        noised_sums, next_noise_state = self._noise.update(sums, noise_state)
        # 3. The divisor is the expected number of units. The number that was drawn is not public.
        gradient = divide(noised_sums, self._mechanism.divisor)
        # 4. Adaptive clipping also releases a noised count, which moves the clip norm.
        if self._mechanism.count_noise:
            clip_norm = next_clip_norm(clip_norm, statistics, self._mechanism, self._settings, noise_state)
        return MeanGradient(gradient, clip_norm, next_noise_state, statistics)

    def sum_microbatch(
        self, loss: RowLoss, weights: Weights, rows: Rows, clip_norm: jax.Array, ghosts: GhostMatrices
    ) -> tuple[Gradients, StepStatistics]:
        """Returns the sum of the clipped gradients of the units on one device. No gradient leaves it unclipped."""
        clip = ClipRule(clip_norm, per_layer=self.clips_per_layer)
        return sum_clipped_gradients(loss, weights, rows, clip, ghosts)

    def init_noise(self, secret: Secret, shapes: Mapping[str, Any], step: int) -> NoiseState:
        """Returns the state of the noise before `step`, for gradients with these shapes."""
        return self._noise.init(secret, shapes, step)

    def may_top_up(self, true_float32: bool) -> bool:
        """Returns whether a short unit may fill a spare row of a longer shape.

        A unit's rounding changes with its shape, so one user could move the others' gradients by pushing them into
        other shapes. That is negligible only if products are in `true_float32`, which no accelerator's are, and
        nothing magnifies the rounding. A tiny clip norm does, and so does a layer's own. Under adaptive clipping,
        rounding can carry a norm across the threshold that is counted.
        """
        settings = self._settings
        return true_float32 and settings.clipping == "flat" and settings.clip_norm >= _MIN_CLIP_NORM_TO_TOP_UP

    def shape_groups(self, ghosts_by_shape: Sequence[GhostMatrices], true_float32: bool) -> list[int]:
        """Numbers the microbatch shapes, so that a unit adds the same to the sum in all shapes that share a number."""
        if not self.may_top_up(true_float32):
            return list(range(len(ghosts_by_shape)))
        # Only a ghost's norm has a floor, so a unit is scaled differently in a shape that has other ghosts.
        starts_new_group = (before != after for before, after in itertools.pairwise(ghosts_by_shape))
        return list(itertools.accumulate(starts_new_group, initial=0))


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def divide(sums: Gradients, divisor: int) -> Gradients:
    """Returns the sums over a fixed divisor. It reuses their memory."""
    return {name: total / divisor for name, total in sums.items()}
