import gzip
import json
import random
import shutil
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError, Example, open_dataset
from pipelines.dataset.example import encode_example
from pipelines.dataset.shard import hash_user
from pipelines.dataset.wire import tfrecord
from pipelines.dataset.writer import write_corpus, write_dataset
from pipelines.decontamination import NOT_COVERED, decontaminate
from pipelines.decontamination.matching import TextProfile
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from tests.pipelines.decontamination import plain
from usertune.cli import main

DOMAINS = ["stackoverflow.com", "spam.example"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A corpus in which each page's URL leads to the reason why it should go, and the job run on it."""
    folder, rng = tmp_path_factory.mktemp("world"), random.Random(0)
    posts = [plain.prose(rng, length) for length in (120, 120, 120, 120, 40, 120, 3)]
    users = {
        "train": {"ann": posts[:2], "bob": posts[2:4]},
        "validation": {"cy": posts[4:6]},
        "test": {"di": posts[6:]},
    }
    write_dataset(folder / "posts", users, "person", shards=2)
    plain.write_pages(folder / "news.jsonl", [("An article.", "http://www.news.example/a/?utm_source=feed")])
    prepare("table", folder / "news.jsonl", folder / "news", user_field="text", text_field="url", url_field="url")

    def page(*middle):
        return " ".join([plain.prose(rng, 300), *middle, plain.prose(rng, 300)])

    host, mirrored, copied, first_words = page(), page(), page(), posts[3].split()
    pages = {
        "kept": [
            *(page() for _ in range(60)),
            page(*first_words[:49]),
            page(*first_words[:30], posts[4]),  # 70 words, but of two examples
            f"{posts[4]} {plain.prose(rng, 9)}",  # a similarity of exactly 0.8
            host,
            copied,
        ],
        "near_duplicate_of_example": [
            posts[0],
            plain.changed(rng, posts[1], 1).upper(),
            f"{posts[4]} {plain.prose(rng, 8)}",
            posts[6] + "!",
        ],
        "passage_of_example": [
            page(posts[2]),
            page(plain.changed(rng, posts[5], 3)),
            page(*first_words[:50]),
            *(f"{host} {post}" for post in posts[:4]),  # like the clean host, which must stay
        ],
        "duplicate": [copied, copied],
        "excluded_domain": [mirrored],
    }
    reasons, rows = {}, []
    for reason, texts in pages.items():
        for text in texts:
            rows.append((text, f"https://web.example/{len(rows):03}"))
            reasons[rows[-1][1]] = reason
    for text, url, reason in [
        (mirrored, "https://meta.StackOverflow.com/q/1", "excluded_domain"),
        (page(), "http://spam.example", "excluded_domain"),
        (page(), "https://notstackoverflow.com/", "kept"),
        (page(), "https://news.example/a#top", "url_of_example"),
        (page(), "https://news.example/a?page=2", "kept"),
    ]:
        rows.append((text, url))
        reasons[url] = reason
    twin = page()
    rows += [(plain.changed(rng, twin, 1), f"https://twins.example/{n}") for n in range(3)]
    against = [folder / "posts", folder / "news"]
    options = {"against": against, "exclude_domains": DOMAINS, "shard_bytes": 100_000}
    result = decontaminate(plain.write_pages(folder / "web.jsonl", rows), folder / "out", **options)
    return SimpleNamespace(folder=folder, rows=rows, reasons=reasons, options=options, result=result)


def test_each_document_goes_for_its_reason_and_the_rest_stay(world):
    removed = plain.removed(world.folder / "out.private")
    kept = plain.kept(world.folder / "out")
    found = {row["url"]: row["reason"] for row in removed} | {example.url: "kept" for example in kept}
    twins = sorted(found.pop(f"https://twins.example/{n}") for n in range(3))
    assert twins == ["kept", "near_duplicate", "near_duplicate"]
    assert found == world.reasons
    assert {(example.text, example.url) for example in kept} <= set(world.rows)
    result = world.result
    assert result["dropped"] == Counter(row["reason"] for row in removed)
    assert (result["read"], result["kept"], result["examples"]) == (len(world.rows), len(kept), len(kept))


def test_the_record_names_the_evidence_and_lies_apart(world):
    texts, record = {url: text for text, url in world.rows}, world.folder / "out.private"
    rows = [row for row in plain.removed(record) if "similarity" in row or "words" in row]
    assert len(rows) == 13
    for row in rows:
        of, text = row["of"], texts[row["url"]]
        if "dataset" in of:
            other = open_dataset(of["dataset"]).split(of["split"]).read_flat([of["example"]])[0].text
        else:
            other = texts[of["url"]]
        if "words" in row:
            assert row["words"] == plain.passage(text, other)
        else:
            assert row["similarity"] == round(plain.similarity(text, other), 4)
    assert record.stat().st_mode & 0o777 == 0o700
    assert json.loads((record / "summary.json").read_text())["fingerprint"] == world.result["fingerprint"]
    published = b"".join(file.read_bytes() for file in (world.folder / "out").iterdir())
    assert not [url for url, reason in world.reasons.items() if reason != "kept" and url.encode() in published]
    assert world.result["not_covered"] == [NOT_COVERED]


def test_order_format_paths_and_partitions_change_no_byte(world, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.decontamination.transform.SMALL_PARTITION_BYTES", 30_000)
    monkeypatch.setattr("pipelines.partitioning.blocks.BLOCK_BYTES", 20_000)
    rows, web = random.Random(1).sample(world.rows, len(world.rows)), tmp_path / "web"
    web.mkdir()
    (web / "c4-train.00000-of-01024.json.gz").write_bytes(
        gzip.compress(plain.write_pages(tmp_path / "part.jsonl", rows[:30]).read_bytes())
    )
    pq.write_table(pa.Table.from_pylist([{"url": url, "text": text} for text, url in rows[30:60]]), web / "b.parquet")
    records = (tfrecord(encode_example(Example(text, url=url))) for text, url in rows[60:])
    (web / "c4-train.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    (web / "dataset_info.json").write_text('{\n"name": "c4"\n}')
    against = [shutil.copytree(old, tmp_path / new) for old, new in zip(world.options["against"], "ab", strict=True)]
    options = world.options | {"against": against[::-1], "exclude_domains": DOMAINS[::-1]}
    result = decontaminate(web, web / "out", **options)
    assert len(list((web / "out.private").glob("removed-*"))) > 5
    assert plain.shards(web / "out") == plain.shards(world.folder / "out")
    assert (result["fingerprint"], result["dropped"]) == (world.result["fingerprint"], world.result["dropped"])
    assert decontaminate(web, web / "out", **options) == result


@pytest.mark.slow
def test_separate_worker_processes_change_no_byte(world, tmp_path, monkeypatch):
    monkeypatch.undo()  # the workers talk over loopback
    workers = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    decontaminate(world.folder / "web.jsonl", tmp_path / "out", **world.options, beam_options=workers)
    assert plain.shards(tmp_path / "out") == plain.shards(world.folder / "out")
    assert plain.removed(tmp_path / "out.private") == plain.removed(world.folder / "out.private")


@pytest.mark.slow
def test_the_manifest_alone_rebuilds_the_corpus_from_moved_inputs(world, tmp_path):
    moved = shutil.copytree(world.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("out*"))
    (tmp_path / "recipe").mkdir()
    shutil.copy(world.folder / "out/manifest.json", tmp_path / "recipe")
    move = f"{world.folder}={moved}"
    assert rebuild(tmp_path / "recipe", tmp_path / "again", moved=move)["identical"]
    assert plain.shards(tmp_path / "again") == plain.shards(world.folder / "out")

    shutil.rmtree(moved / "posts")
    with pytest.raises(DataError, match=r"no dataset at .*moved/posts"):
        rebuild(tmp_path / "recipe", moved=move)
    write_dataset(moved / "posts", {"train": {"ann": ["She has erased the rest."]}}, "person")
    with pytest.raises(DataError, match=r"differs .* 0 dropped as passage_of_example instead of 7"):
        rebuild(tmp_path / "recipe", moved=move)


def test_a_post_that_was_cut_into_sentences_is_found_whole(tmp_path):
    rng = random.Random(4)
    post, apart, shared = ([plain.prose(rng, 20) for _ in range(8)] for _ in range(3))

    def on(day, sentences):
        return [Example(sentence, datetime(2020, 1, day, tzinfo=UTC)) for sentence in sentences]

    users = {
        "ann": on(1, rng.sample(post, len(post))),
        "bob": [example for day, sentence in enumerate(apart, 1) for example in on(day, [sentence])],
        **{f"writer{n}": on(1, [sentence]) for n, sentence in enumerate(shared)},
    }
    write_dataset(tmp_path / "posts", {"train": users}, "person")
    pages = [" ".join([plain.prose(rng, 200), *sentences]) for sentences in (post, apart, shared)]
    decontaminate(plain.write_pages(tmp_path / "web.jsonl", pages), tmp_path / "out", against=tmp_path / "posts")
    assert {example.text for example in plain.kept(tmp_path / "out")} == set(pages[1:])
    (removal,) = plain.removed(tmp_path / "out.private")
    assert (removal["reason"], removal["words"]) == ("passage_of_example", 160)
    assert removal["of"] == {"dataset": str(tmp_path / "posts"), "split": "train", "example": 0, "post": True}


def test_the_command_on_a_remote_store(world, tmp_path, capsys):
    out = f"memory://{tmp_path.name}/corpus"
    against = [word for folder in world.options["against"] for word in ("--against", str(folder))]
    domains = [word for domain in DOMAINS for word in ("--exclude-domain", domain)]
    command = ["decontaminate", str(world.folder / "web.jsonl"), *against, *domains, "--out", out]
    assert main([*command, "--shard-bytes", "100000", "--json", "--", "--runner=DirectRunner"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed.pop("record") == f"{printed['path']}.private"
    assert printed["fingerprint"] == world.result["fingerprint"]
    assert main(["inspect", out, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == printed


def test_removals_agree_with_comparing_every_pair(tmp_path):
    rng = random.Random(2)
    seeds = [plain.prose(rng, rng.randint(60, 150)) for _ in range(12)]
    texts = list({plain.changed(rng, seed, rng.randrange(5)): None for seed in seeds for _ in range(6)})
    decontaminate(plain.write_pages(tmp_path / "web.jsonl", texts), tmp_path / "out")
    ordered = sorted(texts, key=hash_user)
    expected = [a for n, a in enumerate(ordered) if all(plain.similarity(a, b) <= 0.8 for b in ordered[:n])]
    assert len(seeds) < len(expected) < len(texts)
    assert sorted(example.text for example in plain.kept(tmp_path / "out")) == sorted(expected)
    assert open_dataset(tmp_path / "out").not_covered == ()


def test_hot_buckets_cost_a_bounded_number_of_comparisons_and_hide_nothing(tmp_path, monkeypatch):
    rng, size, compared = random.Random(3), 400, []
    similarity = TextProfile.similarity
    monkeypatch.setattr(TextProfile, "similarity", lambda a, b: compared.append(1) or similarity(a, b))
    signature, template, spam = plain.prose(rng, 60), plain.prose(rng, 45), plain.prose(rng, 200)
    posts = {f"user{n}": [f"{plain.prose(rng, 30)} {signature}"] for n in range(size)}
    write_dataset(tmp_path / "posts", {"train": posts}, "person")
    signed = [f"{plain.prose(rng, 100)} {signature}" for _ in range(size)]
    alike = [f"{template} {plain.prose(rng, 10)}" for _ in range(size)]  # a similarity of 0.67
    pages = [*signed, *alike, f"{alike[0]} again", *(f"{spam} {n}" for n in range(size))]
    result = decontaminate(
        plain.write_pages(tmp_path / "web.jsonl", pages), tmp_path / "out", against=tmp_path / "posts"
    )
    assert result["dropped"] == {"passage_of_example": size, "near_duplicate": size}
    assert len(compared) < 30 * len(pages)  # all the pairs would be 267 for each page


def test_filtering_again_keeps_the_disclosure_and_a_public_set_adds_none(world, tmp_path):
    stayed = plain.kept(world.folder / "out")
    write_corpus(tmp_path / "benchmark", {"test": [stayed[0].text]})
    again = decontaminate(world.folder / "out", tmp_path / "again", against=tmp_path / "benchmark")
    assert (again["dropped"], again["not_covered"]) == ({"near_duplicate_of_example": 1}, [NOT_COVERED])
    fresh = decontaminate(world.folder / "web.jsonl", tmp_path / "fresh", against=tmp_path / "benchmark")
    assert fresh["not_covered"] == []


def test_the_disclosure_passes_to_a_copy_and_to_what_the_corpus_filters(world, tmp_path):
    assert prepare("tfds", world.folder / "out", tmp_path / "copy", public=True)["not_covered"] == [NOT_COVERED]
    pages = plain.write_pages(tmp_path / "web.jsonl", ["a fresh page"])
    assert decontaminate(pages, tmp_path / "next", against=world.folder / "out")["not_covered"] == [NOT_COVERED]


def test_mistakes_are_refused_before_anything_is_written(world, tmp_path, save):
    web, posts, out = world.folder / "web.jsonl", world.folder / "posts", tmp_path / "out"
    bare = save("bare.jsonl", '{"text": "no address"}\n')
    bare_shard = save("bare.tfrecord", tfrecord(encode_example("no address")))
    before = sorted(tmp_path.rglob("*"))
    for inputs, options, message in [
        (web, {"against": tmp_path / "nothing"}, "no dataset at"),
        (web, {"against": web}, "not a dataset folder"),
        (web, {"against": out}, "named by --against"),
        (web, {"record": out / "why"}, "is private"),
        (web, {"record": tmp_path}, "is private"),
        (web, {"record": posts}, "something other than a record"),
        (web, {"record": world.folder / "out.private"}, "record of another corpus"),
        (web, {"exclude_domains": "a.com/b"}, "not one domain"),
        (web, {"text_field": "body"}, "no field 'body'"),
        ([bare, bare_shard], {"exclude_domains": "a.com"}, "has no URLs"),
        (bare, {"url_field": "link"}, "no field 'link'"),
        (bare_shard, {"url_field": "link"}, "no field 'link'"),
        (bare_shard, {"text_field": "body"}, "no field 'body'"),
        (posts, {}, "holds users' text"),
    ]:
        with pytest.raises(DataError, match=message):
            decontaminate(inputs, out, **options)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_a_failed_job_leaves_the_corpus_and_its_record_alone(world, tmp_path, caplog):
    web, out = tmp_path / "web.jsonl", tmp_path / "out"
    web.write_text('{"text": "twice"}\n' * 2)
    posts = shutil.copytree(world.folder / "posts", tmp_path / "posts")
    assert decontaminate(web, out, against=posts)["dropped"] == {"duplicate": 1}
    assert "no URL" in caplog.text
    before = plain.shards(out), plain.shards(tmp_path / "out.private")
    shard = posts / "test.tfrecord-00000-of-00001"
    shard.write_bytes(shard.read_bytes().replace(b"w", b"x"))
    with pytest.raises(DataError, match="does not match its index"):
        decontaminate(web, out, against=posts, overwrite=True)
    web.write_text('{"text": "fine"}\n{"text": "cut sh')
    with pytest.raises(DataError, match="line 2: the file is truncated"):
        decontaminate(web, out, against=world.folder / "posts", overwrite=True)
    assert (plain.shards(out), plain.shards(tmp_path / "out.private")) == before
