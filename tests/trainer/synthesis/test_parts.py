"""The parts of synthetic data: whole texts, embeddings, the choice among samples, and the data's files."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from upath import UPath

from pipelines.dataset import Example, Message
from tests import tiny
from trainer.config_file import load_config
from trainer.data.whole_text_task import WholeTextTask, turns_of
from trainer.errors import TrainingError
from trainer.inference.embedding import Embedder
from trainer.models.tokenizer import Tokenizer
from trainer.synthesis.data_file import read_data, write_data
from trainer.synthesis.resampling import Clusters, apportion, choose_samples


def test_a_text_follows_its_label_which_takes_no_loss_and_keeps_its_start_and_end(base):
    tokenizer = Tokenizer(UPath(base))
    task = WholeTextTask(tokenizer, 8, ["W1", "w2"])
    examples = [
        Example("w5 w6", label="w1"),
        Example("w7 " * 9000, label="W2"),
        Example("w5", label="w3"),
        Example("w5"),
    ]
    short, long, *unusable = task.windows(examples, [lambda count: count - 1] * 4)
    prompt = tokenizer.encode(["Label: W1\n"])[0][:-1].tolist()
    assert short.tokens.tolist() == [*prompt, *tokenizer.encode(["w5 w6"])[0][1:]] and short.tokens[-1] == tokenizer.end
    assert short.in_loss.tolist() == [False] * len(prompt) + [True] * 3
    assert long.tokens[:3].tolist() == task.prompts[1].tolist() and len(long) == 9 and tokenizer.end not in long.tokens
    assert unusable == [None, None]
    with pytest.raises(TrainingError, match="no room for text"):
        WholeTextTask(tokenizer, 3, ["w1", "w2"])


def test_a_transcript_gives_back_its_turns():
    turns = [Message("system", "Be kind."), Message("user", "Hi: there\n\nOrder: 7"), Message("assistant", "user: me?")]
    assert turns_of("\n\n".join(f"{role}: {content}" for role, content in turns)) == turns
    assert turns_of("Hello\nassistant:\nassistant: Yes") == [Message("user", "Hello"), Message("assistant", "Yes")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.labels=[a, b]", "set `kind: text`"),
        ("task={kind: chat, labels: [a, b]}", "`labels` needs"),
        ("task={kind: chat, conversations: true}", "needs `kind: text`"),
        ("task={kind: text, labels: [a, b]}", "random_chunk"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(config, override, message):
    with pytest.raises(TrainingError, match=message):
        load_config(config, [override, "privacy.selection=random_chunk"])


def test_embeddings_are_transformers_mean_outputs_whatever_else_is_in_the_batch(tmp_path, base):
    import torch
    import transformers

    folder = tiny.write_base(tmp_path, "bert")
    texts = [text for own in tiny.people(30).values() for text in own]
    embed, model = Embedder(str(folder), max_tokens=20), transformers.AutoModel.from_pretrained(folder)
    vectors = embed(texts)
    for number in range(0, len(texts), 9):
        (tokens,) = Tokenizer(UPath(folder)).encode([" ".join(texts[number].split()[:18])])
        mean = model(torch.tensor(tokens)[None]).last_hidden_state[0].mean(0).detach().numpy()
        np.testing.assert_allclose(vectors[number], mean / np.linalg.norm(mean), atol=1e-5)
        np.testing.assert_allclose(vectors[number], embed([texts[number]])[0], atol=1e-7)
    with pytest.raises(TrainingError, match="not a BERT"):
        Embedder(str(base))


@pytest.mark.parametrize("seed", range(20))
def test_apportioning_meets_the_total_within_the_limits_and_in_proportion(seed):
    rng = np.random.default_rng(seed)
    weights, limits = rng.normal(1, 2, 7), rng.integers(0, 40, 7)
    total = int(rng.integers(0, limits.sum() + 1))
    counts = apportion(total, weights, limits)
    assert counts.sum() == total and (counts >= 0).all() and (counts <= limits).all()
    if counts[weights <= 0].any():
        assert (counts == limits)[weights > 0].all()
    positive = np.maximum(weights, 0)
    assert np.abs(apportion(1000, weights) - 1000 * positive / positive.sum()).max() < 1


def test_clusters_give_by_their_votes_within_each_label_and_no_sample_twice():
    clusters = Clusters(np.zeros((5, 1)), np.array([0, 0, 0, 1, 1]), np.repeat(np.arange(5), [4, 20, 20, 10, 10]))
    is_kept = choose_samples(clusters, np.array([300, 100, -50, -5, -1]), [12, 6])
    assert np.bincount(clusters.of_samples_N[is_kept], minlength=5).tolist() == [4, 8, 0, 3, 3]


TEXTS = ['=HYPERLINK("x")', "@united late", "+1 agreed", "-", " =1+1", "-3", 'a, "b"\nc', "café\u2028二"]


@pytest.mark.parametrize("data_format", ["jsonl", "csv", "parquet"])
def test_other_tools_read_each_format_and_no_cell_is_a_formula(tmp_path, data_format):
    path, rows = UPath(tmp_path / f"data.{data_format}"), [{"text": text, "label": "-1"} for text in TEXTS]
    write_data(path, data_format, ["text", "label"], [rows[:3], [], rows[3:]])
    if data_format == "csv":
        expected = [{"text": "'" * (place < 5) + text, "label": "-1"} for place, text in enumerate(TEXTS)]
        with open(path, encoding="utf-8-sig", newline="") as file:
            assert list(csv.DictReader(file)) == list(read_data(path)) == expected
    elif data_format == "jsonl":
        assert list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) == list(read_data(path)) == rows
    else:
        assert pd.read_parquet(path.path).to_dict("records") == list(read_data(path)) == rows

    chats = [{"messages": [{"role": "user", "content": "=1"}]}]
    write_data(path, data_format, ["messages"], [chats])
    assert list(read_data(path)) == chats
