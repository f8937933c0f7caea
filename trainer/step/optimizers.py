"""Optimizers and learning-rate schedules. In a private run they see only the noised gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainer.config import TrainingConfig

# Keeps Adam from dividing by zero. It is Optax's default.
_LEAST_DIVISOR = 1e-8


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


def scale_by_tensor_adam(beta1: float, beta2: float) -> optax.GradientTransformation:
    """Returns Adam with Nesterov's momentum, and with one mean of the squared gradient for each whole tensor.

    The privacy noise is far larger than the gradient, and equally large in every entry. So in a short run, Adam's
    separate means differ mostly by chance, and dividing by them only adds noise.
    """

    def init(weights: Any) -> optax.ScaleByAdamState:
        squares = jax.tree.map(lambda _: jnp.zeros((), jnp.float32), weights)
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(weights), squares)

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, optax.ScaleByAdamState]:
        count = state.count + 1
        means = optax.tree.update_moment(gradients, state.mu, beta1, 1)
        new_squares = jax.tree.map(lambda gradient: jnp.mean(gradient**2), gradients)
        squares = optax.tree.update_moment(new_squares, state.nu, beta2, 1)

        def direction(gradient: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
            looking_ahead = beta1 * mean / (1 - beta1**count) + (1 - beta1) * gradient
            return looking_ahead / (jnp.sqrt(square / (1 - beta2**count)) + _LEAST_DIVISOR)

        return jax.tree.map(direction, gradients, means, squares), optax.ScaleByAdamState(count, means, squares)

    return optax.GradientTransformation(init, update)


def make_optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    """Returns the config's optimizer. Weight decay applies to matrices only.

    A checkpoint names the optimizer's state by its place in this chain, so the order must stay.
    """
    preconditioners = {
        "sgd": [],
        "adam": [optax.scale_by_adam(config.beta1, config.beta2)],
        "tensor_adam": [scale_by_tensor_adam(config.beta1, config.beta2)],
        # This leaves out Adafactor's scaling by a parameter's size, which would freeze LoRA's factor of zeros.
        "adafactor": [optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0)],
    }
    weight_decay = optax.add_decayed_weights(
        config.weight_decay, mask=lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights)
    )
    return optax.chain(*preconditioners[config.optimizer], weight_decay, optax.scale_by_learning_rate(schedule(config)))
