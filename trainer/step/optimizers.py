"""Optimizers and learning-rate schedules. In a private run they see only the noised gradient."""

import math

import jax
import optax

from trainer.config import TrainingConfig


def schedule(config: TrainingConfig) -> optax.Schedule:
    """Returns step -> learning rate: a linear warm-up, the peak, and the decay at the end."""
    peak, warmup_steps = config.learning_rate, config.warmup_steps
    decay_steps = math.ceil(config.decay_share * (config.steps - warmup_steps))
    decays = {
        "none": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0.0, decay_steps),
        "cosine": optax.cosine_decay_schedule(peak, decay_steps),
    }
    # The first step's rate is above zero, since that step costs as much privacy as any other.
    warmup = optax.linear_schedule(peak / (warmup_steps + 1), peak, warmup_steps)
    phases = [warmup, optax.constant_schedule(peak), decays[config.decay]]
    return optax.join_schedules(phases, [warmup_steps, config.steps - decay_steps])


def make_optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    """Returns the config's optimizer. Weight decay applies to matrices only.

    A checkpoint names the optimizer's state by its place in this chain, so the order must stay.
    """
    preconditioners = {
        "sgd": [],
        "adam": [optax.scale_by_adam(config.beta1, config.beta2)],
        # This leaves out Adafactor's scaling by a parameter's size, which would freeze LoRA's factor of zeros.
        "adafactor": [optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0)],
    }
    weight_decay = optax.add_decayed_weights(
        config.weight_decay, mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights)
    )
    return optax.chain(*preconditioners[config.optimizer], weight_decay, optax.scale_by_learning_rate(schedule(config)))
