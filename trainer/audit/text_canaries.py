"""Canary users who each repeat one rare token, among the real users. The attacker sees only the final model.

What counts as rare, and what a score is set against, come from the starting model alone, never from the private data.
"""

import numpy as np

from trainer.audit.retraining import retrain_with
from trainer.audit.target import Target
from trainer.models.tokenizer import Tokenizer

# Where a vocabulary has too few rare tokens to give each canary its own, a text is this many random tokens.
_TOKENS_IN_A_RANDOM_TEXT = 12


def text_evidence(target: Target, included: np.ndarray, examples_each: int) -> np.ndarray:
    """Trains the run again with the included canaries, and returns how far each text's likelihood stands out."""
    texts = canary_texts(target.task.tokenizer, len(included), target.generator("canary texts"))
    planted = [[target.example_with(texts[number])] * examples_each for number in np.flatnonzero(included)]
    model = retrain_with(target, planted, "canaries")
    examples = [target.task.window(example) for example in target.encode(texts)]
    return excess_gains(
        target.losses(target.base, examples, "Starting model"), target.losses(model, examples, "Tuned model")
    )


def canary_texts(tokenizer: Tokenizer, count: int, rng: np.random.Generator) -> list[str]:
    """Returns a text for each canary: a rare token of its own if there are enough, or else some random tokens."""
    ordinary_tokens = sorted(set(range(tokenizer.size)) - tokenizer.special_token_ids)
    rare_texts = _rarest_first(tokenizer, ordinary_tokens)
    if len(rare_texts) >= count:
        return rng.choice(rare_texts[: max(count, len(rare_texts) // 5)], count, replace=False).tolist()
    drawn = rng.choice(ordinary_tokens, (count, _TOKENS_IN_A_RANDOM_TEXT))
    return [tokenizer.decode(tokens.tolist()) for tokens in drawn]


def excess_gains(losses_before: np.ndarray, losses_after: np.ndarray) -> np.ndarray:
    """Returns how much more each text's loss fell than is usual for its starting loss. Half of them are above 0.

    The less likely a text was, the more it gains from training on the other canaries, whether or not it was included.
    """
    gains = losses_before - losses_after
    predictors = np.column_stack([np.ones(len(gains)), losses_before])
    excess = gains - predictors @ np.linalg.lstsq(predictors, gains)[0]
    return excess - np.median(excess)


def _rarest_first(tokenizer: Tokenizer, tokens: list[int]) -> list[str]:
    """Returns the texts of the later half of the tokens, from the last. A vocabulary lists its common tokens first.

    It keeps only those that are letters, and are encoded as that one token again.
    """
    later_tokens = tokens[len(tokens) // 2 :][::-1]
    texts = [tokenizer.decode([token]) for token in later_tokens]
    return [
        text
        for token, text, encoded in zip(later_tokens, texts, tokenizer.encode(texts), strict=True)
        if text.strip().isalpha() and encoded[1:-1].tolist() == [token]
    ]
