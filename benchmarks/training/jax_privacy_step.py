"""DP-SGD in JAX Privacy. It brings no model, so it gets ours, with Optax's loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_privacy
import optax

from benchmarks.training.padding import Padded, padded
from trainer.config import Config
from trainer.hardware import devices
from trainer.models.lazy_tensor import cast, place
from trainer.models.network import Network, Weights
from trainer.models.starting import load_base_model
from trainer.privacy.batching import Unit

# Rows are rounded up to one of this many lengths, as ours are, or nearly every microbatch would need compiling.
_ROW_LENGTHS = 16


class JaxPrivacyStep:
    def __init__(self, config: Config, microbatch_size: int = 1) -> None:
        devices.use_compilation_cache()
        base, _ = load_base_model(config)
        network = Network(base.architecture, config.tuning)
        start = base.weights | network.initial_weights(network.added_names, 0)
        self._frozen = place({name: cast(weight, "float32") for name, weight in start.items()})
        self._weights = {name: self._frozen.pop(name) for name in network.trainable_names}
        self.microbatch_size = microbatch_size
        self._length_multiple = config.model.sequence_length // _ROW_LENGTHS

        def loss(weights: Weights, row: Padded, frozen: Weights) -> jax.Array:
            logits = network.logits(frozen | weights, row.tokens, jnp.arange(row.tokens.size))
            return optax.softmax_cross_entropy_with_integer_labels(logits, row.targets) @ row.weights

        clip_norm = config.privacy.clip_norm
        clipped = jax_privacy.clipped_grad(loss, l2_clip_norm=clip_norm, keep_batch_dim=False, return_values=True)
        noise = jax_privacy.noise_addition.gaussian_privatizer(stddev=clip_norm, prng_key=jax.random.key(0))
        optimizer = optax.chain(noise, optax.adam(config.training.learning_rate))

        def add(total: Weights, weights: Weights, rows: Padded, frozen: Weights) -> tuple[Weights, jax.Array]:
            gradients, extras = clipped(weights, rows, frozen)
            return jax.tree.map(jnp.add, total, gradients), jnp.sum(extras.values)

        def update(weights: Weights, state: Any, total: Weights) -> tuple[Any, Any]:
            updates, state = optimizer.update(total, state, weights)
            return optax.apply_updates(weights, updates), state

        self._state = optimizer.init(self._weights)
        self._add, self._update = jax.jit(add, donate_argnums=0), jax.jit(update, donate_argnums=(0, 1))

    def __call__(self, units: Sequence[Unit]) -> float:
        total, losses = jax.tree.map(jnp.zeros_like, self._weights), []
        for rows in self.microbatches(units):
            total, loss = self._add(total, self._weights, rows, self._frozen)
            losses.append(loss)
        self._weights, self._state = jax.block_until_ready(self._update(self._weights, self._state, total))
        return float(sum(losses)) / sum(map(len, units))

    def microbatches(self, units: Sequence[Unit]) -> list[Padded]:
        return padded(units, self.microbatch_size, self._length_multiple)
