"""The choice of the next token, against transformers' logits processors."""

import functools

import jax
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from trainer.inference.next_token import choose_tokens
from trainer.inference.settings import DecodingSettings

DRAWS = 20_000
# Not a multiple of a group's size, so the last group has padding.
VOCABULARY = 37
LOGITS = np.random.default_rng(0).permutation(np.linspace(-2, 2, VOCABULARY, dtype=np.float32))
# The likeliest token twice, two more of positive logit, and two of negative.
TEXT = np.argsort(-LOGITS)[[0, 0, 2, 7, 20, 30]]


def draw(logits, count, **options):
    choose = jax.jit(functools.partial(choose_tokens, settings=DecodingSettings(1, (), **options)))
    padded_text = [*TEXT, len(logits), len(logits)]
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(choose(np.tile(logits, (count, 1)), np.tile(padded_text, (count, 1)), keys))


def their_probabilities(temperature, top_k=VOCABULARY, top_p=1.0, repetition_penalty=1.0):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    return processors(torch.tensor(TEXT[None]), torch.tensor(LOGITS[None]))[0].double().softmax(0).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "top_k": 1000},
        {"temperature": 1.0, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.95},
        {"temperature": 3.0, "top_p": 0.2},
        {"temperature": 1.0, "repetition_penalty": 1.8},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_the_kept_tokens_and_their_shares_are_those_of_transformers(options):
    counts = np.bincount(draw(LOGITS, DRAWS, **options), minlength=VOCABULARY)
    expected = DRAWS * their_probabilities(**options)
    assert np.flatnonzero(counts).tolist() == np.flatnonzero(expected).tolist()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("options", [{"top_p": 1e-60}, {"temperature": 1e-60}], ids=str)
def test_a_setting_that_rounds_to_zero_gives_the_likeliest_token(options):
    assert set(draw(LOGITS, 50, **{"temperature": 1.0} | options)) == {LOGITS.argmax()}


def test_tokens_that_tie_at_the_edge_are_all_kept():
    logits = np.where(np.arange(VOCABULARY) < 4, 1, 0).astype(np.float32)
    assert set(draw(logits, 200, temperature=1.0, top_k=2, top_p=0.1)) == {0, 1, 2, 3}
