"""What each tuning method adds, where it starts, and what it releases."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from upath import UPath

import usertune
from tests import tiny
from tests.trainer.harness import Harness
from trainer.config import TuningConfig
from trainer.errors import TrainingError
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.families.roberta import RobertaArchitecture
from trainer.models.network import Network
from trainer.models.storage import read_model

GPT2, ROBERTA = Gpt2Architecture(), RobertaArchitecture(vocab_size=50265)
SMOL = LlamaArchitecture(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
HEAD = 768 * 768 + 768 + 768 * 2 + 2
SMALL = {
    "lora": {"method": "lora", "rank": 2, "alpha": 3},
    "adapter": {"method": "adapter", "bottleneck": 4, "layer_norms": True},
    "compacter": {"method": "compacter", "bottleneck": 8, "factors": 4, "rank": 2},
    "rgp": {"method": "rgp", "rank": 2},
}
TOKENS = np.array([30, 4, 9, 2, 7, 7, 20, 31])


@pytest.mark.parametrize(
    ("architecture", "tuning", "count"),
    [
        (GPT2, {}, 124_439_808),
        (SMOL, {}, 134_515_008),
        (GPT2, {"method": "lora", "rank": 4}, 12 * 4 * (768 + 2304)),
        (SMOL, {"method": "lora"}, 30 * 8 * (576 + 576 + 576 + 192)),
        (ROBERTA, {"method": "lora", "rank": 16, "targets": ["intermediate.dense"]}, 12 * 16 * (768 + 3072) + HEAD),
        (GPT2, {"method": "adapter"}, 24 * 2 * 768 * 16),
        (ROBERTA, {"method": "adapter", "layer_norms": True}, 24 * 2 * 768 * 16 + 25 * 2 * 768 + HEAD),
        (GPT2, {"method": "compacter"}, 8**3 + 24 * 2 * (768 + 96)),
        (GPT2, {"method": "rgp", "rank": 2}, 12 * 2 * (768 + 2304 + 768 + 768 + 2 * (768 + 3072))),
    ],
)
def test_the_number_of_noised_parameters(architecture, tuning, count):
    network = Network(architecture, TuningConfig(**tuning))
    assert network.count(network.trainable_names) == count


@pytest.mark.parametrize("layers", [range(11), range(13)])
def test_scales_for_another_model_are_refused(layers):
    tuning = TuningConfig(method="lora", scales={f"h.{layer}.attn.c_attn": 2 for layer in layers})
    with pytest.raises(TrainingError, match=r"differ in h\.1[12]\.attn\.c_attn.*tuning\.scales=null"):
        Network(GPT2, tuning)


def logits(network, weights, step=0):
    def run(weights):
        return network.logits(weights | network.tuning.step_weights(weights, step), TOKENS, np.arange(len(TOKENS)))

    return jax.jit(run)(weights)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("roberta", "adapter"), ("gpt2", "compacter"), ("llama", "rgp")]
)
def test_a_method_starts_at_the_pretrained_output_and_releases_what_it_trained(families, family, method):
    base = read_model(UPath(families[family][0].partition("=")[2]))
    network, rng = Network(base.architecture, TuningConfig(**SMALL[method])), np.random.default_rng(0)
    weights = base.weights | network.initial_weights(network.added_names, 0)
    before = logits(Network(base.architecture), base.weights)
    np.testing.assert_allclose(logits(network, weights), before, atol=1e-6)
    weights |= {name: 0.3 * rng.standard_normal(network.shapes[name], np.float32) for name in network.optimized_names}
    architecture, released = network.tuning.released(weights)
    after = logits(Network(architecture), released)
    np.testing.assert_allclose(after, logits(network, weights), atol=1e-5)
    assert np.abs(after - before).max() > 0.01


def test_rgp_moves_a_matrix_by_its_formula_along_what_it_has_changed(config):
    harness, layer = Harness(config, f"tuning={SMALL['rgp']}"), "h.1.mlp.c_fc"
    rng = np.random.default_rng(1)
    start, change = (rng.standard_normal((16, 2), np.float32) @ rng.standard_normal((2, 64), np.float32) for _ in "ab")
    harness.weights |= {f"{layer}.weight": start, f"{layer}.rgp.change": change}
    for step, source in enumerate((start, change)):
        sums = harness.noised_sum(harness.draw(), step)
        left, right = (harness.carriers[f"{layer}.rgp.{part}"] for part in "LR")
        np.testing.assert_allclose([left.T @ left, right @ right.T], [np.eye(2)] * 2, atol=1e-5)
        np.testing.assert_allclose(left @ left.T @ source @ right.T @ right, source, atol=1e-3)
        by_left, by_right = sums[f"{layer}.rgp.dL"], sums[f"{layer}.rgp.dR"]
        moved = (change - harness.state.weights[f"{layer}.rgp.change"]) * harness.step.averaging.divisor / 64
        np.testing.assert_allclose(
            moved, by_left @ right + left @ by_right - left @ left.T @ by_left @ right, atol=1e-4
        )


@pytest.mark.parametrize(("family", "method"), [("llama", "adapter"), ("roberta", "compacter"), ("gpt2", "rgp")])
def test_a_release_generates_and_its_model_cards_code_computes_the_same(
    tmp_path, config, families, family, method, monkeypatch, capsys
):
    overrides = *families[family], f"tuning={SMALL[method]}", "training.learning_rate=0.05"
    release = Path(usertune.train(config, *overrides, out=tmp_path / "run")["release"])
    assert usertune.verify(release)["guarantee"]
    monkeypatch.chdir(release.parent)
    card, names = (release / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1].replace('"Hello"', '"w3 w4"'), names)
    model = read_model(UPath(release))
    ours = logits(Network(model.architecture), model.weights)
    theirs = names["model"](torch.tensor(TOKENS[None])).logits[0].detach()
    np.testing.assert_allclose(ours, np.broadcast_to(theirs, ours.shape), atol=1e-4)
    (text,) = usertune.generate(release, "w3 w4", max_new_tokens=20)["texts"]
    assert capsys.readouterr().out.splitlines()[-1] == text
    if method != "rgp":
        assert "cannot load this model" in card
        with pytest.raises(ValueError, match="with-adapters"):
            transformers.AutoModel.from_pretrained(release)


def test_a_classifiers_peft_adapter_carries_its_head(tmp_path, config, families):
    import peft

    release = usertune.train(config, *families["roberta"], f"tuning={SMALL['lora']}", out=tmp_path / "run")["release"]
    folders = families["roberta"][0].partition("=")[2], release
    base, merged = map(transformers.AutoModelForSequenceClassification.from_pretrained, folders)
    tokens = torch.tensor(TOKENS[None])
    assert (base(tokens).logits - merged(tokens).logits).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(base, f"{release}/adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


def test_a_model_with_adapters_trains_them_further_but_takes_no_others():
    adapted = tiny.architecture_of("gpt2").model_copy(update={"adapter_bottleneck": 4})
    network = Network(adapted, TuningConfig(method="adapter", bottleneck=4))
    assert (len(network.trainable_names), network.added_names) == (8, ())
    for tuning in ({"method": "adapter"}, SMALL["compacter"]):
        with pytest.raises(TrainingError, match="has adapters already"):
            Network(adapted, TuningConfig(**tuning))


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"method": "lora", "targets": ["c_attn"]}, "no projection is called c_attn. Choose from .*self_attn.q_proj"),
        ({"method": "rgp", "rank": 9}, "at most 8 for layers.0.self_attn.k_proj"),
        ({"method": "compacter", "factors": 3}, "must divide the width, 16"),
    ],
)
def test_a_setting_that_the_model_cannot_take_is_named(tuning, message):
    with pytest.raises(TrainingError, match=message):
        Network(tiny.architecture_of("llama"), TuningConfig(**tuning))


def test_tuning_the_head_changes_only_the_layer_that_gives_the_labels(tmp_path, config, families):
    usertune.train(config, *families["roberta"], "tuning.method=head", out=tmp_path)
    start = read_model(UPath(families["roberta"][0].removeprefix("model.name="))).weights
    tuned = read_model(UPath(tmp_path / "release")).weights
    changed = {name for name in start if not np.array_equal(start[name], tuned[name])}
    assert changed == {"classifier.out_proj.weight", "classifier.out_proj.bias"}
    with pytest.raises(TrainingError, match="is for classifiers"):
        Network(GPT2, TuningConfig(method="head"))
