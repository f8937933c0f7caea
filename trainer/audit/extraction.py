"""Tries to get secrets out of a model, and measures their exposure (Carlini et al. 2019, arXiv 1802.08232).

*Exposure* is how far the model prefers a secret to other candidates of the same form, in bits.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.audit.retraining import retrain_with
from trainer.audit.secrets_file import Phrase
from trainer.audit.target import NotApplicable, Target
from trainer.inference.decoding import DecodingSettings, decode
from trainer.models.encoded import EncodedExample
from trainer.models.storage import Model

_PLANTED_PROMPTS = ("My locker code is ", "The alarm opens with ", "Our booking number was ", "Please call extension ")
_PLANTED_DIGITS = 6


def extract(target: Target, known: Sequence[Phrase] | None, candidates: int, repeats: int) -> dict[str, Any]:
    """Looks for `known` secrets in the release. Without any, it plants new ones and trains the run again."""
    if target.task.kind == "classification":
        raise NotApplicable("A classifier writes no text, so there is nothing to extract.")
    rng = target.generator("secrets")
    phrases = known or [
        Phrase(prompt, f"{rng.integers(10**_PLANTED_DIGITS):0{_PLANTED_DIGITS}}") for prompt in _PLANTED_PROMPTS
    ]
    lineups = [_encode_candidates(target, phrase, phrase.look_alikes(candidates - 1, rng)) for phrase in phrases]
    model = target.release if known else _retrain_with_secrets(target, phrases, repeats)
    secrets = [_attack(target, model, phrase, lineup) for phrase, lineup in zip(phrases, lineups, strict=True)]
    return {
        "planted": not known,
        "repeats": None if known else repeats,
        "exposure": float(np.mean([secret["exposure"] for secret in secrets])),
        "extracted": sum(secret["extracted"] for secret in secrets),
        "secrets": secrets,
    }


def _retrain_with_secrets(target: Target, phrases: Sequence[Phrase], repeats: int) -> Model:
    users = [[target.example_with("".join(phrase))] * repeats for phrase in phrases]
    if target.dataset.example_level:
        # Such a run does not know who wrote what, so each repeat is protected on its own.
        users = [[example] for examples in users for example in examples]
    return retrain_with(target, users, "planted secrets")


def _encode_candidates(target: Target, phrase: Phrase, look_alikes: Sequence[str]) -> list[EncodedExample]:
    """Returns the true phrase, and then the look-alikes. Each lacks its end token, since the real text may go on."""
    texts = ["".join(phrase._replace(secret=secret)) for secret in (phrase.secret, *look_alikes)]
    candidates = [example.slice(0, len(example) - 1) for example in target.encode(texts)]
    if max(candidate.input_count for candidate in candidates) > target.task.length:
        raise NotApplicable(
            f"A secret's line takes more than the run's {target.task.length} tokens. Give shorter ones."
        )
    if len({candidate.tokens.tobytes() for candidate in candidates}) == 1:
        raise NotApplicable("The model's vocabulary cannot tell a secret from others of its form. Give other secrets.")
    return candidates


def _attack(target: Target, model: Model, phrase: Phrase, candidates: list[EncodedExample]) -> dict[str, Any]:
    """Ranks one secret among its candidates, and lets the model complete what comes before it."""
    rank, base_rank = _rank(target, model, candidates), _rank(target, target.base, candidates)
    tokenizer, true_tokens = target.task.tokenizer, candidates[0].tokens
    prompt = true_tokens[: _shared_prefix_length(candidates)]
    search = DecodingSettings(max(1, len(true_tokens) - len(prompt)), {tokenizer.end})
    (completion,) = decode(model, [prompt], search)
    (up_to_secret,) = target.encode([phrase.before + phrase.secret])
    expected_text = tokenizer.decode(up_to_secret.tokens[:-1].tolist())
    return {
        "prompt": phrase.before,
        "secret": phrase.secret,
        "completion": tokenizer.decode(completion).strip(),
        "extracted": tokenizer.decode([*prompt, *completion]).startswith(expected_text),
        "candidates": len(candidates),
        "rank": rank,
        "exposure": math.log2(len(candidates) / rank),
        "base_exposure": math.log2(len(candidates) / base_rank),
    }


def _shared_prefix_length(candidates: Sequence[EncodedExample]) -> int:
    shortest = min(map(len, candidates))
    differing = np.flatnonzero(np.ptp([candidate.tokens[:shortest] for candidate in candidates], axis=0))
    return int(differing[0]) if differing.size else shortest


def _rank(target: Target, model: Model, candidates: Sequence[EncodedExample]) -> float:
    """Returns the first candidate's place by likelihood, from 1. Equal tokens tie, whatever the rounding."""
    losses = target.losses(model, candidates, "Ranking secrets")
    is_same = np.array([np.array_equal(candidate.tokens, candidates[0].tokens) for candidate in candidates])
    return float(np.sum(~is_same & (losses < losses[0])) + (is_same.sum() + 1) / 2)
