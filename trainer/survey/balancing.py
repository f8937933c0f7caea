"""Finds a scale for each of LoRA's projections, so that the noise disturbs a language model equally through all.

In a pretrained model, some projections' gradients are many times as large as others'. Those few use up the clip norm,
and the noise in their weights does most of the harm, while the rest hardly learn. So each update is scaled by the
inverse of its projection's gradient norm. That also lets one learning rate suit models whose gradients differ in size.

It takes nothing from the data. The inputs are fixed sentences, and the targets are drawn from the model's own output.
"""

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config import MAX_LORA_SCALE, MIN_LORA_SCALE, TuningConfig
from trainer.models.lazy_tensor import place
from trainer.models.loss import cross_entropy
from trainer.models.network import Network, Tactics, Weights
from trainer.models.sample_text import SENTENCES
from trainer.models.storage import Model

_ROWS = 8
_ROW_LENGTH = 64
# The random directions in which a projection's input is probed, in each row.
_DIRECTIONS = 8
# At rank 1, the squared norms of all the scaled projections' gradients add up to this for each token. It sets the unit
# of the learning rate, and leaves distilgpt2's scales near 1.
_TOTAL_SQUARED_NORM = 1300.0
# A projection with next to no gradient at the start would get a huge scale, at which its noise is no longer harmless.
_MOST_OVER_MEDIAN = 4.0


def balanced_scales(model: Model, targets: tuple[str, ...] | None, rank: int) -> dict[str, float]:
    """Returns `tuning.scales` for LoRA on these targets, to two digits.

    Each of the `rank` pairs of vectors brings its own noise, so a higher rank gets smaller scales.
    """
    squared_norms = squared_gradient_norms(model, targets)
    share = _TOTAL_SQUARED_NORM / (len(squared_norms) * rank)
    scales = np.sqrt(share / np.maximum(list(squared_norms.values()), share / MAX_LORA_SCALE**2))
    scales = np.clip(scales, MIN_LORA_SCALE, _MOST_OVER_MEDIAN * np.median(scales))
    return {name: float(f"{scale:.2g}") for name, scale in zip(squared_norms, scales, strict=True)}


def squared_gradient_norms(model: Model, targets: tuple[str, ...] | None) -> dict[str, float]:
    """Estimates, for each target projection, the squared norm of its matrix's gradient, divided by the row's tokens.

    It never forms that gradient G. With a standard normal D as LoRA's `down` factor and zeros as `up`, the gradient of
    `up` is DᵀG, each of whose rows has G's squared norm on average.
    """
    sizes = model.architecture.sizes
    directions = min(_DIRECTIONS, sizes.width // sizes.heads)
    network = Network(model.architecture, TuningConfig(method="lora", rank=directions, targets=targets))
    projections = [name.removesuffix(".lora.up") for name in network.added_names if name.endswith(".lora.up")]
    ups = {f"{name}.lora.up": np.zeros(network.shapes[f"{name}.lora.up"], np.float32) for name in projections}

    def loss(ups: Weights, others: Weights, tokens_S: jax.Array, key: jax.Array) -> jax.Array:
        logits_SxV = network.logits(others | ups, tokens_S, jnp.arange(len(tokens_S)), Tactics(scan=True))
        return jnp.sum(cross_entropy(logits_SxV, jax.random.categorical(key, logits_SxV)))

    gradient_of, base = jax.jit(jax.grad(loss)), place(model.weights)
    generator, rows, totals = np.random.default_rng(0), sample_rows(model), dict.fromkeys(projections, 0.0)
    for number, tokens_S in enumerate(rows):
        downs = {
            f"{name}.lora.down": generator.standard_normal(network.shapes[f"{name}.lora.down"], np.float32)
            for name in projections
        }
        gradients = jax.device_get(gradient_of(ups, base | downs, tokens_S, jax.random.key(number)))
        for name in projections:
            totals[name] += float(np.square(gradients[f"{name}.lora.up"]).sum())
    return {name: total / (directions * sum(map(len, rows))) for name, total in totals.items()}


def sample_rows(model: Model) -> list[np.ndarray]:
    """Returns rows of tokens of one length. Each is the start of a text that has the sentences in another order."""
    generator = np.random.default_rng(0)
    texts = model.tokenizer.encode([" ".join(generator.permutation(SENTENCES)) for _ in range(_ROWS)])
    length = min(_ROW_LENGTH, model.architecture.sizes.positions, *map(len, texts))
    return [tokens[:length] for tokens in texts]
