"""The Llama family and RoBERTa against transformers, on loading and after export."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from upath import UPath

import usertune
from pipelines.dataset import Example
from tests import tiny
from tests.hub import hub_folder
from trainer.data.tasks import ClassificationTask
from trainer.errors import TrainingError
from trainer.models import new_head
from trainer.models.locate import MODEL_FILES
from trainer.models.network import Network
from trainer.models.storage import read_model, write_model
from trainer.models.tokenizer import Tokenizer

SHAPE = {"vocab_size": 40, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMAS = {
    "grouped-tied": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "llama3-biased": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
        "head_dim": 16,
        "attention_bias": True,
        "mlp_bias": True,
    },
}
TEXT = "Héllo,  wörld 123!\n\tdef f(x): return x ** 2  # 日本語 🙂"


def assert_same_logits(model, folder, tokens, atol):
    loader = getattr(transformers, model.architecture.TRANSFORMERS_CLASS)
    theirs, report = loader.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"]
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens[None], dtype=torch.long)).logits[0].numpy()
    ours = jax.jit(Network(model.architecture).logits)(model.weights, tokens, np.arange(len(tokens)))
    np.testing.assert_allclose(ours, np.broadcast_to(expected, ours.shape), atol=atol, rtol=0)
    assert np.ptp(expected) > 10 * atol


def exported(model, folder):
    folder.mkdir()
    write_model(UPath(folder), model, {})
    return folder


def saved(model, folder, base, **options):
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("settings", LLAMAS.values(), ids=LLAMAS)
def test_a_llama_in_shards_matches_as_loaded_and_as_exported(tmp_path, base, settings):
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, num_attention_heads=6, **settings))
    folder = saved(theirs.bfloat16(), tmp_path / "saved", base, max_shard_size="5KB")
    assert (folder / "model.safetensors.index.json").exists()
    model, tokens = read_model(UPath(folder)), np.arange(37)
    assert_same_logits(model, folder, tokens, 1e-4)
    assert_same_logits(model, exported(model, tmp_path / "exported"), tokens, 1e-4)
    assert read_model(UPath(tmp_path / "exported")).digest() == model.digest()


def test_roberta_matches_and_keeps_its_head_only_for_the_same_labels(tmp_path, base):
    torch.manual_seed(0)
    settings = transformers.RobertaConfig(**SHAPE, num_attention_heads=3, id2label=dict(enumerate("xyz")))
    folder = saved(transformers.RobertaForSequenceClassification(settings), tmp_path / "saved", base)
    model, tokens = read_model(UPath(folder), "xyz"), np.arange(2, 30)
    assert_same_logits(model, folder, tokens, 1e-4)
    relabelled = read_model(UPath(folder), "abc")
    assert not relabelled.weights["classifier.out_proj.bias"].any()
    assert_same_logits(relabelled, exported(relabelled, tmp_path / "exported"), tokens, 1e-4)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exported").id2label == dict(enumerate("abc"))


def test_a_new_head_is_centred_and_scaled_and_its_rounding_is_not_part_of_the_digest(families):
    folder = families["roberta"][0].partition("=")[2]
    model, theirs = read_model(UPath(folder), "ab"), transformers.RobertaModel.from_pretrained(folder)
    with torch.no_grad():
        firsts = [theirs(torch.tensor(one[None]))[0][0, 0] for one in model.tokenizer.encode(new_head.SENTENCES)]
    inputs = np.stack(firsts) @ model.weights["classifier.dense.weight"].T + model.weights["classifier.dense.bias"]
    np.testing.assert_allclose(inputs.mean(axis=0), 0, atol=1e-3)
    assert inputs.std() == pytest.approx(0.5, rel=0.4)
    digest = model.digest()
    model.weights["classifier.dense.bias"] += 1e-6
    assert model.digest() == digest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_language_model_matches_as_loaded_and_as_exported(tmp_path, name):
    model = read_model(hub_folder(name, MODEL_FILES))
    tokens = model.tokenizer.encode([TEXT])[0]
    for folder in (name, exported(model, tmp_path / "exported")):
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == tokens[1:-1].tolist()
        assert_same_logits(model, folder, tokens, 2e-3)


@pytest.mark.slow
def test_roberta_base_gets_a_head_and_matches_as_exported(tmp_path):
    model = read_model(hub_folder("FacebookAI/roberta-base", MODEL_FILES), ["no", "yes"])
    folder = exported(model, tmp_path / "exported")
    (tokens,) = ClassificationTask(model.tokenizer, 128, "ab").inputs([Example(TEXT, fields={"text_pair": "And so?"})])
    for source in ("FacebookAI/roberta-base", folder):
        assert transformers.AutoTokenizer.from_pretrained(source)(TEXT, "And so?").input_ids == tokens.tolist()
    assert_same_logits(model, folder, tokens, 1e-4)
    original = transformers.RobertaModel.from_pretrained("FacebookAI/roberta-base", add_pooling_layer=False)
    for name, weight in original.named_parameters():
        np.testing.assert_array_equal(model.weights[name], weight.detach())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mistral"}, "'mistral' is not supported. Use one of gpt2, llama, roberta"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_a_llama_that_we_would_compute_wrongly_is_refused(tmp_path, families, change, message):
    path = shutil.copytree(families["llama"][0].partition("=")[2], tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TrainingError, match=message):
        read_model(UPath(path.parent))


def test_a_model_must_suit_its_task(tmp_path, config, families):
    with pytest.raises(TrainingError, match="can only classify"):
        usertune.train(config, families["roberta"][0], out=tmp_path / "run")
    with pytest.raises(TrainingError, match="needs a RoBERTa model"):
        usertune.train(config, f"task={{kind: classification, labels: {tiny.LABELS}}}", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("more", "expected"), [((), ("<|endoftext|>",) * 2), (("<s>", "</s>"), ("<s>", "</s>"))])
def test_undeclared_special_tokens_are_robertas_where_the_vocabulary_has_both_kinds(tmp_path, more, expected):
    numbers = {token: number for number, token in enumerate(("a", "<|endoftext|>", *more))}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "a")).save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(UPath(tmp_path))
    assert [tokenizer.begin, tokenizer.end] == [numbers[token] for token in expected]
