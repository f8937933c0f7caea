"""Every family but GPT-2 against transformers, on loading and after export."""

import copy
import dataclasses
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
from trainer.inference.decoding import DecodingSettings, decode
from trainer.models import new_head
from trainer.models.attention import over_cache
from trainer.models.encoded import split_token_types
from trainer.models.families import ENCODERS, FAMILIES
from trainer.models.locate import MODEL_FILES
from trainer.models.network import Network
from trainer.models.storage import read_model, write_model
from trainer.models.tokenizer import Tokenizer

SHAPE = {"vocab_size": 40, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 7}
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": None}
SLIDING, FULL = "sliding_attention", "full_attention"
# Each variant's family, and what its config.json says beside `SHAPE`. Transformers rewrites these in its own form.
VARIANTS = {
    "llama-grouped-tied": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama3-biased": (
        "llama",
        {"num_attention_heads": 6, "head_dim": 16, "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "qwen2-window-unused": ("qwen2", GROUPED | {"sliding_window": 7, "max_window_layers": 0, "rope_theta": 50.0}),
    "qwen2-windows": ("qwen2", GROUPED | WINDOWS | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED),
    "qwen3-windows": (
        "qwen3",
        GROUPED | WINDOWS | {"layer_types": [SLIDING, FULL], "head_dim": 8, "attention_bias": True},
    ),
    "mistral-window": ("mistral", GROUPED | {"sliding_window": 7, "head_dim": 8}),
    "mistral-no-window": ("mistral", GROUPED | {"sliding_window": None}),
    "smollm3": ("smollm3", GROUPED | {"num_hidden_layers": 4}),
    "smollm3-windows": ("smollm3", GROUPED | WINDOWS | {"no_rope_layers": [0, 1], "mlp_bias": True}),
    "gemma3": ("gemma3_text", GROUPED | {"num_hidden_layers": 6, "sliding_window": 7, "head_dim": 8}),
    "gemma3-scaled-capped": (
        "gemma3_text",
        GROUPED
        | {"sliding_window": 7, "sliding_window_pattern": 2, "head_dim": 8, "query_pre_attn_scalar": 3}
        | {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    ),
    "bert": ("bert", {"num_attention_heads": 3}),
    "xlm-roberta": ("xlm-roberta", {"num_attention_heads": 3, "type_vocab_size": 1}),
    "modernbert": (
        "modernbert",
        {"num_attention_heads": 3, "num_hidden_layers": 4, "local_attention": 8, "pad_token_id": 0},
    ),
    "modernbert-mean-biased": (
        "modernbert",
        {"num_attention_heads": 3, "local_attention": 7, "layer_types": [SLIDING, FULL], "pad_token_id": 0}
        | {"global_rope_theta": 900.0, "local_rope_theta": 30.0, "classifier_pooling": "mean"}
        | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    ),
}
TEXT = "Héllo,  wörld 123!\n\tdef f(x): return x ** 2  # 日本語 🙂"


def assert_same_logits(model, folder, tokens, atol):
    loader = getattr(transformers, model.architecture.TRANSFORMERS_CLASS)
    theirs, report = loader.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"]
    ids, types = split_token_types(torch.tensor(tokens[None], dtype=torch.long))
    with torch.no_grad():
        expected = theirs(ids, **({"token_type_ids": types} if types.any() else {})).logits[0].numpy()
    ours = jax.jit(Network(model.architecture).logits)(dict(model.weights), tokens, np.arange(len(tokens)))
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


@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_a_model_in_shards_matches_as_loaded_and_as_exported(tmp_path, base, family, settings):
    torch.manual_seed(0)
    their_config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings))
    theirs = getattr(transformers, FAMILIES[family].TRANSFORMERS_CLASS)(their_config)
    folder = saved(theirs.bfloat16(), tmp_path / "saved", base, max_shard_size="5KB")
    assert (folder / "model.safetensors.index.json").exists()
    model, tokens = read_model(UPath(folder)), np.arange(2, 39)
    assert_same_logits(model, folder, tokens, 1e-4)
    assert_same_logits(model, exported(model, tmp_path / "exported"), tokens, 1e-4)
    assert read_model(UPath(tmp_path / "exported")).digest() == model.digest()

    # Published models have the older form of config.json, and leave out the keys that have their defaults.
    (folder / "config.json").write_text(json.dumps(SHAPE | settings | {"model_type": family}))
    as_published = read_model(UPath(folder))
    assert_same_logits(as_published, folder, tokens, 1e-4)
    assert_same_logits(as_published, exported(as_published, tmp_path / "exported-again"), tokens, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_config_json_leaves_out_has_transformers_default(family):
    their_config = transformers.AutoConfig.for_model(family)
    # Transformers fills these in from the others.
    derived = {"layer_types", "no_rope_layers", "head_dim", "id2label"}
    derived |= {"num_key_value_heads"} if family == "llama" else set()
    derived |= {"sliding_window"} if family.startswith("qwen") else set()
    defaults = {key: field.default for key, field in FAMILIES[family].model_fields.items() if not field.is_required()}
    shared = [key for key in defaults if key not in derived and hasattr(their_config, key)]
    assert len(shared) > 5
    assert {key: defaults[key] or None for key in shared} == {key: getattr(their_config, key) or None for key in shared}


def test_an_export_states_that_there_is_no_window_where_the_default_is_one():
    architecture = tiny.architecture_of("mistral").model_copy(update={"sliding_window": None})
    assert transformers.MistralConfig.from_dict(architecture.for_transformers()).sliding_window is None


@pytest.mark.parametrize(("first", "second", "length"), [(3, 4, 16), (12, 9, 16), (9, 12, 15), (2, 20, 8)])
def test_bert_reads_a_pair_with_its_token_types_as_transformers_does(families, first, second, length):
    folder = families["bert"][0].partition("=")[2]
    model, texts = read_model(UPath(folder)), (" ".join(tiny.WORDS[:first]), " ".join(tiny.WORDS[-second:]))
    (tokens,) = ClassificationTask(model.tokenizer, length, "ab").inputs(
        [Example(texts[0], fields={"text_pair": texts[1]})]
    )
    expected = transformers.AutoTokenizer.from_pretrained(folder)(*texts, truncation=True, max_length=length)
    assert [part.tolist() for part in split_token_types(tokens)] == [expected.input_ids, expected.token_type_ids]
    assert_same_logits(model, folder, tokens, 1e-4)


@pytest.mark.parametrize(
    ("family", "beams"), [("gemma3_text", 3), ("mistral", 1), ("qwen2", 1), ("qwen3", 2), ("smollm3", 1)]
)
def test_cached_decoding_past_the_window_equals_transformers(families, family, beams):
    folder, rng = families[family][0].partition("=")[2], np.random.default_rng(0)
    prompts, stops = [rng.integers(0, 29, length) for length in (1, 3, 5, 6, 9, 12)], [31]
    answers = decode(read_model(UPath(folder)), prompts, DecodingSettings(10, stops, beams))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor(prompt[None])
        whole = theirs.generate(ids, attention_mask=ids >= 0, max_new_tokens=10, num_beams=beams, eos_token_id=stops)
        assert answer == [token for token in whole[0, len(prompt) :].tolist() if token not in stops]
    assert max(map(len, answers)) == 10


def test_a_cached_token_sees_the_last_of_the_slots_that_are_its_own():
    """A beam's slots have gaps, for the prompt's padding and the other beams."""
    keys, values = np.random.default_rng(0).standard_normal((2, 12, 1, 4), np.float32)
    visible = np.isin(np.arange(12), [0, 1, 2, 5, 6, 9])
    attend = over_cache([(keys, values)], 9, visible[None])
    mixed = attend(keys[:1], keys[9:10], values[9:10], window=4)
    expected = jax.nn.dot_product_attention(keys[:1], keys[[2, 5, 6, 9]], values[[2, 5, 6, 9]])
    np.testing.assert_allclose(mixed, expected, atol=1e-6)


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


@pytest.mark.parametrize("family", ENCODERS)
def test_a_new_head_is_centred_and_scaled_and_its_rounding_is_not_part_of_the_digest(tmp_path, families, family):
    model = read_model(UPath(families[family][0].partition("=")[2]), "ab")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(exported(model, tmp_path / "exported"))
    layer, outputs = model.architecture.HEAD_INPUT_LAYER, []
    their_layer = theirs.get_submodule(model.architecture.stored_name(layer))
    their_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    with torch.no_grad():
        for sentence in model.tokenizer.encode(new_head.SENTENCES):
            theirs(torch.tensor(sentence[None]))
    np.testing.assert_allclose(np.mean(outputs, axis=0), 0, atol=1e-3)
    assert np.std(outputs) == pytest.approx(0.5, rel=0.4)
    rounded = {**model.weights, f"{layer}.weight": model.weights[f"{layer}.weight"] + 1e-6}
    assert dataclasses.replace(model, weights=rounded).digest() == model.digest()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_language_model_matches_as_loaded_and_as_exported(tmp_path, name):
    model = read_model(hub_folder(name, MODEL_FILES))
    tokens = model.tokenizer.encode([TEXT])[0]
    for folder in (name, exported(model, tmp_path / "exported")):
        assert transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == tokens[1:-1].tolist()
        assert_same_logits(model, folder, tokens, 2e-3)


@pytest.mark.slow
def test_smollm3s_published_weights_match_through_its_first_unrotated_layer(tmp_path):
    """All 36 layers would take 25 GB of memory, in float32 on both sides."""
    published = hub_folder("HuggingFaceTB/SmolLM3-3B", MODEL_FILES)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published.path)
    del theirs.model.layers[5:]
    theirs.config.update({"num_hidden_layers": 5, "layer_types": theirs.config.layer_types[:5]})
    theirs.save_pretrained(tmp_path / "cut")
    transformers.AutoTokenizer.from_pretrained(published.path).save_pretrained(tmp_path / "cut")
    del theirs
    model = read_model(UPath(tmp_path / "cut"))
    for folder in (tmp_path / "cut", exported(model, tmp_path / "exported")):
        assert_same_logits(model, folder, model.tokenizer.encode([TEXT])[0], 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(family.EXAMPLE for family in ENCODERS.values()), "google-bert/bert-base-uncased"])
def test_a_published_encoder_gets_a_head_and_matches_as_exported(tmp_path, name):
    model = read_model(hub_folder(name, MODEL_FILES), ["no", "yes"])
    folder, text = exported(model, tmp_path / "exported"), " ".join([TEXT] * 6)  # longer than ModernBERT's window
    (tokens,) = ClassificationTask(model.tokenizer, 512, "ab").inputs([Example(text, fields={"text_pair": "And so?"})])
    ids, types = split_token_types(tokens)
    for source in (name, folder):
        expected = transformers.AutoTokenizer.from_pretrained(source)(text, "And so?")
        assert (expected.input_ids, expected.get("token_type_ids", [0] * len(ids))) == (ids.tolist(), types.tolist())
    assert_same_logits(model, folder, tokens, 1e-4)
    for weight_name, weight in transformers.AutoModel.from_pretrained(name).named_parameters():
        if not weight_name.startswith("pooler."):
            np.testing.assert_array_equal(model.weights[weight_name], weight.detach())


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"model_type": "phi3"}, r"'phi3' is not supported.*qwen3 \(such as Qwen/Qwen3-0.6B\).*all-MiniLM"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type is not supported.*such as HuggingFaceTB"),
        ("llama", {"rope_scaling": "linear"}, "rope_parameters is not supported"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is not supported"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantised"),
        ("mistral", {"layer_types": [SLIDING, FULL]}, "layer_types is not supported"),
        ("qwen2", {"layer_types": [FULL]}, "one entry for each layer"),
        ("qwen3", {"layer_types": [SLIDING, FULL], "use_sliding_window": False}, "no window is in use"),
        ("qwen3", {"layer_types": ["chunked_attention", FULL]}, "layer_types.0 is not supported"),
        ("smollm3", {"no_rope_layers": [1]}, "an entry for each layer"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "for each type of layer"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type is not supported"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rotation is scaled"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(tmp_path, families, family, change, message):
    path = shutil.copytree(families[family][0].partition("=")[2], tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TrainingError, match=message):
        read_model(UPath(path.parent))


def test_a_model_must_suit_its_task(tmp_path, config, families):
    with pytest.raises(TrainingError, match="can only classify"):
        usertune.train(config, families["roberta"][0], out=tmp_path / "run")
    with pytest.raises(TrainingError, match="needs an encoder"):
        usertune.train(config, f"task={{kind: classification, labels: {tiny.LABELS}}}", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("more", "expected"), [((), ("<|endoftext|>",) * 2), (("<s>", "</s>"), ("<s>", "</s>"))])
def test_undeclared_special_tokens_are_robertas_where_the_vocabulary_has_both_kinds(tmp_path, more, expected):
    numbers = {token: number for number, token in enumerate(("a", "<|endoftext|>", *more))}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "a")).save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(UPath(tmp_path))
    assert [tokenizer.begin, tokenizer.end] == [numbers[token] for token in expected]


def test_a_typed_special_token_stays_text_in_a_unigram_vocabulary(tmp_path):
    pieces = [("<s>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((character, -5.0) for character in "</s>a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=2))
    backend.add_special_tokens(["<s>", "</s>", "<unk>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tokens,) = Tokenizer(UPath(tmp_path)).encode(["a</s>?"])
    assert list(map(backend.id_to_token, tokens)) == ["<s>", *"a</s>", "<unk>", "</s>"]
