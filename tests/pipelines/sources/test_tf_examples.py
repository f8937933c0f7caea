"""The `tfds` and `grouper` sources, on files that TFDS and Dataset Grouper write during the test."""

import gzip
import random
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.wire import tfrecord
from pipelines.formats.tfrecords import parse_example, read_records
from pipelines.prepare import prepare

NOTES = {
    split: [
        {
            "author": {"id": n % 5, "name": f" User{n % 5}" if n % 2 else f"user{n % 5}"},
            "text": f"{split} note {n} é",
            "lines": [f"first {n}", "second"],
            "url": f"https://{'www' if n % 2 else 'blog'}.site{n % 5}.co.uk/{n}",
            "written": f"2020-01-{n + 1:02d}",
        }
        for n in range(count)
    ]
    for split, count in {"train": 20, "test": 6}.items()
}


def by_author(*splits):
    notes = [note for split in splits for note in NOTES[split]]
    return sorted(sorted(note["text"] for note in notes if note["author"]["id"] == id) for id in range(5))


def grouped(results):
    return sorted(sorted(r.text for r in results if r.user == user) for user in {r.user for r in results})


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_GCE_CHECK", "true")
        import numpy as np
        import tensorflow_datasets as tfds

        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

        class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            pkg_dir_path = tmp_path_factory.mktemp("code")

            def _info(self):
                text = tfds.features.Text
                features = {"author": {"id": np.int64, "name": text()}, "lines": tfds.features.Sequence(text())}
                features |= {name: text() for name in ("text", "url", "written")}
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, downloads):
                return {split: self._generate_examples(split) for split in NOTES}

            def _generate_examples(self, split):
                yield from enumerate(NOTES[split])

        def prepared(file_format):
            builder = Notes(data_dir=tmp_path_factory.mktemp(file_format), file_format=file_format)
            config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
            builder.download_and_prepare(download_config=config)
            return builder

        yield prepared


@pytest.fixture(scope="module")
def builder(build):
    return build("tfrecord")


@pytest.fixture(scope="module")
def groups(builder, tmp_path_factory):
    import apache_beam as beam
    import dataset_grouper
    import tensorflow_datasets as tfds
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    folder, stored = tmp_path_factory.mktemp("groups"), tfds.builder_from_directory(builder.data_dir)
    for split in NOTES:
        write = dataset_grouper.tfds_to_tfrecords(
            stored, split, f"{folder}/{split}.tfrecord", lambda note: b"%d" % int(note["author"]["id"]), num_shards=2
        )
        with beam.Pipeline(FnApiRunner()) as pipeline:
            write(pipeline)
    return folder


@pytest.mark.parametrize("key", ["author/id", "author.id", "Author/Name"])
def test_a_tfds_dataset_is_keyed_by_a_feature(builder, read, key):
    assert grouped(read("tfds", builder.data_dir, user_field=key)) == by_author("train", "test")


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_the_other_file_formats_of_tfds_read_the_same(build, read, save, file_format):
    folder = UPath(build(file_format).data_dir)
    assert grouped(read("tfds", folder, user_field="author/id")) == by_author("train", "test")
    shard = min(folder.glob("*train*"))
    with pytest.raises(DataError, match="truncated, damaged"):
        read("tfds", save(shard.name, shard.read_bytes()[:200]), user_field="author/id")


def test_domains_dates_splits_and_sequences(builder, read):
    options = {"user_field": "url", "by_domain": True, "date_field": "written", "keep_splits": True}
    results = read("tfds", builder.data_dir, text_field="lines", **options)
    assert sorted((r.split, r.user, r.url, r.date, r.text) for r in results) == sorted(
        (split, f"site{n % 5}.co.uk", note["url"], datetime(2020, 1, n + 1, tzinfo=UTC), f"first {n}\n\nsecond")
        for split, notes in NOTES.items()
        for n, note in enumerate(notes)
    )


def test_a_wrong_feature_is_refused_with_those_that_exist(builder, groups, read):
    for source, folder in [("tfds", builder.data_dir), ("grouper", groups)]:
        with pytest.raises(DataError, match=r"no field 'owner'.*'author/id'.*--user-field"):
            read(source, folder, user_field="owner")


def test_each_source_points_to_the_other(builder, groups, read):
    with pytest.raises(DataError, match="Use the source grouper"):
        read("tfds", groups)
    with pytest.raises(DataError, match="Use the source tfds"):
        read("grouper", builder.data_dir, user_field="author/id")


def test_groups_with_a_named_key_give_the_dataset_that_their_origin_does(builder, groups, tmp_path):
    direct = prepare("tfds", builder.data_dir, tmp_path / "direct", user_field="author/id")
    regrouped = prepare("grouper", groups, tmp_path / "regrouped", user_field="author/id")
    assert (regrouped["fingerprint"], regrouped["read"], regrouped["users"]) == (direct["fingerprint"], 26, 5)


def test_a_feature_that_would_split_a_group_is_refused(groups, read):
    with pytest.raises(DataError, match="4 owners within one group"):
        read("grouper", groups / "train*", user_field="url")
    assert grouped(read("grouper", groups, user_field="url", by_domain=True)) == by_author("train", "test")


def test_without_a_key_a_group_is_known_by_its_content_and_never_its_position(groups, read, save):
    import tensorflow as tf

    results = read("grouper", groups / "train*")
    assert grouped(results) == by_author("train")
    records = [data for file in sorted(groups.glob("train*")) for _, data in read_records(UPath(file))]
    moved = []
    for data in reversed(records[1:]):
        group = tf.train.SequenceExample.FromString(data)
        group.feature_lists.feature_list["serialized_bytes"].feature.reverse()
        moved.append(tfrecord(group.SerializeToString()))
    again = read("grouper", save("moved-00000-of-00001", b"".join(moved)))
    assert len(again) == 16
    assert set(again) < set(results)


def test_separate_runs_without_a_key_are_not_pooled(groups, read, tmp_path):
    with pytest.raises(DataError, match="separate runs"):
        read("grouper", groups)
    kept = read("grouper", groups, keep_splits=True)
    assert all(result.text.startswith(result.split) for result in kept)
    shutil.copytree(groups, tmp_path / "second")
    with pytest.raises(DataError, match="separate runs"):
        read("grouper", groups, tmp_path / "second", keep_splits=True)


def test_groups_without_keys_cannot_honour_an_erasure_and_say_so(groups, save, tmp_path):
    with pytest.raises(DataError, match="needs --user-field"):
        prepare("grouper", groups / "train*", tmp_path / "out", exclude_users=save("gone.txt", "3\n"))


def example(**features):
    import tensorflow as tf

    message = tf.train.Example()
    for name, values in features.items():
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(values[0])]
        getattr(message.features.feature[name], kind).value.extend(values)
    return message.SerializeToString()


def test_features_parse_as_tensorflow_wrote_them():
    rng = random.Random(0)
    makers = [lambda: rng.randbytes(rng.choice([0, 3, 300])), lambda: rng.randint(-(2**63), 2**63 - 1), lambda: 0.5]
    for _ in range(100):
        features = {f"é{n}": [make() for _ in range(rng.randint(1, 3))] for n, make in enumerate(rng.sample(makers, 3))}
        assert parse_example(example(**features)) == features


def test_an_id_is_one_user_whatever_its_type_and_bad_examples_are_counted(read, save):
    owners = [[17], [b" 17"], [17.0], [17, 17], [b"NULL"], [1, 2]]
    records = [example(user=owner, text=[b"x"]) for owner in owners]
    records += [example(text=[b"x"]), example(user=[1], text=[b"\xff"]), example(user=[1], text=[5]), b"\xff"]
    results = read("tfds", save("a.tfrecord.gz", gzip.compress(b"".join(map(tfrecord, records)))))
    assert [result[0] for result in results] == ["17"] * 4 + ["no_owner", "malformed", "no_owner"] + ["malformed"] * 3


def test_a_date_that_reads_both_ways_needs_its_order(read, save):
    file = save("a.tfrecord", tfrecord(example(user=[1], text=[b"x"], day=[b"01/02/2024"])))
    with pytest.raises(DataError, match=r"record 1: .*--date-order"):
        read("tfds", file, date_field="day")
    assert read("tfds", file, date_field="day", date_order="day-first")[0].date == datetime(2024, 2, 1, tzinfo=UTC)


def test_an_id_that_a_float_has_rounded_is_refused(read, save):
    with pytest.raises(DataError, match=r"record 1: .*lost digits"):
        read("tfds", save("a.tfrecord", tfrecord(example(user=[123456789.0], text=[b"x"]))))


def test_a_file_cut_or_changed_anywhere_is_refused(save):
    whole = tfrecord(b"payload")
    damaged = [whole[:size] for size in range(1, len(whole))]
    damaged += [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in range(len(whole))]
    for data in damaged:
        with pytest.raises(DataError, match=r"record 2: the file is (truncated|damaged)"):
            list(read_records(UPath(save("a.tfrecord", whole + data))))
    with pytest.raises(DataError, match="over the limit"):
        list(read_records(UPath(save("a.tfrecord", whole)), limit=6))


def test_reading_needs_no_tensorflow():
    code = "import sys, pipelines.sources.grouper, pipelines.sources.tff, pipelines.sources.tfds as source\n"
    code += "assert source.parse_example(b'') == {} and 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
