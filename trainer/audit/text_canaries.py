"""Canary users who each repeat one text, among the real users. The attacker sees only the final model."""

import numpy as np

from trainer.audit.retraining import retrain_with
from trainer.audit.target import Target

_TOKENS_IN_A_TEXT = 12


def text_evidence(target: Target, included: np.ndarray, examples_each: int) -> np.ndarray:
    """Returns how much more likely than the others each canary's text became in training."""
    tokenizer = target.task.tokenizer
    ordinary_tokens = sorted(set(range(tokenizer.size)) - tokenizer.special_token_ids)
    drawn = target.generator("canary texts").choice(ordinary_tokens, (len(included), _TOKENS_IN_A_TEXT))
    texts = [tokenizer.decode(tokens.tolist()) for tokens in drawn]
    planted = [[target.example_with(texts[number])] * examples_each for number in np.flatnonzero(included)]
    model = retrain_with(target, planted, "canaries")
    gains = target.gains(model, [target.task.window(example) for example in target.encode(texts)])
    return gains - np.median(gains)
