"""TensorFlow and Dataset Grouper read what we write, and we read what TensorFlow serializes."""

import random
from xml.sax.saxutils import quoteattr

import pytest

from pipelines.dataset.example import decode_example, encode_example
from pipelines.dataset.writer import write_corpus
from pipelines.prepare import prepare


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def grouper_texts(folder, split):
    """Each user's texts, as Dataset Grouper reads them."""
    import tensorflow_datasets as tfds
    from dataset_grouper import PartitionedDataset

    features = tfds.features.FeatureConnector.from_config(str(folder))
    dataset = PartitionedDataset(f"{folder}/{split}.tfrecord-*", features)
    groups = dataset.build_group_stream(shuffle_files=False, num_parallel_reads=1)
    batches = groups.flat_map(lambda group: group.batch(10_000))
    return [[text.decode() for text in batch["text"]] for batch in batches.as_numpy_iterator()]


def test_dataset_grouper_reads_a_generated_dump(save, tmp_path, contents):
    rng = random.Random(0)
    texts = [(rng.randrange(1, 60), f"é{n}🙂" + "x" * rng.choice([0, 110, 17_000])) for n in range(200)]
    rows = "".join(f'<row UserId="{user}" Text={quoteattr(text)} />' for user, text in texts)
    path = save("Comments.xml", f"<comments>{rows}</comments>")
    prepare("stackexchange", path, tmp_path / "out", shard_bytes=200_000, validation_share=0, test_share=0)
    found = grouper_texts(tmp_path / "out", "train")
    assert found == list(contents(tmp_path / "out")["train"].values())
    by_user = [sorted(text for owner, text in texts if owner == user) for user in dict(texts)]
    assert sorted(map(sorted, found)) == sorted(by_user)


@pytest.mark.slow
def test_real_stack_exchange(real_data, tmp_path, contents):
    result = prepare("stackexchange", real_data / "stackexchange", tmp_path / "out")
    dropped = result["dropped"]
    assert (result["read"], result["users"]) == (66_494, 9_710)
    assert (dropped["no_owner"], dropped["bot"], dropped["empty"]) == (1_448, 537, 177)
    assert "meta site" in result["not_covered"][0]
    for split, users in contents(tmp_path / "out").items():
        assert grouper_texts(tmp_path / "out", split) == list(users.values())


def test_a_public_corpus_is_a_plain_file_of_examples(tf, tmp_path):
    write_corpus(tmp_path, {"train": ["one", "twö"]})
    records = tf.data.TFRecordDataset(str(tmp_path / "train.tfrecord-00000-of-00001")).as_numpy_iterator()
    texts = [tf.train.Example.FromString(record).features.feature["text"].bytes_list.value for record in records]
    assert texts == [[b"one"], ["twö".encode()]]


def test_examples_serialize_as_tensorflow_does_and_may_gain_features(tf):
    for size in [*range(140), *range(16_360, 16_390), 2_100_000]:
        example = tf.train.Example()
        example.features.feature["text"].bytes_list.value.append(b"x" * size)
        assert encode_example("x" * size) == example.SerializeToString()
        assert decode_example(example.SerializeToString()).text == "x" * size
        example.features.feature["score"].int64_list.value.append(size)
        example.features.feature["text_url"].bytes_list.value.extend([b"a", b"b"])
        example.features.feature["context"].bytes_list.value.append(b"text" * 50)
        assert decode_example(example.SerializeToString()).text == "x" * size
