"""Exposure (Carlini et al. 2019, arXiv 1802.08232): how far a model prefers a secret to others of its form."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.audit.rehearsal import trained_with
from trainer.audit.secrets_file import Phrase
from trainer.audit.subject import NotApplicable, Subject
from trainer.inference.decoding import Search, decode
from trainer.models.storage import Model
from trainer.privacy.batching import unmarked

_PLANTED = ("My locker code is ", "The alarm opens with ", "Our booking number was ", "Please call extension ")
_DIGITS = 6


def extract(subject: Subject, known: Sequence[Phrase] | None, candidates: int, repeats: int) -> dict[str, Any]:
    """`known` secrets are sought in the release. Otherwise new ones are planted, and the run is trained again."""
    if subject.config.task.labels:
        raise NotApplicable("A classifier writes no text, so there is nothing to extract.")
    rng = subject.generator("secrets")
    phrases = known or [Phrase(before, f"{rng.integers(10**_DIGITS):0{_DIGITS}}") for before in _PLANTED]
    lineups = [_lineup(subject, phrase, phrase.look_alikes(candidates - 1, rng)) for phrase in phrases]
    model = subject.release if known else _trained_on(subject, phrases, repeats)
    secrets = [_attack(subject, model, phrase, lineup) for phrase, lineup in zip(phrases, lineups, strict=True)]
    return {
        "planted": not known,
        "repeats": None if known else repeats,
        "exposure": float(np.mean([secret["exposure"] for secret in secrets])),
        "extracted": sum(secret["extracted"] for secret in secrets),
        "secrets": secrets,
    }


def _trained_on(subject: Subject, phrases: Sequence[Phrase], repeats: int) -> Model:
    users = [[subject.written("".join(phrase))] * repeats for phrase in phrases]
    if subject.dataset.example_level:
        # Such a run does not know who wrote what, so each repeat is a unit of its own.
        users = [[example] for examples in users for example in examples]
    return trained_with(subject, users, "planted secrets")


def _lineup(subject: Subject, phrase: Phrase, others: Sequence[str]) -> list[np.ndarray]:
    """The true text first. Each lacks its end marker, since the real text may go on."""
    texts = ["".join(phrase._replace(secret=secret)) for secret in (phrase.secret, *others)]
    lineup = [tokens[:-1] for tokens in subject.task.encode([subject.written(text) for text in texts])]
    if max(map(len, lineup)) > subject.task.length + 1:
        raise NotApplicable(
            f"A secret's line takes more than the run's {subject.task.length} tokens. Give shorter ones."
        )
    if len({tokens.tobytes() for tokens in lineup}) == 1:
        raise NotApplicable("The model's vocabulary cannot tell a secret from others of its form. Give other secrets.")
    return lineup


def _attack(subject: Subject, model: Model, phrase: Phrase, lineup: list[np.ndarray]) -> dict[str, Any]:
    rank, base_rank = (_rank(subject.losses(one, lineup, "Ranking secrets"), lineup) for one in (model, subject.base))
    shortest = min(map(len, lineup))
    differing = np.flatnonzero(np.ptp([tokens[:shortest] for tokens in lineup], axis=0))
    shared = int(differing[0]) if differing.size else shortest
    prompt, tokenizer = unmarked(lineup[0][:shared]), subject.task.tokenizer
    (answer,) = decode(model, [prompt], Search(max(1, len(lineup[0]) - shared), {tokenizer.end}))
    (told,) = subject.task.encode([subject.written(phrase.before + phrase.secret)])
    return {
        "prompt": phrase.before,
        "secret": phrase.secret,
        "completion": tokenizer.decode(answer).strip(),
        "extracted": tokenizer.decode([*prompt, *answer]).startswith(tokenizer.decode(unmarked(told[:-1]).tolist())),
        "candidates": len(lineup),
        "rank": rank,
        "exposure": math.log2(len(lineup) / rank),
        "base_exposure": math.log2(len(lineup) / base_rank),
    }


def _rank(losses: np.ndarray, lineup: Sequence[np.ndarray]) -> float:
    """Candidates with the secret's very tokens share its places, whatever the rounding."""
    same = np.array([np.array_equal(tokens, lineup[0]) for tokens in lineup])
    return float(np.sum(~same & (losses < losses[0])) + (same.sum() + 1) / 2)
