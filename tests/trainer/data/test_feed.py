import itertools
import threading

import numpy as np
import pytest
from upath import UPath

from pipelines.dataset import open_dataset
from tests import tiny
from trainer.config import ModelConfig
from trainer.data import feed, shuffling
from trainer.data.tasks import TextTask
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer
from trainer.privacy.sampling import Draw
from trainer.privacy.secret import Secret


@pytest.mark.parametrize(("window", "starts"), [("random", range(6)), ("start", [0])])
def test_a_long_example_gives_a_window(tmp_path, base, window, starts):
    text, tokenizer = " ".join(tiny.WORDS[:8]), Tokenizer(UPath(base))
    split = open_dataset(tiny.write_users(tmp_path / "data", {"one": [text]})).split("train")
    config = ModelConfig(name="any", sequence_length=4, window=window)
    units = [
        feed.read_units(split, [Draw(0, (0,))], TextTask(tokenizer, 4), config, Secret.from_seed(0), n)
        for n in range(80)
    ]
    whole = [tokenizer.begin, *range(8), tokenizer.end]
    assert {tuple(unit[0][0].tokens) for unit in units} == {tuple(whole[start : start + 5]) for start in starts}


def test_an_anchored_window_opens_with_the_begin_token_and_teaches_no_false_opening(tmp_path, base):
    text, tokenizer = " ".join(tiny.WORDS[:8]), Tokenizer(UPath(base))
    split = open_dataset(tiny.write_users(tmp_path / "data", {"one": [text]})).split("train")
    config = ModelConfig(name="any", sequence_length=4, window="anchored")
    found = set()
    for step in range(80):
        ((window,),) = feed.read_units(
            split, [Draw(0, (0,))], TextTask(tokenizer, 4), config, Secret.from_seed(0), step
        )
        assert window.tokens[0] == tokenizer.begin
        found.add((tuple(window.tokens[1:]), tuple(window.target_mask)))
    targets = [*range(8), tokenizer.end]
    assert found == {(tuple(targets[start : start + 4]), (start == 0, True, True, True)) for start in range(6)}


def test_anchoring_never_takes_the_only_target_of_a_window(base):
    window = TextTask(Tokenizer(UPath(base)), 4).anchored(EncodedExample.all_in_loss(np.array([3, 4])))
    assert window.tokens.tolist() == [3, 4] and window.target_mask.tolist() == [True]


def test_a_packed_corpus_loses_no_token_and_resumes_at_its_cursor(tmp_path, base):
    split, tokenizer = open_dataset(tiny.write_public(tmp_path / "data")).split("train"), Tokenizer(UPath(base))

    def batches(cursors, count, share=slice(None)):
        return list(itertools.islice(shuffling.packed_batches(split, tokenizer, 16, 0, cursors, share), count))

    def targets(batches, row):
        return np.concatenate([piece.tokens[1:] for batch in batches for piece in batch.units[row]]).tolist()

    whole = batches(np.zeros((3, 2), int), 50)
    order = [shuffling.shuffled(place, split.examples, 0) for place in range(4 * split.examples)]
    documents = tokenizer.encode([example.text for example in split.read_flat(order)])
    for row in range(3):
        assert targets(whole, row) == np.concatenate([tokens[1:] for tokens in documents[row::3]])[: 50 * 16].tolist()
        assert targets(batches(whole[19].cursors, 30, slice(row, None, 3)), 0) == targets(whole[20:], row)


def test_the_feed_runs_ahead_but_only_a_little():
    made, third_made = [], threading.Event()

    def items():
        for number in itertools.count():
            made.append(number)
            if number == 2:
                third_made.set()
            yield number

    prefetch = feed.prefetch(items(), 10)
    assert next(prefetch) == 0
    assert third_made.wait(30)
    assert made == [0, 1, 2]
    assert list(prefetch) == list(range(1, 10))
    assert made == list(range(10))


def test_a_reading_error_surfaces_at_its_step():
    prefetch = feed.prefetch((1 // number for number in (1, 0)), 2)
    assert next(prefetch) == 1
    with pytest.raises(ZeroDivisionError):
        next(prefetch)
