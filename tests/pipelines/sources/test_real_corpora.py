"""Real corpora through the command line, against their published counts and the standard library's readers."""

import csv
import email
import email.utils
import gzip
import json
import re
from collections import defaultdict
from urllib.parse import urlsplit
from xml.etree import ElementTree

import py7zr
import pytest

from pipelines.dataset import open_dataset
from pipelines.dataset.shard import hash_user
from usertune.cli import main

ARCHIVE = "stackexchange_other/solana.stackexchange.com.7z"


@pytest.fixture
def run(real_data, tmp_path, capsys):
    def prepare(source, path, *options, out="out"):
        assert main(["prepare", source, str(real_data / path), "--out", str(tmp_path / out), "--json", *options]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["read"] == result["kept"] + sum(result["dropped"].values())
        return result

    return prepare


@pytest.fixture
def texts(contents, tmp_path):
    return lambda out="out": {
        user: found for split in contents(tmp_path / out).values() for user, found in split.items()
    }


@pytest.mark.slow
def test_dumps_of_21_sites(run):
    result = run("stackexchange", "stackexchange")
    assert (result["read"], result["kept"], result["users"]) == (66_494, 64_193, 9_710)
    assert result["dropped"] == {"no_owner": 1_448, "bot": 537, "empty": 177, "duplicate": 139}
    assert result["examples_per_user"]["median"] == 2


@pytest.mark.slow
def test_a_dump_as_downloaded(run, real_data, tmp_path, texts):
    py7zr.unpack_7zarchive(real_data / ARCHIVE, tmp_path / "unpacked")
    tables = [file for name in ("Posts.xml", "Comments.xml") for file in (tmp_path / "unpacked").rglob(name)]
    rows = [row for file in tables for row in ElementTree.parse(file).getroot()]
    owners = {row.get("OwnerUserId") or row.get("UserId") for row in rows} - {None, "-1"}
    assert run("stackexchange", ARCHIVE)["read"] == len(rows)
    assert texts().keys() == {hash_user(f"solana.stackexchange.com/{owner}") for owner in owners}


@pytest.mark.slow
def test_real_posts_lose_no_word_when_cut_into_sentences(run, texts):
    whole, cut = run("stackexchange", ARCHIVE), run("stackexchange", ARCHIVE, "--sentences", out="cut")
    assert cut["examples"] > 3 * whole["examples"]
    sentences = texts("cut")
    for user, posts in texts().items():
        assert all(any(sentence in post for post in posts) for sentence in sentences[user])
        assert set(re.findall(r"\w+", " ".join(posts))) == set(re.findall(r"\w+", " ".join(sentences[user])))


def test_a_data_explorer_export(run, real_data, texts):
    export = "stackexchange_other/so_sede_top_questions.csv"
    result = run("stackexchange", export)
    assert (result["read"], result["users"], result["dropped"]) == (844, 761, {"no_owner": 28})
    stored = texts()
    with (real_data / export).open(newline="", encoding="utf-8-sig") as file:
        for row in filter(lambda row: row["OwnerUserId"], csv.DictReader(file)):
            assert any(text.startswith(row["Title"].strip()) for text in stored[hash_user(f"/{row['OwnerUserId']}")])


def test_articles_as_json_lines(run, real_data, texts):
    result = run("news", "news/articles.jsonl.gz")
    assert (result["read"], result["users"], result["dropped"]) == (3_158, 393, {"duplicate": 1})
    owners = defaultdict(set)
    for user, articles in texts().items():
        for article in articles:
            owners[article].add(user)
    by_host = defaultdict(list)
    with gzip.open(real_data / "news/articles.jsonl.gz", "rt", encoding="utf-8") as lines:
        for article in map(json.loads, lines):
            by_host[urlsplit(article["url"]).hostname].append(owners[article["text"].replace("\r\n", "\n").strip()])
    assert len(by_host) == 465
    assert all(set.intersection(*users) for users in by_host.values())


def test_a_crawl_of_one_file_an_article(run):
    result = run("news", "news/newsplease")
    assert (result["read"], result["users"], result["dropped"]) == (121, 44, {"empty": 3, "malformed": 1})
    assert result["malformed"][0]["problem"] == "the file is empty"


def test_tfds_shards_as_a_corpus_and_by_a_feature_that_their_schema_omits(run):
    assert run("tfds", "c4/tfds", "--public", out="public")["kept"] == 1_200
    result = run("tfds", "c4/tfds", "--user-field", "url", "--by-domain", "--keep-splits")
    assert [result["splits"][split]["examples"] for split in ("train", "validation")] == [1_000, 200]
    assert result["users"] == 1_171


def test_c4_as_json_lines_keeps_every_text_with_its_url(run, real_data, tmp_path):
    result = run("table", "c4/jsonl", "--public", "--date-field", "date")
    assert (result["read"], result["examples"], result["dropped"]) == (1_000, 1_000, {})
    splits = [open_dataset(tmp_path / "out").split(name) for name in result["splits"]]
    stored = {example.url: example.text for split in splits for example in split.read_flat(range(split.examples))}
    with gzip.open(next((real_data / "c4/jsonl").iterdir()), "rt", encoding="utf-8") as lines:
        assert stored == {row["url"]: row["text"].strip() for row in map(json.loads, lines)}


def test_enron_keeps_what_stands_above_each_forward_and_nothing_below(run, real_data, texts):
    result = run("email", "enron")
    assert (result["read"], result["users"], result["dropped"]) == (392, 55, {"only_quoted": 56, "duplicate": 24})
    above = defaultdict(list)
    for file in (real_data / "enron").rglob("*.txt"):
        message = email.message_from_bytes(file.read_bytes())
        body = " ".join(message.get_payload(decode=True).decode("latin-1").split())
        sender = email.utils.parseaddr(message["From"])[1].lower()
        above[hash_user(sender)].append(re.split(r"-- ?(?:Original Message|Forwarded by)| To: .{0,999}? cc:", body)[0])
    stored = texts()
    assert len(above) == 60
    assert all(not any(text.strip("- ") for text in above[user]) for user in above.keys() - stored.keys())
    for user, mails in stored.items():
        for line in {line for mail in mails for line in mail.split("\n")}:
            assert any(" ".join(line.split()) in text for text in above[user]), line
