"""Initialises a classifier's new head, centred and scaled on a few fixed sentences. It takes nothing from the data.

The head reads one vector of the encoder's output for each example. In a pretrained model that vector may hardly depend
on the text: in roberta-base it varies by under a tenth of its length. Under the usual initialisation, a gradient would
come almost wholly from the constant part, which uses up the clip norm and leaves little of the text's signal.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.attention import within_examples
from trainer.models.families.encoder import EncoderArchitecture
from trainer.models.family import Weights
from trainer.models.network import Network
from trainer.models.sample_text import SENTENCES
from trainer.models.stacking import Stacking
from trainer.models.tokenizer import Tokenizer

# The standard deviation that the inputs to the head's activation get, which keeps a tanh in its steep part.
_ACTIVATION_INPUT_STD = 0.5
# Limits the scaling, for an encoder whose output hardly varies at all.
_MIN_SPREAD = 1e-2


def initialise_head(network: Network, tokenizer: Tokenizer, weights: Weights, seed: int) -> Weights:
    """Returns a random head whose first layer's outputs, over the sentences, have mean 0 and a moderate spread."""
    architecture = network.architecture
    assert isinstance(architecture, EncoderArchitecture)
    head = network.initial_weights(filter(architecture.is_in_head, network.shapes), seed)
    outputs_NxD = _pooled_outputs(network, tokenizer, weights | head)
    centre_D = outputs_NxD.mean(axis=0)
    spread = max(float(np.linalg.norm(outputs_NxD.std(axis=0))), _MIN_SPREAD)
    matrix_name, bias_name = (f"{architecture.HEAD_INPUT_LAYER}.{part}" for part in ("weight", "bias"))
    matrix = head[matrix_name] * np.float32(_ACTIVATION_INPUT_STD / spread / head[matrix_name].std())
    if bias_name in head:
        return head | {matrix_name: matrix, bias_name: -matrix @ centre_D}
    # A layer without a bias is centred by making it blind to the centre's direction.
    direction_D = centre_D / max(float(np.linalg.norm(centre_D)), _MIN_SPREAD)
    return head | {matrix_name: matrix - np.outer(matrix @ direction_D, direction_D)}


def _pooled_outputs(network: Network, tokenizer: Tokenizer, weights: Weights) -> np.ndarray:
    """Returns the vector that the head reads for each of the N sentences."""
    max_length = network.architecture.sizes.positions
    sentences = [tokens[:max_length] for tokens in tokenizer.encode(SENTENCES)]
    tokens_S = np.concatenate(sentences)
    positions_S = np.concatenate([np.arange(len(sentence)) for sentence in sentences])

    @jax.jit
    def encode(weights: Weights) -> jax.Array:
        model: Any = network.bind(weights)
        attend = within_examples(jnp.asarray(positions_S), causal=False)
        return model.pooled(tokens_S, positions_S, attend, Stacking(scan=True))[positions_S == 0]

    return np.asarray(encode(weights))
