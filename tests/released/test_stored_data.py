"""The released version's datasets, corpus, vocabulary and downloads still open, and are still made byte for byte."""

import csv
import hashlib
from datetime import UTC, datetime
from pathlib import Path

import pytest

import usertune
from pipelines.dataset import Example, Message, open_dataset
from tests import loopback
from tests.publisher import Publisher
from tests.released.stored import contents

DATASETS = ("users", "chats", "labels", "corpus")
FINGERPRINT_OF_USERS = "8d7acb014568254b51c6ae3247fd3e8e6dec299d39f3fb5f74fa67b444b3af3d"
CCNEWS = "datasets/vblagoje/cc_news/resolve/81eb2ce0d2a9dad6ad16b68ef750ec290880fa36/plain_text"


def hash_of(user):
    return hashlib.sha256(user.encode()).digest()[:16]


def without_manifest(folder):
    """A manifest may gain fields. The other files are the dataset's bytes."""
    return {name: content for name, content in contents(folder).items() if name != "manifest.json"}


@pytest.mark.parametrize("name", DATASETS)
def test_inspect_describes_a_dataset_as_before(repeat, name):
    now, then = repeat(f"inspect datasets/{name}")
    assert {field: now[field] for field in then} == then


@pytest.mark.parametrize("name", DATASETS)
def test_a_rebuild_gives_the_same_bytes(repeat, name):
    now, then = repeat(f"rebuild datasets/{name} --out rebuilt/{name}")
    assert now["identical"] and now["dropped"] == then["dropped"]
    assert without_manifest(f"rebuilt/{name}") == without_manifest(f"datasets/{name}")


def test_the_same_command_gives_the_same_fingerprint(repeat):
    now, _ = repeat(
        "prepare table raw/users.csv --out prepared --unit person --validation-share 0.15 --test-share 0.15"
    )
    assert now["fingerprint"] == open_dataset("datasets/users").fingerprint == FINGERPRINT_OF_USERS


def test_each_user_reads_back_with_their_own_texts(files):
    written, found = {}, {}
    for row in csv.DictReader(Path("raw/users.csv").read_text().splitlines()):
        if row["user"]:
            written.setdefault(hash_of(row["user"]), set()).add(row["text"])
    dataset = open_dataset("datasets/users", check_all=True)
    for split in map(dataset.split, ("train", "validation", "test")):
        for user, count in enumerate(split.examples_per_user):
            examples = split.read([(user, number) for number in range(count)])
            found[split.user_id(user)] = {example.text for example in examples}
    assert found == written
    assert (dataset.split("train").users, dataset.split("train").examples) == (45, 178)


def test_a_chat_reads_back_with_every_feature(files):
    train = open_dataset("datasets/chats").split("train")
    chat = Example(
        text="user: Question 3: où est ma commande ?\n\nassistant: Answer 3",
        date=datetime(2024, 1, 4, 9, 30, tzinfo=UTC),
        url="https://example.com/chats/3",
        messages=(Message("user", "Question 3: où est ma commande ?"), Message("assistant", "Answer 3")),
        label="refunds",
        fields={"channel": "web"},
    )
    assert chat in train.read_flat(range(train.examples))


@pytest.mark.parametrize(
    ("name", "unit", "public", "example_level"),
    [("users", "person", False, False), ("labels", "one example", False, True), ("corpus", None, True, False)],
)
def test_a_dataset_says_what_it_protects(files, name, unit, public, example_level):
    dataset = open_dataset(f"datasets/{name}")
    assert (dataset.unit, dataset.public, dataset.example_level) == (unit, public, example_level)
    assert dataset.split("train").read_flat([0])[0].text in next(files.glob(f"raw/{name}.*")).read_text()


def test_a_record_of_removals_is_kept_from_another_corpus(files):
    with pytest.raises(ValueError, match="another corpus"):
        usertune.decontaminate("raw/corpus.jsonl", "other", record="datasets/corpus.private")


def test_the_corpus_gives_the_same_vocabulary(repeat):
    repeat("vocab datasets/corpus --size 160 --out fitted")
    fitted = contents("fitted")
    del fitted["corpus-sample.json"]  # which version 1 did not write
    assert fitted == contents("vocabulary")


def test_a_download_trusts_its_receipt_and_resumes_its_partial_file(files, monkeypatch):
    monkeypatch.setenv("no_proxy", loopback.HOST)
    unfinished, content = "train-00001-of-00005.parquet", b"0123456789" * 30
    with loopback.only_own_servers(), Publisher() as publisher:
        publisher.files = {f"{CCNEWS}/{unfinished}": content}  # Asking for the finished file would fail.
        result = usertune.fetch("ccnews", "download", files=2, mirror=publisher.url)
    assert (result["bytes"], result["downloaded_bytes"]) == (600, 200)
    assert (files / "download" / unfinished).read_bytes() == content
