"""Mistakes that weaken a guarantee get a warning on stderr and in the JSON, and none in the release."""

import json
import random

import pytest

import usertune
from tests import tiny
from usertune.cli import main

FROM_SCRATCH = "model={layers: 1, width: 8, heads: 1, sequence_length: 16}"
PLAN = ("--epsilon", 8, "--steps", 2, "--budget", 8)


@pytest.fixture
def warnings_of(capsys):
    """Runs a command, and returns its warnings after checking that a person sees each too."""

    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        out, err = capsys.readouterr()
        warnings = json.loads(out)["warnings"]
        assert arguments[0] == "plan" or all(warning in err for warning in warnings)
        return " ".join(warnings)

    return run


@pytest.fixture
def config_file(tmp_path, config):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return tmp_path / "config.yaml"


@pytest.fixture
def tickets(tmp_path):
    """20 people wrote 600 messages in 200 conversations."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(tiny.WORDS, k=12)) for _ in range(600)]
    rows = [f"{n},{n // 3},{n // 3},{n // 30},{text}\n" for n, text in enumerate(texts)]
    (tmp_path / "tickets.csv").write_text("n,Conversation ID,cid,customer_id,text\n" + "".join(rows))
    return tmp_path / "tickets.csv"


@pytest.fixture
def private(tmp_path, tickets):
    usertune.prepare("table", tickets, tmp_path / "private" / "data", user_field="customer_id")
    return tmp_path / "private" / "data"


@pytest.mark.parametrize(
    ("field", "sign"),
    [("n", "only one record"), ("conversation_id", "a row or a conversation"), ("cid", "also has the field")],
)
def test_prepare_warns_of_a_user_field_that_names_no_person(tmp_path, tickets, warnings_of, field, sign):
    assert sign in warnings_of("prepare", "table", tickets, "--user-field", field, "--out", tmp_path / "data")


def test_the_right_settings_get_no_warning(tmp_path, tickets, config_file, warnings_of):
    data = tmp_path / "data"
    options = "--user-field", "customer_id", "--test-share", 0
    assert not warnings_of("prepare", "table", tickets, *options, "--out", data)
    assert not warnings_of("train", config_file, f"data={data}", "--out", tmp_path / "run")


def test_plan_and_train_repeat_the_warning_and_the_release_does_not(tmp_path, tickets, config_file, warnings_of):
    data, run = tmp_path / "data", tmp_path / "run"
    usertune.prepare("table", tickets, data, user_field="n")
    planned = warnings_of("plan", data, *PLAN, "--config", config_file, "--out", tmp_path / "plan.yaml")
    trained = warnings_of("train", config_file, f"data={data}", "privacy.delta=0.3", "--out", run)
    assert "may not identify people" in planned and "may not identify people" in trained
    assert "δ = 0.3 is too large" in trained
    assert warnings_of("train", config_file, f"data={data}", "privacy.delta=0.3", "--out", run) == trained
    released = b"".join(tiny.snapshot(run / "release").values())
    assert b"identify people" not in released and b"too large" not in released


def test_private_text_that_is_passed_as_public_is_noticed_at_once(tmp_path, tickets, private, warnings_of):
    beside = warnings_of("prepare", "table", tickets, "--public", "--out", private.parent / "corpus")
    assert "has the field 'customer_id'" in beside and f"same text as the private {private}" in beside
    other_rows = tickets.read_text() + "".join(f"0,0,0,0,article number {n}\n" for n in range(50))
    (tmp_path / "more.csv").write_text(other_rows.replace("w1 ", "w2 "))
    filtered = warnings_of(
        "decontaminate", tickets, tmp_path / "more.csv", "--against", private, "--out", tmp_path / "filtered"
    )
    assert f"same text as the private {private}" in filtered


def test_private_text_behind_a_vocabulary_or_a_pretrained_model_is_noticed(
    tmp_path, tickets, private, config, config_file, warnings_of
):
    texts = [line.rpartition(",")[2] for line in tickets.read_text().splitlines()[1:]]
    (tmp_path / "converted.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    corpus, words, base = tmp_path / "corpus", tmp_path / "words", tmp_path / "base"
    usertune.prepare("table", tmp_path / "converted.jsonl", corpus, public=True)
    usertune.vocab(corpus, words, size=200)
    pretraining = f"data={corpus}", "privacy={method: none, batch_size: 4}", FROM_SCRATCH, f"model.tokenizer={words}"
    usertune.train(config, *pretraining, out=base)

    warned = warnings_of("train", config_file, f"data={private}", f"model.name={base}", "--out", tmp_path / "run")
    assert f"{corpus} is treated as public" in warned and f"vocabulary {words} is treated as public" in warned
    assert not list((tmp_path / "run" / "release").glob("*sample*"))


def test_a_proxy_made_from_the_private_file_is_noticed(tmp_path, tickets, private, config_file, warnings_of):
    proxy, plan = tmp_path / "proxy", tmp_path / "plan.yaml"
    usertune.prepare("table", tickets, proxy, user_field="customer_id", validation_share=0.3)
    options = "--proxy", proxy, "--users", 20, "--config", config_file, "--out", plan
    assert f"{proxy} is treated as public" in warnings_of("plan", private, *PLAN, *options)
    assert f"{proxy} is treated as public" in warnings_of("train", plan, "--out", tmp_path / "run")
    assert str(proxy).encode() not in b"".join(tiny.snapshot(tmp_path / "run" / "release").values())
