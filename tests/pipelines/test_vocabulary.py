import random
import string

import pytest
from tokenizers import Tokenizer

from pipelines.dataset import DataError
from pipelines.dataset.writer import write_corpus, write_dataset
from pipelines.vocabulary import fit_vocabulary


@pytest.fixture
def corpus(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeéñ", k=rng.randint(2, 7))) for _ in range(400)]
    train = [f"The order 2024 of the café. {' '.join(rng.sample(words, 8))}" for _ in range(200)]
    write_corpus(tmp_path / "corpus", {"train": train, "test": ["heldout"] * 1000})
    return tmp_path / "corpus"


def test_the_vocabulary_is_cased_splits_digits_and_covers_ascii(corpus, tmp_path):
    result = fit_vocabulary(corpus, tmp_path / "vocab", 300)
    tokenizer = Tokenizer.from_file(str(tmp_path / "vocab" / "tokenizer.json"))
    listed = (tmp_path / "vocab" / "vocab.txt").read_text().splitlines()
    assert result["size"] == tokenizer.get_vocab_size() == 300
    assert listed == [tokenizer.id_to_token(number) for number in range(300)]
    assert listed[:4] == ["[PAD]", "[UNK]", "[BOS]", "[EOS]"]
    assert "heldout" not in listed
    assert tokenizer.encode("The café the 2024").tokens == ["The", "café", "the", "2", "0", "2", "4"]
    assert "[UNK]" not in tokenizer.encode(string.printable + string.ascii_letters[::-1]).tokens
    assert tokenizer.decode(tokenizer.encode("The Quizzical order.").ids) == "The Quizzical order."


def test_transformers_loads_it(corpus, tmp_path):
    from transformers import AutoTokenizer

    fit_vocabulary(corpus, tmp_path / "vocab", 300)
    loaded = AutoTokenizer.from_pretrained(tmp_path / "vocab")
    ours = Tokenizer.from_file(str(tmp_path / "vocab" / "tokenizer.json"))
    assert [loaded.pad_token_id, loaded.unk_token_id, loaded.bos_token_id, loaded.eos_token_id] == [0, 1, 2, 3]
    assert loaded.encode("The Order 17, café!") == ours.encode("The Order 17, café!").ids


def test_fitting_again_gives_the_same_files_and_never_replaces_others(corpus, tmp_path):
    for name in ("a", "a", "b", "c"):
        fit_vocabulary(corpus, tmp_path / name, 600)
    with pytest.raises(DataError, match="another vocabulary"):
        fit_vocabulary(corpus, tmp_path / "a", 300)
    with pytest.raises(DataError, match="something else"):
        fit_vocabulary(corpus, corpus, 300)
    assert len({(tmp_path / name / "tokenizer.json").read_bytes() for name in "abc"}) == 1


def test_users_text_is_refused(tmp_path):
    write_dataset(tmp_path / "data", {"train": {"ann": ["my secret"]}}, "person")
    with pytest.raises(DataError, match="users' text"):
        fit_vocabulary(tmp_path / "data", tmp_path / "vocab", 300)
    assert not (tmp_path / "vocab").exists()


def test_the_smallest_size_is_met_and_a_smaller_one_refused(corpus, tmp_path):
    assert fit_vocabulary(corpus, tmp_path / "vocab", 150)["size"] == 150
    with pytest.raises(DataError, match="--size"):
        fit_vocabulary(corpus, tmp_path / "less", 149)


def test_a_large_corpus_gives_its_first_documents_however_it_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.vocabulary.MAX_DOCUMENTS", 50)
    monkeypatch.setattr("pipelines.vocabulary._DOCUMENTS_PER_BATCH", 7)
    texts = ["early"] * 49 + ["fiftieth nin\u0303o"] + ["late"] * 50
    for shards in (1, 3):
        write_corpus(tmp_path / f"corpus{shards}", {"train": texts}, shards=shards)
    unread = tmp_path / "corpus3/train.index-00002-of-00003"
    unread.write_bytes(bytes(unread.stat().st_size))
    for shards in (1, 3):
        assert fit_vocabulary(tmp_path / f"corpus{shards}", tmp_path / str(shards), 300)["documents"] == 50
    one, three = ((tmp_path / name / "vocab.txt").read_text().splitlines() for name in "13")
    assert one == three
    assert {"early", "fiftieth", "niño"} <= set(one)
    assert "late" not in one


def test_a_damaged_corpus_is_refused(corpus, tmp_path):
    shard = corpus / "train.tfrecord-00000-of-00001"
    shard.write_bytes(shard.read_bytes().replace(b"order", b"odour"))
    with pytest.raises(DataError, match="does not match its index"):
        fit_vocabulary(corpus, tmp_path / "vocab", 300)
    assert not (tmp_path / "vocab").exists()


def test_a_cut_off_write_is_completed(corpus, tmp_path):
    fit_vocabulary(corpus, tmp_path / "vocab", 300)
    file = tmp_path / "vocab/tokenizer.json"
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    fit_vocabulary(corpus, tmp_path / "vocab", 300)
    assert file.read_bytes() == whole
