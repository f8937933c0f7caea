"""Initialises a classifier's new head, centred and scaled on a few fixed sentences. It takes nothing from the data.

The head reads the encoder's output at an example's first token. In pretrained RoBERTa that vector hardly depends on
the text: in roberta-base it varies by under a tenth of its length. Under the usual initialisation, a gradient would
come almost wholly from the constant part, which uses up the clip norm and leaves little of the text's signal.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.attention import within_examples
from trainer.models.family import CLASSIFIER_PREFIX, Weights
from trainer.models.network import Network
from trainer.models.sample_text import SENTENCES
from trainer.models.stacking import Stacking
from trainer.models.tokenizer import Tokenizer

# The standard deviation that the inputs to the head's tanh get, which keeps them in its steep part.
_TANH_INPUT_STD = 0.5
# Limits the scaling, for an encoder whose output hardly varies at all.
_MIN_SPREAD = 1e-2


def initialise_head(network: Network, tokenizer: Tokenizer, weights: Weights, seed: int) -> Weights:
    """Returns a random head whose first layer's outputs, over the sentences, have mean 0 and a moderate spread."""
    head_names = [name for name in network.shapes if name.startswith(CLASSIFIER_PREFIX)]
    head = network.initial_weights(head_names, seed)
    outputs_NxD = _first_token_outputs(network, tokenizer, weights | head)
    centre_D = outputs_NxD.mean(axis=0)
    spread = max(float(np.linalg.norm(outputs_NxD.std(axis=0))), _MIN_SPREAD)
    matrix = head[f"{CLASSIFIER_PREFIX}dense.weight"]
    matrix = matrix * np.float32(_TANH_INPUT_STD / spread / matrix.std())
    return head | {f"{CLASSIFIER_PREFIX}dense.weight": matrix, f"{CLASSIFIER_PREFIX}dense.bias": -matrix @ centre_D}


def _first_token_outputs(network: Network, tokenizer: Tokenizer, weights: Weights) -> np.ndarray:
    """Returns the encoder's output at the first token of each of the N sentences."""
    max_length = network.architecture.sizes.positions
    sentences = [tokens[:max_length] for tokens in tokenizer.encode(SENTENCES)]
    tokens_S = np.concatenate(sentences)
    positions_S = np.concatenate([np.arange(len(sentence)) for sentence in sentences])

    @jax.jit
    def encode(weights: Weights) -> jax.Array:
        model: Any = network.bind(weights)
        attend = within_examples(jnp.asarray(positions_S), causal=False)
        return model.encode(tokens_S, positions_S, attend, Stacking(scan=True))[positions_S == 0]

    return np.asarray(encode(weights))
