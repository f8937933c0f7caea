import json
import os
import random
import resource
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from upath import UPath

from pipelines.dataset import DataError, open_dataset, reader
from pipelines.dataset.shard import hash_user
from pipelines.dataset.writer import write_corpus, write_dataset

USERS = {"ann": ["first of ann", "second of ann"], "bob": ["only one of bob"]}
RECORDS, INDEX = "train.tfrecord-00000-of-00001", "train.index-00000-of-00001"


def random_users(seed, count):
    rng = random.Random(seed)
    sizes = [0, 1, 100, 113, 127, 128, 16_383, 16_384]  # around the varint boundaries
    return {
        f"user {n}": [
            "".join(rng.choices("ab \n\0é語🙂", k=3)) + "x" * rng.choice(sizes) for _ in range(rng.randint(1, 6))
        ]
        for n in range(count)
    }


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    return UPath(tmp_path / "data") if request.param == "local" else UPath(f"memory://{uuid.uuid4().hex}")


@pytest.mark.parametrize("seed", range(4))
def test_reads_what_was_written_in_the_order_asked(folder, seed):
    users = random_users(seed, 30)
    write_dataset(folder, {"train": users}, "person", shards=1 + 3 * seed)
    train = open_dataset(str(folder)).split("train")
    texts = list(users.values())
    assert train.examples_per_user.tolist() == [len(own) for own in texts]
    assert [train.user_id(n) for n in range(train.users)] == [hash_user(user) for user in users]
    pairs = [(user, n) for user, own in enumerate(texts) for n in range(len(own))]
    asked = random.Random(seed).choices(pairs, k=100)
    assert [example.text for example in train.read(asked)] == [texts[user][n] for user, n in asked]
    assert [example.text for example in train.read_flat(range(train.examples))] == [
        text for own in texts for text in own
    ]


def test_a_corpus_has_examples_and_no_users(folder):
    write_corpus(folder, {"train": ["a", "b", "c"], "test": ["d"]}, shards=2)
    dataset = open_dataset(str(folder))
    train = dataset.split("train")
    assert (dataset.public, dataset.unit, train.users, train.examples) == (True, None, 0, 3)
    assert [example.text for example in train.read_flat([2, 0])] == ["c", "a"]


def test_an_empty_split_is_valid(folder):
    write_dataset(folder, {"train": USERS}, "person")
    test = open_dataset(str(folder)).split("test")
    assert (test.users, test.examples, test.read([]), test.read_flat([])) == (0, 0, [], [])


@pytest.mark.parametrize("pair", [(0, 2), (1, -1), (2, 0), (-1, 0)])
def test_a_read_never_strays_into_another_user(tmp_path, pair):
    write_dataset(tmp_path, {"train": USERS}, "person")
    with pytest.raises(IndexError):
        open_dataset(tmp_path).split("train").read([pair])


def test_threads_share_a_split_with_more_shards_than_descriptors(tmp_path):
    write_dataset(tmp_path, {"train": {str(n): [f"text {n}"] for n in range(300)}}, "person", shards=300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, limits[1]))
    try:
        train = open_dataset(tmp_path).split("train")
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(train.read_flat, [range(300)] * 8))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [[e.text for e in result] for result in results] == [[f"text {n}" for n in range(300)]] * 8


def test_remote_reads_are_concurrent_and_fetch_only_what_is_asked(monkeypatch):
    path = f"memory://{uuid.uuid4().hex}"
    write_dataset(path, {"train": {str(n): ["small", "x" * 100_000] for n in range(4)}}, "person")
    train = open_dataset(path).split("train")
    together, fetched, cat_file = threading.Barrier(4, timeout=20), [], MemoryFileSystem.cat_file

    def spy(self, path, start, end):
        together.wait()
        fetched.append(end - start)
        return cat_file(self, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", spy)
    assert [example.text for example in train.read([(n, 0) for n in range(4)])] == ["small"] * 4
    assert sum(fetched) < 200


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(bytes(data))


@pytest.mark.parametrize("name", [RECORDS, INDEX, "features.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_to_any_file_is_refused_by_name(folder, name, damage):
    write_dataset(folder, {"train": USERS}, "person")
    path = folder / name
    if damage == "flip":
        flip(path, len(path.read_bytes()) // 2)
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:-5])
    else:
        path.unlink()
    with pytest.raises(DataError, match=name):
        open_dataset(str(folder), check_all=bool(folder.protocol))


def test_altered_text_is_caught_on_reading_when_opening_skipped_the_shards(folder, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FULL_CHECK_BYTES", 0)
    write_dataset(folder, {"train": USERS}, "person")
    flip(folder / RECORDS, (folder / RECORDS).read_bytes().index(b"of bob"))
    train = open_dataset(str(folder)).split("train")
    assert train.read([(0, 0)])[0].text == "first of ann"
    with pytest.raises(DataError, match=RECORDS):
        train.read([(1, 0)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unit": None, "public": True}, "checksum"),
        ({"read": 99}, "checksum"),
        ({"format_version": 4}, "Upgrade usertune"),
        ({"format": "other"}, "not describe a usertune dataset"),
    ],
)
def test_an_edited_manifest_is_refused(tmp_path, change, message):
    write_dataset(tmp_path, {"train": USERS}, "person")
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path)


def test_what_is_not_a_dataset_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("user,text\n")
    for path, message in [
        (tmp_path / "absent", "no dataset at"),
        (tmp_path / "rows.csv", "is a file"),
        (tmp_path, "unfinished"),
        ("nonsense://bucket/data", "Cannot reach"),
    ]:
        with pytest.raises(DataError, match=message):
            open_dataset(path)


def test_the_fingerprint_follows_the_text_and_the_unit(tmp_path):
    def fingerprint(name, users, unit):
        write_dataset(tmp_path / name, {"train": users}, unit)
        return open_dataset(tmp_path / name).fingerprint

    first = fingerprint("a", USERS, "person")
    assert fingerprint("b", USERS, "person") == first
    assert fingerprint("c", USERS, "household") != first
    assert fingerprint("d", USERS | {"bob": ["another"]}, "person") != first


def test_reading_imports_nothing_heavy_even_for_remote_paths():
    script = """
import sys
from pipelines.dataset import open_dataset
from pipelines.dataset.writer import write_corpus
write_corpus("memory://corpus", {"train": ["hello"]})
print(open_dataset("memory://corpus").split("train").read_flat([0])[0].text)
print(*sorted({"apache_beam", "tensorflow", "etils", "pyarrow"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["hello"]
