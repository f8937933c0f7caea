"""`generate` with several prompts and with the sampling options."""

import json
import subprocess
import sys

import numpy as np
import pytest
from upath import UPath

import usertune
from tests import tiny
from trainer.errors import TrainingError
from trainer.evaluation.prompts_file import read_prompts
from trainer.inference.decoding import DecodingSettings, decode
from trainer.models.storage import read_model
from usertune.cli import main

PROMPTS = ["w3 w4 w5", "w9", "w1 w20"]


def test_the_command_samples_a_file_of_prompts_with_its_options(tmp_path, base, capsys):
    (tmp_path / "prompts.txt").write_text("\n\n".join(PROMPTS))
    flags = "--temperature 2 --top-p 0.7 --top-k 9 --repetition-penalty 3 --seed 4 --samples 2 --max-new-tokens 9"
    assert main(["generate", str(base), "--prompts", str(tmp_path / "prompts.txt"), *flags.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["prompts"] == PROMPTS and result["prompt_indices"] == [0, 0, 1, 1, 2, 2]

    model = read_model(UPath(base))
    starts = [tokens[:-1] for tokens in model.tokenizer.encode(np.repeat(PROMPTS, 2).tolist())]
    settings = DecodingSettings(9, {31}, temperature=2, seed=4, top_p=0.7, top_k=9, repetition_penalty=3)
    pairs = zip(starts, decode(model, starts, settings), strict=True)
    assert result["texts"] == [model.tokenizer.decode([*start[1:], *new]) for start, new in pairs]


def test_the_command_says_what_it_waits_for_and_imports_neither_the_accountant_nor_the_trainer(base):
    slow_to_import = ["scipy.stats", "dp_accounting", "orbax", "trainer.training"]
    program = f"import sys; sys.modules.update(dict.fromkeys({slow_to_import})); from usertune.cli import main; main()"
    command = [sys.executable, "-c", program, "generate", base, "--prompt", "w3", "--max-new-tokens", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr.splitlines() == ["Loading the model.", "Compiling the model, and generating."]
    assert done.stdout.startswith("w3")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [("gpt2", {"beams": 2}), ("llama", {"chat": True}), ("bert", {})])
def test_a_list_gives_what_each_prompt_gives_alone(tmp_path, family, options):
    folder, options = tiny.write_base(tmp_path, family), options | {"samples": 2, "max_new_tokens": 5}
    alone = [text for prompt in PROMPTS for text in usertune.generate(folder, prompt, **options)["texts"]]
    assert usertune.generate(folder, PROMPTS, **options)["texts"] == alone
    assert usertune.generate(folder, prompts=PROMPTS, **options)["texts"] == alone


def test_each_of_several_prompts_is_printed_above_its_texts(tmp_path, base, capsys, monkeypatch):
    monkeypatch.setattr("trainer.evaluation.generation.generate", lambda *_: ["a", "b", "c", "d\x1b"])
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one\\ntwo"}\n{"prompt": "three"}\n')
    assert main(["generate", str(base), "--prompts", str(tmp_path / "prompts.jsonl"), "--samples", "2"]) == 0
    assert capsys.readouterr().out == "=== Prompt 1: one two\na\n---\nb\n\n=== Prompt 2: three\nc\n---\nd\\x1b\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1, "top_p": 0}, "--top-p is 0"),
        ({"temperature": 1, "top_p": 95}, "--top-p is 95"),
        ({"temperature": 1, "top_p": float("nan")}, "--top-p is nan"),
        ({"temperature": 1, "top_k": -1}, "--top-k is -1"),
        ({"temperature": 1, "top_k": 0.9}, "--top-k is 0.9"),
        ({"repetition_penalty": 0}, "--repetition-penalty is 0"),
        ({"repetition_penalty": float("inf")}, "--repetition-penalty is inf"),
        ({"top_p": 0.9}, "Add a temperature"),
        ({"top_k": 5}, "Add a temperature"),
        ({"beams": 2, "top_k": 5}, "--beams takes no"),
        ({"beams": 2, "repetition_penalty": 1.2}, "--beams takes no"),
        ({"beams": 2, "temperature": 1}, "Give one of them"),
        ({"prompt": "w1", "prompts": ["w2"]}, "not both"),
        ({"prompt": []}, "no prompts"),
        ({"prompt": ["w1", None]}, "Prompt 2 is of type NoneType"),
        ({"prompt": ["w1", "\ud83d"]}, "Prompt 2 has half of a Unicode surrogate pair"),
        ({"prompt": ["w1", "w2 " * 24]}, "Prompt 2 has 25 tokens, and the model allows 24"),
        ({"prompts": "Hello there"}, "Hello there is not a file"),
    ],
)
def test_bad_options_are_refused(base, options, message):
    with pytest.raises(TrainingError, match=message):
        usertune.generate(base, **options)


def test_a_prompt_that_the_chat_template_refuses_is_named(tmp_path):
    settings_file = tiny.write_base(tmp_path, "llama") / "tokenizer_config.json"
    picky = "{{ raise_exception('no') if messages[0].content == 'w9' }}" + tiny.TEMPLATE
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"chat_template": picky}))
    with pytest.raises(TrainingError, match="Prompt 2 is refused by the model's chat template"):
        usertune.generate(tmp_path, ["w1", "w9"], chat=True)


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.txt",
            "\ufeffCafé, please \r\n\r\n \t\r\n\ufeff# two\rthree\u2028lines",
            ["Café, please", "# two", "three\u2028lines"],
        ),
        ("a.JSONL", '\ufeff{"prompt": " a\\nb ", "id": 1}\r\n\r\n{"prompt": ""}', [" a\nb ", ""]),
    ],
)
def test_a_file_is_read_without_its_blank_lines(tmp_path, name, content, prompts):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(UPath(tmp_path / name)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "has no prompts"),
        ("a.txt", "Café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "line 1 has a NUL byte"),
        ("a.txt", b'{"id": 1, "prompt": "a"}', "line 1 looks like JSON"),
        ("a.csv", b"prompt\na", "takes no table"),
        ("a.jsonl", b'{"prompt": "a"}\n\nb', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}', 'line 1 has no text under "prompt"'),
        ("a.json", b'[{"prompt": "a"}]', "one object on each line"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainingError, match=message):
        read_prompts(UPath(tmp_path / name))
