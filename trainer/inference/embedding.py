"""Turns texts into vectors with a public BERT-family model, so that texts of like meaning lie close together.

Shapes in names: N texts, B rows of a batch, S tokens of a row, D the model's width.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.errors import TrainingError
from trainer.models.attention import within_examples
from trainer.models.families.bert_blocks import BertLikeArchitecture
from trainer.models.lazy_tensor import place
from trainer.models.locate import CONFIG_FILES, MODEL_FILES, locate, with_base
from trainer.models.network import Network, Weights
from trainer.models.stacking import Stacking
from trainer.models.storage import read_architecture, read_model

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

# A row has the shortest of these lengths that holds its text. Each is compiled once.
_ROW_LENGTHS = (16, 32, 48, 64, 128)
_TOKENS_IN_A_BATCH = 1024
# No text needs more characters than this to fill a row.
_MAX_CHARACTERS = 32 * _ROW_LENGTHS[-1]


class Embedder:
    """Gives each text the mean of the model's outputs over its first `max_tokens`, scaled to length 1.

    A text has a row to itself, whose length follows from that text alone. So no text affects another's vector.
    """

    def __init__(self, name: str = DEFAULT_EMBEDDER, max_tokens: int = _ROW_LENGTHS[-1]) -> None:
        if not isinstance(read_architecture(locate(name, CONFIG_FILES)), BertLikeArchitecture):
            raise TrainingError(f"{name} is not a BERT or RoBERTa model. Give one such as {DEFAULT_EMBEDDER}.")
        self.location = with_base(locate(name, MODEL_FILES), MODEL_FILES)
        # A model without a classifier's head is read only if it is given labels. The head is not used.
        model = read_model(self.location, labels=("unused", "also unused"))
        self._tokenizer, self._network = model.tokenizer, Network(model.architecture)
        self._weights = place(model.weights)
        self._max_tokens = min(max(max_tokens, 3), _ROW_LENGTHS[-1], model.architecture.sizes.positions)
        self.width = model.architecture.sizes.width
        self._embed_rows = jax.jit(jax.vmap(self._embed_row, in_axes=(None, 0, 0)))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the texts' vectors, as [N, D]."""
        encoded = self._tokenizer.encode([text[:_MAX_CHARACTERS] for text in texts])
        rows = [np.append(tokens[:-1][: self._max_tokens - 1], tokens[-1]) for tokens in encoded]
        length_numbers = np.searchsorted(_ROW_LENGTHS, [len(row) for row in rows])
        vectors_NxD = np.zeros((len(texts), self.width), np.float32)
        for number, length in enumerate(_ROW_LENGTHS):
            members, batch_size = np.flatnonzero(length_numbers == number), _TOKENS_IN_A_BATCH // length
            for start in range(0, len(members), batch_size):
                batch = members[start : start + batch_size]
                tokens_BxS, counts_B = np.zeros((batch_size, length), np.int32), np.ones(batch_size, np.int32)
                for place_in_batch, member in enumerate(batch):
                    counts_B[place_in_batch] = len(rows[member])
                    tokens_BxS[place_in_batch, : len(rows[member])] = rows[member]
                vectors_NxD[batch] = np.asarray(self._embed_rows(self._weights, tokens_BxS, counts_B))[: len(batch)]
        return vectors_NxD

    def _embed_row(self, weights: Weights, tokens_S: jax.Array, count: jax.Array) -> jax.Array:
        is_real_S = jnp.arange(len(tokens_S)) < count
        # Each token of padding is at position 0, and so is an example of its own, which no real token sees.
        positions_S = jnp.where(is_real_S, jnp.arange(len(tokens_S)), 0)
        model: Any = self._network.bind(weights)
        x_SxD = model.token_outputs(tokens_S, positions_S, within_examples(positions_S, causal=False), Stacking())
        total_D = jnp.where(is_real_S[:, None], x_SxD, 0).sum(axis=0, dtype=jnp.float32)
        return total_D / jnp.maximum(jnp.linalg.norm(total_D), 1e-12)
