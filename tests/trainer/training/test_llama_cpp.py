"""llama.cpp's own converter takes a release, and llama.cpp then writes the text that we do.

These tests need `llama-completion` and `convert_hf_to_gguf.py`, from llama.cpp's repository, on the PATH.
"""

import shutil
import subprocess
import sys

import pytest

import usertune
from pipelines.dataset import Example, Message
from tests import tiny
from tests.hub import hub_folder
from tests.trainer.saved_models import write_sentencepiece
from trainer.models.locate import MODEL_FILES, TOKENIZER_FILES

PROGRAM, CONVERTER = shutil.which("llama-completion"), shutil.which("convert_hf_to_gguf.py")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (PROGRAM and CONVERTER), reason="llama.cpp is not on the PATH")]
# llama.cpp prints this when it meets a stop token.
STOPPED = " [end of text]"
QUESTION, ANSWER = "Where is my parcel?", "It left the lighthouse on Tuesday, by goat."


def run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, errors="replace", stdin=subprocess.DEVNULL, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def complete(model, *options):
    """Decodes greedily, with all of the arithmetic in float32."""
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    return run(PROGRAM, "-m", model, "--temp", 0, "-n", 20, "-c", 128, "--no-display-prompt", *exact, *options)


@pytest.mark.parametrize(
    ("name", "kind", "prompt_options"),
    [
        ("distilbert/distilgpt2", "text", ["-no-cnv", "-p", f"<|endoftext|>{QUESTION}"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", ["--jinja", "--single-turn", "-p", QUESTION]),
    ],
)
def test_a_release_and_its_adapter_run_in_llama_cpp(tmp_path, name, kind, prompt_options):
    base = hub_folder(name, MODEL_FILES)
    example = Example(f"{QUESTION} {ANSWER}", messages=(Message("user", QUESTION), Message("assistant", ANSWER)))
    data = tiny.write_users(tmp_path / "data", tiny.people(8), form=lambda _: example)
    settings = tiny.settings(name, data) | {"task": {"kind": kind}, "tuning": {"method": "lora"}}
    overrides = "model.sequence_length=64", "privacy={method: none, batch_size: 1}", "execution.microbatch_size=1"
    usertune.train(settings, *overrides, "training.steps=25", "training.learning_rate=0.005", out=tmp_path / "run")
    release = tmp_path / "run/release"
    ours, before = (
        usertune.generate(model, QUESTION, max_new_tokens=20, chat=kind == "chat")["texts"][0].removeprefix(QUESTION)
        for model in (release, name)
    )
    assert ours != before

    run(sys.executable, CONVERTER, release, "--outtype", "f32", "--outfile", tmp_path / "release.gguf")
    assert complete(tmp_path / "release.gguf", *prompt_options).strip() == ours.strip() + STOPPED

    if kind == "chat":  # The converter refuses distilgpt2 as it is on the hub, so its adapter has no base to go on.
        run(sys.executable, CONVERTER, base, "--outtype", "f32", "--outfile", tmp_path / "base.gguf")
        converter = CONVERTER.replace("convert_hf", "convert_lora")
        run(sys.executable, converter, release / "adapter", "--base", base, "--outfile", tmp_path / "lora.gguf")
        adapted = complete(tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf", *prompt_options)
        assert adapted.strip() == ours.strip() + STOPPED


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "smollm3", "mistral", "gemma3_text"])
def test_a_small_random_model_of_each_family_runs_in_llama_cpp(tmp_path, config, family):
    """The converter knows a byte-level tokenizer by its output, so only a published one will do.

    transformers puts Qwen's own rules on any such tokenizer of a qwen2 model, so that one has SentencePiece's.
    """
    import torch
    import transformers

    base = tmp_path / "base"
    if family in ("qwen2", "mistral", "gemma3_text"):
        # This tokenizer puts a space before a text. Gemma's own does not, so for Gemma llama.cpp adds none.
        tokenizer, prompt = write_sentencepiece(base), f" {QUESTION}" if family == "gemma3_text" else QUESTION
    else:
        published = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct", TOKENIZER_FILES)
        tokenizer = transformers.AutoTokenizer.from_pretrained(published)
        tokenizer.save_pretrained(base)
        prompt = tokenizer.bos_token + QUESTION
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6, "max_position_embeddings": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    # With tied embeddings, a random model would only repeat its last token.
    shape["tie_word_embeddings"] = False
    own = {"sliding_window": 8, "query_pre_attn_scalar": 32} if family == "gemma3_text" else {}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(family, initializer_range=0.2, **shape, **heads, **own, **tokens)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(base)
    usertune.train(config, f"model.name={base}", "tuning.method=lora", "privacy.seed=0", out=tmp_path / "run")

    ours = usertune.generate(tmp_path / "run", QUESTION, max_new_tokens=20)["texts"][0].removeprefix(QUESTION)
    run(sys.executable, CONVERTER, tmp_path / "run/release", "--outtype", "f32", "--outfile", tmp_path / "model.gguf")
    theirs = complete(tmp_path / "model.gguf", "-no-cnv", "-p", prompt)
    assert theirs.replace(STOPPED, "").strip() == ours.strip() and len(set(ours)) > 4
