"""Only the part of a long record around its window is tokenized, and the window is a true part of the record."""

import random

import numpy as np
import pytest
from upath import UPath

import usertune
from pipelines.dataset import Example, Message
from pipelines.dataset.writer import write_corpus
from tests import tiny
from trainer.data.tasks import ChatTask, TextTask, pick_first
from trainer.models.tokenizer import Tokenizer

LENGTH = 16
# About 400,000 characters, in which each word is the one after the last.
LONG = tiny.sentence(random.Random(0), 110_000)


@pytest.fixture(scope="module")
def tokenizer(families):
    return Tokenizer(UPath(families["llama"][0].removeprefix("model.name=")))


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths = []
    for name in [name for name in vars(Tokenizer) if name.startswith("encode")]:

        def record(self, texts, encode=getattr(Tokenizer, name)):  # noqa: B008
            lengths.extend(map(len, texts))
            return encode(self, texts)

        monkeypatch.setattr(Tokenizer, name, record)
    return lengths


@pytest.mark.parametrize(
    ("family", "selection"),
    [("gpt2", "random"), ("gpt2", "longest"), ("gpt2", "random_chunk"), ("llama", "random"), ("roberta", "random")],
)
def test_training_and_scoring_never_tokenize_a_long_record_whole(
    tmp_path, config, families, tokenized, family, selection
):
    people = tiny.people(11) | {"novelist": [LONG]}
    data = tiny.write_users(tmp_path / "data", people, form=tiny.for_every_task)
    usertune.train(config, *families[family], f"data={data}", f"privacy.selection={selection}", out=tmp_path / "run")
    usertune.evaluate(tmp_path / "run", split="train")
    assert 8_000 < max(tokenized) < 17_000


def test_pretraining_tokenizes_a_huge_document_in_pieces(tmp_path, config, tokenized):
    write_corpus(tmp_path / "corpus", {"train": [" ".join([LONG] * 3)]})
    usertune.train(config, f"data={tmp_path / 'corpus'}", "privacy={method: none, batch_size: 1}", out=tmp_path / "run")
    assert 500_000 < max(tokenized) <= 2**20


def test_windows_come_from_all_over_a_long_text_and_mark_only_its_true_ends(tokenizer):
    task, rng = TextTask(tokenizer, LENGTH), random.Random(0)
    thirds = Example(" ".join(["w1"] * 30_000 + ["w2"] * 30_000 + ["w3"] * 30_000))
    windows = task.windows([thirds] * 150, [rng.randrange] * 150)
    assert all(window.input_count == LENGTH for window in windows)
    assert all(35 < sum(window.tokens[8] == word for window in windows) < 65 for word in (1, 2, 3))

    whole = tokenizer.encode([LONG])[0]
    first, last = task.windows([Example(LONG)] * 2, [pick_first, lambda count: count - 1])
    assert np.array_equal(first.tokens, whole[: LENGTH + 1]) and np.array_equal(last.tokens, whole[-LENGTH - 1 :])
    for second_pick in (pick_first, lambda count: count - 1):
        picks = iter([lambda _: 3, second_pick])
        (inner,) = task.windows([Example(LONG)], [lambda count, picks=picks: next(picks)(count)])
        assert not {tokenizer.begin, tokenizer.end} & set(inner.tokens.tolist())


@pytest.mark.parametrize("seed", range(3))
def test_a_long_chats_window_is_the_one_that_the_whole_chat_gives(tokenizer, seed):
    task, rng = ChatTask(tokenizer, LENGTH), random.Random(seed)
    roles = ["user", "assistant"] * 20
    chat = Example("-", messages=tuple(Message(role, tiny.sentence(rng, rng.choice([1, 3, 5000]))) for role in roles))
    (whole,) = task.encode([chat])
    for response in range(20):
        expected = task.window(whole, lambda _, response=response: response)
        (window,) = task.windows([chat], [lambda _, response=response: response])
        assert np.array_equal(window.tokens, expected.tokens) and np.array_equal(window.in_loss, expected.in_loss)
    assert task.token_counts([chat]) == [pytest.approx(len(whole), rel=0.3)]
