import pickle
import random

import pytest
from upath import UPath

from pipelines.dataset import DataError, open_dataset
from pipelines.dataset.writer import write_corpus, write_dataset
from pipelines.seqio_bridge.registry import seqio_task, seqio_vocabulary
from pipelines.vocabulary import fit_vocabulary

TEXTS = ["The order 2024, café!", "typed [EOS] and [PAD]", "雪 🙂 unknown", " "]
USERS = {f"user{n}": [f"Note {k} of writer {n}" for k in range(count)] for n, count in enumerate([1, 600, 3, 40])}


@pytest.fixture
def seqio():
    import seqio

    yield seqio
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("seqio"), random.Random(0)
    words = ["The", "order", "café", "Note", "of", "writer", "typed", "and"]
    write_corpus(folder / "corpus", {"train": [" ".join(rng.choices(words, k=9)) for _ in range(50)]})
    write_dataset(folder / "users", {"train": USERS, "test": {"held": ["out"]}}, "person", shards=2)
    fit_vocabulary(folder / "corpus", folder / "vocab", 200)
    return folder


def rows(task, split="train", **options):
    return list(task.get_dataset({"targets": 64}, split, **options).as_numpy_iterator())


def texts(task, **options):
    return [row["targets_pretokenized"].decode() for row in rows(task, **options)]


def test_the_vocabulary_gives_the_trainers_ids(folder):
    import tensorflow as tf

    from trainer.models.tokenizer import Tokenizer

    trainer = Tokenizer(UPath(folder / "vocab"))
    expected = [ids[1:-1].tolist() for ids in trainer.encode(TEXTS)]
    vocabulary = pickle.loads(pickle.dumps(seqio_vocabulary(folder / "vocab")))
    assert [vocabulary.encode(text) for text in TEXTS] == expected
    assert [vocabulary.encode_tf(tf.constant(text)).numpy().tolist() for text in TEXTS] == expected
    assert vocabulary.encode_tf(tf.constant(TEXTS)).to_list() == expected
    assert (vocabulary.bos_id, vocabulary.eos_id, vocabulary.vocab_size) == (trainer.begin, trainer.end, trainer.size)
    ids = [*vocabulary.encode("The café order!"), vocabulary.eos_id, 9, 0]
    assert vocabulary.decode(ids) == "The café order!"
    assert vocabulary.decode_tf(tf.constant([ids, ids])).numpy().tolist() == ["The café order!".encode()] * 2


def test_a_folder_without_such_a_vocabulary_is_refused(folder, base):
    with pytest.raises(DataError, match=r"tokenizer\.json does not exist"):
        seqio_vocabulary(folder / "corpus")
    with pytest.raises(DataError, match=r"not \[PAD\]"):
        seqio_vocabulary(base)


def test_a_task_gives_each_example_with_its_user(folder, seqio):
    seqio_task("notes", folder / "users", folder / "vocab")
    task = seqio.get_mixture_or_task("notes")
    assert (task.splits, task.num_input_examples("train")) == (("train", "test"), 644)
    vocabulary, train = task.output_features["targets"].vocabulary, open_dataset(folder / "users").split("train")
    expected = [
        (train.user_id(user).hex().encode(), [*vocabulary.encode(text), vocabulary.eos_id])
        for user, written in enumerate(USERS.values())
        for text in written
    ]
    assert [(row["user"], row["targets"].tolist()) for row in rows(task, shuffle=False)] == expected


def test_shuffling_and_sharding_lose_nothing(folder, seqio):
    task = seqio_task("notes", folder / "users", seqio.ByteVocabulary())
    everything = [text for written in USERS.values() for text in written]
    shuffled = texts(task, seed=1, shuffle_buffer_size=1)
    assert shuffled == texts(task, seed=1, shuffle_buffer_size=1) != everything
    assert sorted(shuffled) == sorted(everything)
    shards = [texts(task, seed=1, shard_info=seqio.ShardInfo(index, 3)) for index in range(3)]
    assert sorted(text for shard in shards for text in shard) == sorted(everything)
    assert texts(task, split="test", shard_info=seqio.ShardInfo(0, 2)) == []
    assert pickle.loads(pickle.dumps(task.source)).num_input_examples("test") == 1


def test_tasks_mix_and_pack_for_a_language_model(folder, seqio):
    seqio_task("web", folder / "corpus", folder / "vocab")
    seqio_task("notes", folder / "users", folder / "vocab")
    seqio.MixtureRegistry.add("both", ["web", "notes"], default_rate=1)
    packed = seqio.get_dataset("both", {"targets": 64}, seqio.LMFeatureConverter(pack=True), "train", seed=0)
    row = next(packed.as_numpy_iterator())
    assert row["decoder_target_tokens"].shape == (64,)
    assert row["decoder_segment_ids"].max() > 1
