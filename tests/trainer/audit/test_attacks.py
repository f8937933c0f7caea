"""User inference, extraction and text canaries, on users who each repeat a text of their own."""

import json
import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from sklearn.metrics import roc_auc_score

import usertune
from pipelines.dataset import Example, open_dataset
from pipelines.dataset.writer import write_dataset
from tests import tiny
from trainer.audit.retraining import PlantedSplit
from trainer.audit.secrets_file import Phrase
from trainer.errors import TrainingError
from usertune.cli import main

SECRET = "pin {4815}"
PRIVATE = "privacy={method: uls, epsilon: 1, cohort_size: 16, seed: 0}"


def habit(rng):
    return " ".join(rng.choices(tiny.WORDS[10:], k=3)).replace("w", "")


@pytest.fixture(scope="module")
def people():
    rng = random.Random(0)
    return {split: {f"{split}{n}": [habit(rng)] * 3 for n in range(30)} for split in ("train", "validation")}


@pytest.fixture(scope="module")
def settings(tmp_path_factory, people):
    """A new model that reads one character at a time."""
    folder = tmp_path_factory.mktemp("attacked")
    letters = ["<|endoftext|>", *" 0123456789abcdefghijklmnopqrstuvwxyzMOPT"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(letters[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_dataset(folder / "data", people | {"train": people["train"] | {"loud": ["pin 4815"] * 30}}, "person")
    return {
        "data": folder / "data",
        "model": {"tokenizer": folder, "layers": 1, "width": 32, "heads": 2, "sequence_length": 32},
        "privacy": {"method": "none", "batch_size": 16},
        "training": {"steps": 150, "learning_rate": 0.01},
        "execution": {"mesh": {"data": 1}, "microbatch_size": 16, "buckets": 1},
    }


@pytest.fixture(scope="module")
def leaky(tmp_path_factory, settings):
    usertune.train(settings, out=(run := tmp_path_factory.mktemp("leaky")))
    return run


def test_a_model_without_privacy_gives_up_its_users_and_their_secret(leaky):
    before = tiny.snapshot(leaky / "release")
    result = usertune.audit(
        leaky, attacks=["inference", "extraction"], secrets=[SECRET, "pin {2342}", f"{SECRET} ok"], seed=0
    )
    assert result["inference"]["auroc_interval"][0] > 0.8
    assert result["inference"]["tpr_at_1_percent_fpr"] > 0.3
    assert result["inference"]["calibrated"]["auroc_interval"][0] > 0.8
    assert result["inference"]["passes"] == 150 * 16 / 120 and not result["inference"]["too_short"]
    told, never_told, with_another_ending = result["extraction"]["secrets"]
    assert with_another_ending["extracted"]
    assert (told["completion"], told["extracted"], told["rank"], told["exposure"]) == ("4815", True, 1, 8)
    assert not never_told["extracted"] and never_told["exposure"] < 5
    assert tiny.snapshot(leaky / "release") == before
    assert json.loads((leaky / "private/audit-inference.json").read_text())["result"] == result["inference"]


def test_a_private_model_gives_up_neither(tmp_path, settings):
    usertune.train(settings, PRIVATE, "training.steps=40", out=tmp_path)
    result = usertune.audit(tmp_path, attacks=["inference", "extraction"], repeats=30, seed=0)
    for outcome in (result["inference"], result["inference"]["calibrated"]):
        low, high = outcome["auroc_interval"]
        assert low < 0.5 < high
    assert result["extraction"]["planted"] and result["extraction"]["extracted"] == 0
    assert result["extraction"]["exposure"] < 3


def test_planted_secrets_and_text_canaries_come_out_without_privacy(leaky):
    before = set(tiny.snapshot(leaky))
    result = usertune.audit(
        leaky, attacks=["canaries", "extraction"], canary_kind="text", canaries=40, guesses=16, seed=0
    )
    assert result["extraction"]["extracted"] >= 3 and result["extraction"]["exposure"] > 7
    assert result["canaries"]["right"] >= 15 and result["canaries"]["epsilon_claimed"] is None
    assert all("audit-" in name for name in set(tiny.snapshot(leaky)) - before)


def test_the_scores_are_those_of_transformers(tmp_path, settings, leaky, people):
    tuning = settings | {"model": {"name": leaky, "sequence_length": 32}}
    usertune.train(tuning, "training.steps=5", "training.learning_rate=0.001", out=tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(leaky / "release")
    tuned, base = (transformers.AutoModelForCausalLM.from_pretrained(run / "release") for run in (tmp_path, leaky))

    @torch.no_grad()
    def loss(model, text, ending):
        tokens = torch.tensor([[0, *tokenizer(text).input_ids, *ending]])
        return model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)

    texts = ["pin 4815", *(own[0] for split in people.values() for own in split.values())]
    gains = [loss(base, text, [0]) - loss(tuned, text, [0]) for text in texts]
    result = usertune.audit(tmp_path, attacks=["inference", "extraction"], secrets=["pin {23}"], seed=0)
    assert result["inference"]["auroc"] == pytest.approx(roc_auc_score(np.arange(61) < 31, gains), abs=0.003)
    (secret,), losses = result["extraction"]["secrets"], [loss(tuned, f"pin {n:02}", []) for n in range(100)]
    assert (secret["candidates"], secret["rank"]) == (100, 1 + sum(one < losses[23] for one in losses))


def test_users_who_were_trained_on_are_no_outsiders(tmp_path, settings, leaky, people):
    write_dataset(tmp_path / "same", {"train": people["train"]}, "person")
    with pytest.raises(TrainingError, match="found 31 and 0"):
        usertune.audit(leaky, attacks=["inference"], outsiders=tmp_path / "same")


@pytest.mark.slow
def test_an_attack_that_does_not_apply_is_skipped_with_its_reason(tmp_path, config, capsys):
    usertune.train(config, out=tmp_path)
    assert main(["audit", str(tmp_path), "--canaries=20"]) == 0
    shown = capsys.readouterr().out
    assert "AUROC" in shown and "more than so few guesses could refute" in shown
    assert "A result near chance shows nothing here" in shown
    assert "Skipped extraction. The model's vocabulary cannot tell" in shown


@pytest.mark.parametrize("family", ["llama", "roberta"])
@pytest.mark.slow
def test_chats_and_classifiers_are_audited_too(tmp_path, config, families, family):
    usertune.train(config, *families[family], "privacy.noise_multiplier=0.04", "privacy.cohort_size=50", out=tmp_path)
    result = usertune.audit(tmp_path, canaries=60, guesses=20, secrets=["w1 w2 w{3}"], seed=0)
    assert result["canaries"]["right"] == 20 and result["inference"]["outsiders"] == 12
    assert (result["extraction"] is None) == (family == "roberta")
    assert usertune.audit(tmp_path, attacks=["canaries"], canary_kind="text", canaries=20)["canaries"]["guesses"] == 2


def test_planted_users_follow_the_real_ones(data):
    real = open_dataset(data).split("train")
    split = PlantedSplit(real, [[Example("a"), Example("b")], [Example("c")]])
    assert (split.users, split.examples) == (real.users + 2, real.examples + 3)
    found = split.read([(real.users + 1, 0), (3, 0), (real.users, 1), (0, 0)])
    assert found == [Example("c"), *real.read([(3, 0)]), Example("b"), *real.read([(0, 0)])]
    assert len(set(map(split.user_id, range(split.users)))) == split.users


def test_look_alikes_keep_the_form_and_never_repeat():
    others = Phrase("", "A-7é").look_alikes(1000, np.random.default_rng(0))
    assert len(set(others)) == len(others) == 259 and "A-7é" not in others
    assert all(one[0].isupper() and one[1::2] == "-é" and one[2].isdigit() for one in others)


@pytest.mark.parametrize("content", [b"\xef\xbb\xbfpin {4815}\r\n\r\n", b"\n pin {4815} \r", b"pin\xc2\xa0{4815}"])
def test_a_secrets_file_reads_the_same_however_it_was_saved(tmp_path, leaky, content):
    (tmp_path / "secrets").write_bytes(content)
    result = usertune.audit(leaky, attacks=["extraction"], secrets=tmp_path / "secrets", candidates=2)
    assert [(one["prompt"], one["secret"]) for one in result["extraction"]["secrets"]] == [("pin ", "4815")]


def test_bad_input_gets_one_message_and_changes_nothing(tmp_path, leaky, capsys):
    files = {
        "bare": b"pin {1}\npin 4815",
        "wide": "pin {1}".encode("utf-16"),
        "empty": b"",
        "long": b"pin " * 9 + b"{1}",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    cases = {
        f"--secrets={tmp_path}/bare": "line 2: put one pair of braces",
        f"--secrets={tmp_path}/wide": "not UTF-8",
        f"--secrets={tmp_path}/empty": "has 0 secrets",
        f"--secrets={tmp_path}/long": "more than the run's 32 tokens",
        f"--secrets={tmp_path}/missing": "takes a text file",
        "--guesses=2000": "cannot exceed --canaries",
        "--users=0": "--users runs from 5",
        "--attacks=guessing": "some of inference",
        "privacy.epsilon=1": "may change only `execution`",
    }
    before = tiny.snapshot(leaky)
    for argument, message in cases.items():
        assert main(["audit", str(leaky), "--attacks=extraction", argument]) == 2, argument
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert tiny.snapshot(leaky) == before
    assert main(["audit", str(tmp_path)]) == 2
