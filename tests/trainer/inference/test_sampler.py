"""Greedy decoding and sampling with refilled rows."""

import collections
import dataclasses
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from upath import UPath

from tests import tiny
from trainer.inference.decoding import decode
from trainer.inference.sampler import Completion, Sampler
from trainer.inference.settings import DecodingSettings
from trainer.models.families import DECODERS
from trainer.models.network import Network
from trainer.models.storage import read_model

STOPS = [5, 18, 31]
SAMPLED = DecodingSettings(8, STOPS, temperature=1.0, seed=3, top_p=0.9, top_k=20, repetition_penalty=1.2)
LONGEST = 12
PROMPTS = [np.random.default_rng(number).integers(0, 29, 1 + number * 5 % LONGEST) for number in range(14)]


@pytest.fixture(scope="module")
def model(base):
    return read_model(UPath(base))


@pytest.fixture(scope="module")
def sampler(model):
    return Sampler(model, SAMPLED, LONGEST, rows=4)


def in_order(completions):
    return sorted(completions, key=lambda completion: completion.number)


def their_greedy_completions(folder, prompts, **options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for number, prompt in enumerate(prompts):
        ids = torch.tensor(prompt[None])
        whole = theirs.generate(ids, attention_mask=ids >= 0, eos_token_id=STOPS, **options)
        new = whole[0, len(prompt) :].tolist()
        yield Completion(number, [token for token in new if token not in STOPS], new[-1] in STOPS)


@pytest.mark.parametrize(
    "family", [name if name == "gemma3_text" else pytest.param(name, marks=pytest.mark.slow) for name in DECODERS]
)
def test_greedy_text_with_a_penalty_equals_transformers_in_refilled_rows(tmp_path, family):
    folder = tiny.write_base(tmp_path, family)
    settings = DecodingSettings(10, STOPS, repetition_penalty=1.6)
    ours = in_order(Sampler(read_model(UPath(folder)), settings, LONGEST, rows=3)(enumerate(PROMPTS)))
    assert ours == list(their_greedy_completions(folder, PROMPTS, max_new_tokens=10, repetition_penalty=1.6))
    unpenalised = their_greedy_completions(folder, PROMPTS, max_new_tokens=10)
    assert any(completion not in ours for completion in unpenalised)


@pytest.mark.slow
def test_a_prompt_that_takes_several_passes_is_read_in_large_pieces(tmp_path, base):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=32, num_key_value_heads=1, sliding_window=300, initializer_range=0.5, **shape
    )
    transformers.MistralForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
    prompts = [np.random.default_rng(length).integers(0, 29, length) for length in (600, 2, 290)]
    sampler, passes = Sampler(read_model(UPath(tmp_path)), DecodingSettings(6, STOPS), 600, rows=2), []
    read = sampler._read
    sampler._read = lambda *inputs: passes.append(None) or read(*inputs)
    assert in_order(sampler(enumerate(prompts))) == list(their_greedy_completions(tmp_path, prompts, max_new_tokens=6))
    assert 2 < len(passes) <= 5


def test_a_model_in_bfloat16_chooses_tokens_that_its_whole_pass_finds_likeliest(model):
    narrow = {name: np.asarray(weight).astype(jnp.bfloat16) for name, weight in model.weights.items()}
    sampler = Sampler(dataclasses.replace(model, weights=narrow), DecodingSettings(8, ()), LONGEST)
    (completion,) = sampler([(0, PROMPTS[1])])
    text = np.array([*PROMPTS[1], *completion.tokens[:-1]])
    logits = np.asarray(jax.jit(Network(model.architecture).logits)(narrow, text, np.arange(len(text))))[-8:]
    np.testing.assert_allclose(logits[np.arange(8), completion.tokens], logits.max(axis=1), atol=0.05)


def test_two_sampled_tokens_have_the_joint_distribution_of_transformers(base, model):
    prompt, count = [30, 3, 4], 4000
    settings = DecodingSettings(2, (), temperature=2.0, seed=0, top_k=4)
    completions = Sampler(model, settings, 3, rows=250)((number, np.array(prompt)) for number in range(count))
    counts = collections.Counter(tuple(completion.tokens) for completion in completions)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)

    def next_tokens(text):
        logits, tokens = theirs(torch.tensor([text])).logits[0, -1].double().topk(4)
        return zip(tokens.tolist(), (logits / 2).softmax(0).tolist(), strict=True)

    expected = {(a, b): count * p * q for a, p in next_tokens(prompt) for b, q in next_tokens([*prompt, a])}
    assert counts.keys() == expected.keys()
    assert stats.chisquare([counts[pair] for pair in expected], list(expected.values())).pvalue > 1e-3


def test_a_completion_depends_on_neither_its_neighbours_nor_the_number_of_rows(model, sampler):
    # Runs of one prompt make rows reuse what they have cached.
    numbered = list(enumerate(prompt for prompt in PROMPTS[:5] for _ in range(6)))
    together = in_order(sampler(numbered))
    assert len({len(completion.tokens) for completion in together}) > 3
    assert in_order(sampler(reversed(numbered))) == together
    assert [completion for item in numbered for completion in sampler([item])] == together
    assert in_order(Sampler(model, SAMPLED, LONGEST + 5, rows=9)(numbered)) == together


def test_every_bit_of_the_number_counts(sampler):
    starts = [0, 2**31, 2**32, 2**62, 2**63 - 5]
    texts = [[c.tokens for c in in_order(sampler((start + n, PROMPTS[1]) for n in range(6)))] for start in starts]
    assert all(first != second for first, second in itertools.combinations(texts, 2))


def test_a_prompt_is_taken_when_a_row_ends_and_no_sooner(sampler):
    taken = []
    endless = ((taken.append(number) or number, PROMPTS[1]) for number in itertools.count())
    numbers = []
    for completion in itertools.islice(sampler(endless), 40):
        assert len(taken) <= len(numbers) + 4
        numbers.append(completion.number)
    # With whole batches of 4, each would end before any of the next.
    batches = [number // 4 for number in numbers]
    assert batches != sorted(batches)


def test_a_call_compiles_neither_pass(sampler, caplog):
    list(sampler([(0, PROMPTS[0])]))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert len(list(sampler(enumerate(PROMPTS)))) == len(PROMPTS)
        assert list(sampler([])) == []
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_a_text_stops_at_the_last_position(model):
    sampler = Sampler(model, DecodingSettings(500, ()), 24, rows=2)
    completions = in_order(sampler((length, np.arange(length)) for length in (1, 20, 24)))
    assert [(len(c.tokens), c.has_ended) for c in completions] == [(24, False), (5, False), (1, False)]


@pytest.mark.parametrize("length", [0, LONGEST + 1])
def test_a_prompt_that_does_not_fit_is_refused(sampler, length):
    with pytest.raises(ValueError, match=f"Prompt 7 has {length} tokens"):
        list(sampler([(7, np.zeros(length, int))]))


def test_no_token_of_never_twice_follows_another(model):
    listed = set(range(0, 30, 2))
    settings = SAMPLED._replace(never_twice=listed)
    texts = [
        [PROMPTS[completion.number][-1], *completion.tokens]
        for completion in Sampler(model, settings, LONGEST, rows=4)(enumerate(PROMPTS))
    ]
    pairs = [(first in listed, second in listed) for text in texts for first, second in itertools.pairwise(text)]
    assert set(pairs) == {(False, False), (False, True), (True, False)}


@pytest.mark.parametrize("beams", [1, 2])
def test_a_deeper_model_compiles_no_more_than_a_shallow_one(model, monkeypatch, beams):
    compile_program, sizes = jax.stages.Lowered.compile, []

    def note_size(lowered):
        sizes[-1].append(lowered.as_text().count("\n"))
        return compile_program(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", note_size)
    for layers in (2, 5):
        network = Network(model.architecture.model_copy(update={"n_layer": layers}))
        weights = network.initial_weights(network.base_names, 0)
        deep = dataclasses.replace(model, architecture=network.architecture, weights=weights)
        sizes.append([])
        decode(deep, PROMPTS[:2], DecodingSettings(3, (), beams))
    assert sizes[0] == sizes[1] != []


def test_layers_that_are_stored_in_different_dtypes_give_the_same_text(model):
    name, settings = "h.1.attn.c_attn.weight", DecodingSettings(8, ())
    narrow = model.weights[name].astype(jnp.bfloat16)
    mixed, wide = (
        decode(dataclasses.replace(model, weights=model.weights | {name: matrix}), PROMPTS[:2], settings)
        for matrix in (narrow, narrow.astype(np.float32))
    )
    assert mixed == wide
