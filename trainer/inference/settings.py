"""The settings that every way of decoding shares."""

from collections.abc import Collection
from typing import NamedTuple


class DecodingSettings(NamedTuple):
    """The settings for decoding. The defaults decode greedily.

    Those that shape the next token's distribution mean what they do in transformers, and apply in its order: the
    penalty, the temperature, top-k and then top-p. Beam search uses none of them.
    """

    max_new_tokens: int
    # The tokens that end an answer.
    stops: Collection[int]
    beams: int = 1
    # Above 0, tokens are sampled at this temperature, with randomness from `seed`.
    temperature: float = 0.0
    seed: int | None = None
    # Sample only among the fewest likeliest tokens whose probabilities add up to this.
    top_p: float = 1.0
    # Sample only among this many likeliest tokens. 0 is no limit.
    top_k: int = 0
    # The logit of a token that is in the prompt or the answer is divided by this, or multiplied by it if negative.
    repetition_penalty: float = 1.0
    # Outside beam search, none of these tokens may follow another of them.
    never_twice: Collection[int] = ()
