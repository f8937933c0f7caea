import csv
import json
import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import usertune
from tests import tiny
from trainer.hardware import devices
from usertune.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config_file(tmp_path, config):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return tmp_path / "config.yaml"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def test_train_evaluate_generate_and_verify(tmp_path, config_file, command):
    run = tmp_path / "run"
    status, out, err = command("train", config_file, "--out", run, "training.steps=3", "--json")
    trained = json.loads(out)
    assert (status, trained["steps"]) == (0, 3)
    for shown in (
        "1 × cpu",
        "60 users (person)",
        "rate 0.2",
        "σ = 1",
        "ε = ",
        "δ = ",
        "can detect at most",
        "tokens/s",
    ):
        assert shown in err
    verified = json.loads(command("verify", run, "--json")[1])
    assert (verified["epsilon"], verified["risk"]) == (trained["epsilon"], pytest.approx(trained["risk"]))
    assert trained["risk"] == usertune.risk(method="uls", rate=0.2, steps=3, noise_multiplier=1, delta=trained["delta"])
    for arguments in (("verify", run), ("spent", run), ("train", config_file, "training.steps=3", "--out", run)):
        assert f"can detect at most {math.ceil(1000 * trained['risk']['0.01']) / 10:g}% of" in command(*arguments)[1]
    assert {"loss", "base_loss", "perplexity"} <= json.loads(command("evaluate", run, "--json")[1]).keys()
    assert command("generate", run, "--prompt", "w1 w2")[1].startswith("w1 w2")
    assert "does not show that the training was honest" in command("verify", run)[1]
    _, scores, progress = command("evaluate", run)
    assert "starting model" in scores and "Loading the release" in progress and "Compiling" in progress


def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, config_file, data, command):
    unfinished = shutil.copytree(data, tmp_path / "unfinished", ignore=lambda *_: ["manifest.json"])
    altered = shutil.copytree(data, tmp_path / "altered")
    shard = next(altered.glob("train.tfrecord*"))
    shard.write_bytes(shard.read_bytes().replace(b"w1", b"w2"))
    cases = {
        "privacy.cohort_size=61": "only 60 users",
        "privacy={method: els, epsilon: 1, batch_size: 61, group_size: 1}": "only 60 examples",
        "privacy={method: uls, epsilon: 1e-9, cohort_size: 6}": "cannot be reached",
        "model.sequence_length=25": "allows at most 24",
        f"model.name={tmp_path / 'nowhere'}": "is not a folder",
        "tuning={method: lora, targets: [q_proj]}": "attn.c_attn",
        "execution.mesh.data=9": "8 devices",
        "privacy.cohort=3": "privacy.cohort_size",
        f"data={unfinished}": "unfinished",
        f"data={altered}": shard.name,
        f"data={tiny.write_public(tmp_path / 'public')}": "public corpus",
    }
    for override, message in cases.items():
        status, out, err = command("train", config_file, override, "--out", tmp_path / "run")
        assert (status, out, err.count("\n")) == (2, "", 1), override
        assert message in err
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["notes.txt", "private/notes.txt", "release/model.safetensors"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, config_file, command, name):
    file = tmp_path / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    for out in (tmp_path / "out", file):
        status, _, err = command("train", config_file, "--out", out)
        assert status == 2
        assert "not a run" in err
    assert tiny.snapshot(tmp_path / "out") == {str(file): b"mine"}


@pytest.mark.parametrize("name", ["evaluate", "verify", "generate"])
def test_a_folder_that_is_no_run_is_refused(tmp_path, command, name):
    status, _, err = command(name, tmp_path)
    assert status == 2
    assert str(tmp_path) in err


def test_a_gpu_that_jax_cannot_use_is_pointed_out(tmp_path, config_file, command, monkeypatch):
    monkeypatch.setattr(devices.shutil, "which", lambda name: f"/usr/bin/{name}")
    assert "NVIDIA GPU" in command("train", config_file, "--out", tmp_path / "run")[2]


def test_training_imports_neither_beam_nor_tensorflow_even_for_remote_paths(config, data):
    program = f"""
import sys, usertune, usertune.cli
assert not {{"jax", "numpy"}} & set(sys.modules)
from upath import UPath
from trainer.files import copy_folder
copy_folder(UPath({str(data)!r}), UPath("memory://bucket/data"))
usertune.train({config!r}, "data=memory://bucket/data", out="memory://bucket/run")
usertune.verify("memory://bucket/run")
UPath("gs://bucket/data")
print(sorted({{"tensorflow", "apache_beam", "torch", "transformers"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout == b"[]\n"


def test_the_example_runs(tmp_path, base, capsys):
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        rows = [(user, text) for user, texts in tiny.people(100).items() for text in texts]
        csv.writer(file).writerows([("customer", "message"), *rows])
    runpy.run_path(ROOT / "examples" / "quickstart.py")["main"](tmp_path / "chats.csv", tmp_path / "out", base)
    assert f"{len(rows)} examples of 100 users" in capsys.readouterr().out
    assert 7.9 < json.loads((tmp_path / "out/run/release/privacy.json").read_text())["epsilon"] <= 8
