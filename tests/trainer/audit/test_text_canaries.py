"""The text canaries' texts and scores. `test_attacks` trains on them."""

import itertools
import string

import numpy as np
import pytest
import tokenizers
from upath import UPath

from trainer.audit.text_canaries import canary_texts, excess_gains
from trainer.models.tokenizer import Tokenizer

WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:20], repeat=2)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its last tokens are a marker, a word that it can never encode, and a special token."""
    folder = tmp_path_factory.mktemp("words")
    vocabulary = ["[UNK]", *WORDS, "<think>", "Unreachable", "<|endoftext|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(vocabulary)}, "[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(vocabulary[-1:])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(UPath(folder))


@pytest.mark.parametrize(("count", "rarest"), [(20, 40), (150, 150)])
def test_each_canary_has_a_word_of_its_own_from_the_end_of_the_vocabulary(tokenizer, count, rarest):
    texts = canary_texts(tokenizer, count, np.random.default_rng(0))
    assert len(set(texts)) == count and set(texts) <= set(WORDS[-rarest:])


def test_a_vocabulary_with_too_few_rare_words_gives_longer_texts(tokenizer):
    texts = canary_texts(tokenizer, 300, np.random.default_rng(0))
    assert len(set(texts)) == 300 and {len(text.split()) for text in texts} == {12}


def test_a_text_that_gains_only_because_it_was_unlikely_is_not_taken_for_included():
    before, included = np.random.default_rng(0).uniform(10, 30, 200), np.arange(200) % 2 == 1
    after = before / 2 - included
    assert np.mean((before - after > np.median(before - after)) == included) < 0.7
    assert ((excess_gains(before, after) > 0) == included).all()
    assert ((excess_gains(np.full(200, 5.0), 4.0 - included) > 0) == included).all()
