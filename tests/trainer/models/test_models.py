"""Parity with transformers and PEFT, on loading and after export."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from upath import UPath

import usertune
from tests import tiny
from tests.hub import hub_folder
from trainer.errors import TrainingError
from trainer.inference import decoding
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.network import Network
from trainer.models.storage import read_model

TEXT = "Héllo,  wörld!\n\tdef f(x): return x ** 2  # 日本語 🙂"


def our_logits(folder, tokens):
    model = read_model(UPath(folder))
    return jax.jit(Network(model.architecture).logits)(model.weights, tokens, np.arange(len(tokens)))


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens[None], dtype=torch.long)).logits[0].numpy()


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.float()


@pytest.fixture(scope="module")
def distilgpt2():
    return hub_folder("distilbert/distilgpt2", MODEL_FILES)


def test_a_cached_model_is_found_without_progress_bars(distilgpt2, capfd):
    assert locate("distilbert/distilgpt2", MODEL_FILES).folder == distilgpt2
    assert "Fetching" not in capfd.readouterr().err


def test_distilgpt2_matches_transformers_as_loaded_and_as_released(tmp_path, distilgpt2, config):
    config["model"]["name"] = "distilbert/distilgpt2"
    usertune.train(config, "tuning.method=lora", "training.steps=1", "privacy.cohort_size=2", out=tmp_path / "run")
    tokens = read_model(distilgpt2).tokenizer.encode([TEXT])[0]
    logits = []
    for folder in (str(distilgpt2), tmp_path / "run" / "release"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert [tokenizer.bos_token_id, *tokenizer(TEXT).input_ids, tokenizer.eos_token_id] == tokens.tolist()
        assert tokenizer.decode(tokens, skip_special_tokens=True) == TEXT
        logits.append(our_logits(folder, tokens))
        np.testing.assert_allclose(logits[-1], their_logits(load(folder), tokens), atol=1e-3, rtol=0)
    assert np.abs(logits[0] - logits[1]).max() > 0.1


def test_a_typed_special_token_stays_text(tmp_path, distilgpt2):
    older_layout = shutil.copytree(distilgpt2, tmp_path / "model", symlinks=False, ignore=lambda *_: ["tokenizer.json"])
    whole, older = (read_model(UPath(folder)).tokenizer for folder in (distilgpt2, older_layout))
    tokens = whole.encode([f"a <|endoftext|> {TEXT}"])[0]
    assert whole.end not in tokens[1:-1]
    assert older.encode([f"a <|endoftext|> {TEXT}"])[0].tolist() == tokens.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_folder_that_transformers_saved_in_shards_loads(tmp_path, base, dtype):
    shape = {"vocab_size": 40, "n_positions": 12, "n_embd": 24, "n_layer": 3, "n_head": 3, "n_inner": 20}
    torch.manual_seed(0)
    settings = transformers.GPT2Config(**shape, activation_function="gelu", initializer_range=0.3)
    transformers.GPT2LMHeadModel(settings).to(dtype).save_pretrained(tmp_path, max_shard_size="10KB")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens = np.arange(12) * 3
    np.testing.assert_allclose(our_logits(tmp_path, tokens), their_logits(load(tmp_path), tokens), atol=1e-4)


def test_the_merged_release_and_its_peft_adapter_agree(tmp_path, base, config):
    import peft

    lora = ["tuning.method=lora", "tuning.rank=2", "tuning.alpha=3", "tuning.targets=[c_attn, mlp.c_proj]"]
    lora += ["tuning.scales={h.0.attn.c_attn: 0.5, h.0.mlp.c_proj: 1, h.1.attn.c_attn: 2, h.1.mlp.c_proj: 0.7}"]
    release = usertune.train(config, *lora, "training.learning_rate=0.1", out=tmp_path / "run")["release"]
    tokens = np.arange(20)
    adapted = peft.PeftModel.from_pretrained(load(base), f"{release}/adapter")
    np.testing.assert_allclose(their_logits(adapted, tokens), their_logits(load(release), tokens), atol=1e-4)
    assert np.abs(their_logits(adapted, tokens) - their_logits(load(base), tokens)).max() > 0.1


def test_evaluation_equals_a_plain_loop_in_transformers(tmp_path, base, config):
    release = usertune.train(config, out=tmp_path / "run")["release"]
    scores = usertune.evaluate(tmp_path / "run")
    texts = [text for texts in tiny.people(12, seed=1).values() for text in texts]
    examples = [[tiny.VOCABULARY.index(word) for word in f"[BOS] {text} [EOS]".split()][:17] for text in texts]
    for key, model in {"loss": load(release), "base_loss": load(base)}.items():
        losses = [model(torch.tensor([e]), labels=torch.tensor([e])).loss.item() for e in examples]
        assert scores[key] == pytest.approx(np.average(losses, weights=[len(e) - 1 for e in examples]), abs=1e-5)
    assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"]))
    share_cut = np.mean([len(text.split()) + 1 > 16 for text in texts])
    assert scores["sequence_length"] == 16 and scores["share_cut"] == pytest.approx(share_cut) and 0 < share_cut < 1
    assert usertune.evaluate(tmp_path / "run", max_examples=5)["examples"] == 5


@pytest.mark.parametrize("prompt", ["", "w3 w4", "w9 w1 w20 w5"])
def test_greedy_generation_equals_transformers(base, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    start = tokenizer(f"[BOS] {prompt}", return_tensors="pt")
    expected = load(base).generate(**start, max_new_tokens=9, do_sample=False)[0].tolist()
    words = [tiny.VOCABULARY[token] for token in expected[1:] if token != tokenizer.eos_token_id]
    assert usertune.generate(base, prompt, max_new_tokens=9)["texts"] == [" ".join(words)]


@pytest.mark.parametrize(("family", "beams"), [("gpt2", 3), ("llama", 1), ("llama", 4)])
def test_a_batch_of_beam_searches_equals_transformers(families, monkeypatch, family, beams):
    folder, rng = families[family][0].partition("=")[2], np.random.default_rng(0)
    prompts = [rng.integers(0, 29, rng.integers(1, 11)) for _ in range(13)]
    monkeypatch.setattr(decoding, "default_rows", lambda: 5 * beams)
    stops, theirs = [5, 18, 27, 31], load(folder)
    answers = decoding.decode(read_model(UPath(folder)), prompts, decoding.DecodingSettings(9, stops, beams))
    for prompt, answer in zip(prompts, answers, strict=True):
        whole = theirs.generate(torch.tensor(prompt[None]), max_new_tokens=9, num_beams=beams, eos_token_id=stops)
        assert answer == [token for token in whole[0, len(prompt) :].tolist() if token not in stops]
    assert min(map(len, answers)) < max(map(len, answers)) == 9


def test_sampling_follows_its_seed_and_stops_at_the_last_position(base):
    def texts(seed):
        return usertune.generate(base, "w1", max_new_tokens=500, temperature=1, samples=8, seed=seed)["texts"]

    assert texts(0) == texts(0) != texts(1)
    assert max(len(text.split()) for text in texts(0)) == 24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "falcon"}, "'falcon' is not supported"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is not supported"),
        ({"n_layer": 3}, "lacks the weight h.2"),
        ({"vocab_size": 8}, "the tokenizer has 32 tokens"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(tmp_path, base, change, message):
    path = shutil.copytree(base, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TrainingError, match=message):
        read_model(UPath(path.parent))
