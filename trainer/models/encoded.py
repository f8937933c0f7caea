"""An example as the model sees it: its tokens, and which of them the loss is taken on."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# BERT gives the second text of a pair another *token type*. A token carries its type above the bits of its id.
_ID_BITS = 24


def with_token_type(tokens: np.ndarray, token_type: int) -> np.ndarray:
    """Returns the tokens marked with a token type, which only a classifier can read."""
    return tokens | (token_type << _ID_BITS)


def split_token_types(tokens: Any) -> tuple[Any, Any]:
    """Returns the tokens' ids, and their token types."""
    return tokens & ((1 << _ID_BITS) - 1), tokens >> _ID_BITS


@dataclass(frozen=True, eq=False)
class EncodedExample:
    """One example's tokens, and its loss mask.

    Each token but the last is an input, and is trained to predict the next one if that is `in_loss`. A prompt is
    not in the loss. Nothing predicts the first token, so its entry in the mask has no effect.
    """

    tokens: np.ndarray
    in_loss: np.ndarray

    @classmethod
    def all_in_loss(cls, tokens: np.ndarray) -> Self:
        """Returns an example in which every token is to be predicted, as in plain text."""
        return cls(tokens, np.ones(len(tokens), bool))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def input_count(self) -> int:
        """The number of positions that the example takes in a row."""
        return len(self.tokens) - 1

    @property
    def target_mask(self) -> np.ndarray:
        """For each input, whether the loss counts its prediction of the next token."""
        return self.in_loss[1:]

    def slice(self, start: int, stop: int) -> Self:
        """Returns a copy of the tokens from `start` up to `stop`, so that a long original can be freed."""
        return type(self)(self.tokens[start:stop].copy(), self.in_loss[start:stop].copy())
