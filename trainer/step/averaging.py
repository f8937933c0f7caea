"""The two ways to average a step's gradients: `PrivateMean`, and `PlainMean` for training without privacy."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from accounting import Mechanism
from trainer.config import PrivacyConfig
from trainer.models.network import Rows, Weights
from trainer.privacy import gradients
from trainer.privacy.clipping import Gradients
from trainer.privacy.gradients import GhostMatrices, RowLoss, StepStatistics
from trainer.privacy.private_mean import MeanGradient, PrivateMean, SumOverUnits, divide
from trainer.privacy.secret import Secret


class PlainMean:
    """Averages gradients with no clipping and no noise. It has the methods of `PrivateMean`, which explains them."""

    weighs_by_token = True
    examples_per_unit = 1
    noise_copies = 0
    clips_per_layer = False
    # Every checkpoint holds a clip norm. Nothing reads this one.
    first_clip_norm = 1.0

    def __init__(self, divisor: int, packs_documents: bool = True) -> None:
        self.divisor = divisor
        # A row of a packed corpus holds parts of any number of documents.
        self.examples_per_row = None if packs_documents else 1

    def __call__(self, sum_over_units: SumOverUnits, clip_norm: jax.Array, noise_state: None) -> MeanGradient:
        sums, statistics = sum_over_units(clip_norm)
        return MeanGradient(divide(sums, self.divisor), clip_norm, None, statistics)

    def sum_microbatch(
        self, loss: RowLoss, weights: Weights, rows: Rows, clip_norm: jax.Array, ghosts: GhostMatrices
    ) -> tuple[Gradients, StepStatistics]:
        return sum_plain_gradients(loss, weights, rows)

    def init_noise(self, secret: Secret, shapes: Mapping[str, Any], step: int) -> None:
        return None

    def may_top_up(self, true_float32: bool) -> bool:
        return True

    def shape_groups(self, ghosts_by_shape: Sequence[GhostMatrices], true_float32: bool) -> list[int]:
        return [0] * len(ghosts_by_shape)


Averaging = PrivateMean | PlainMean


def averaging_for(privacy: PrivacyConfig, mechanism: Mechanism | None, packs_documents: bool = True) -> Averaging:
    """Returns how a run averages its gradients. Only one without privacy, and so no mechanism, may pack documents."""
    if mechanism is None:
        return PlainMean(privacy.expected_units, packs_documents)
    return PrivateMean(mechanism, privacy)


def sum_plain_gradients(loss: RowLoss, weights: Weights, rows: Rows) -> tuple[Gradients, StepStatistics]:
    """Returns the gradient of the rows' total loss. No unit's own gradient is ever formed."""

    def total_loss(weights: Weights, piece: Rows) -> jax.Array:
        return jnp.sum(jax.vmap(loss, in_axes=(None, 0))(weights, piece))

    value, total = gradients.sum_over_pieces(lambda piece: jax.value_and_grad(total_loss)(weights, piece), rows)
    units, tokens = jnp.sum(gradients.is_real_unit(rows)), gradients.count_tokens(rows)
    return total, StepStatistics(units, tokens, loss=value, norm=0, clipped=0, non_finite=0)
