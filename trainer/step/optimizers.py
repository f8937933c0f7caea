"""Optimizers and learning-rate schedules. They see only the noised gradient."""

import jax
import optax

from trainer.config import TrainingConfig


def schedule(config: TrainingConfig) -> optax.Schedule:
    peak, warmup = config.learning_rate, config.warmup_steps
    rest = config.steps - warmup
    decays = {
        "none": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(peak, rest),
    }
    # The first step's rate is above zero, since it costs as much privacy as any other.
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    return optax.join_schedules([rise, decays[config.decay]], [warmup])


def make_optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    directions = {
        "sgd": [],
        "adam": [optax.scale_by_adam()],
        # Without Adafactor's scaling by a parameter's size, which would freeze LoRA's zero factor.
        "adafactor": [optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0)],
    }
    matrices = optax.add_decayed_weights(
        config.weight_decay, mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights)
    )
    return optax.chain(*directions[config.optimizer], matrices, optax.scale_by_learning_rate(schedule(config)))
