"""A classifier's new head, centred and scaled on a few sentences of our own. It takes nothing from the data.

Pretrained RoBERTa's first output hardly depends on the text: in roberta-base it varies by under a tenth of its length.
Under the usual initialisation a gradient is nearly all that constant, which uses up the clip norm.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.attention import within_examples
from trainer.models.family import CLASSIFIER
from trainer.models.layers import Stacking
from trainer.models.network import Network, Weights
from trainer.models.tokenizer import Tokenizer

_SENTENCES = (
    "Thanks.",
    "where is it",
    "The train leaves at nine.",
    "a red door on the left",
    "I could not find my keys, so I walked.",
    "Prices rose by 3% in March, the report said.",
    "this works well enough for now",
    "Why does the engine stop when it rains?",
    "not what we had hoped for",
    "She planted beans and onions behind the house last spring.",
    "Please send the form again",
    "an old song about the sea",
    "We loved it!",
    "He was late, tired and angry.",
    "click save to keep your changes",
    "Water boils at a lower temperature on a mountain.",
)
# Of the inputs to tanh, which keeps them in its steep part.
_DEVIATION = 0.5
_LEAST_SPREAD = 1e-2


def new_head(network: Network, tokenizer: Tokenizer, weights: Weights, seed: int) -> Weights:
    head = network.initial([name for name in network.shapes if name.startswith(CLASSIFIER)], seed)
    sentences = [tokens[: network.architecture.sizes.positions] for tokens in tokenizer.encode(_SENTENCES)]
    tokens_S, positions_S = np.concatenate(sentences), np.concatenate([np.arange(len(one)) for one in sentences])

    @jax.jit
    def first_outputs(weights: Weights) -> jax.Array:
        model: Any = network.bind(weights)
        attend = within_examples(jnp.asarray(positions_S), causal=False)
        return model.encode(tokens_S, positions_S, attend, Stacking(scan=True))[positions_S == 0]

    outputs_NxD = np.asarray(first_outputs(weights | head))
    centre_D = outputs_NxD.mean(axis=0)
    spread = max(float(np.linalg.norm(outputs_NxD.std(axis=0))), _LEAST_SPREAD)
    matrix = head[f"{CLASSIFIER}dense.weight"]
    matrix = matrix * np.float32(_DEVIATION / spread / matrix.std())
    return head | {f"{CLASSIFIER}dense.weight": matrix, f"{CLASSIFIER}dense.bias": -matrix @ centre_D}
