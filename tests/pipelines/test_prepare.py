import errno
import gzip
import hashlib
import json
import random
import signal
import subprocess
import sys
import tracemalloc
import uuid
from collections import Counter, defaultdict

import pytest
from fsspec.implementations.local import LocalFileSystem
from upath import UPath

from pipelines.dataset import DataError, open_dataset
from pipelines.partitioning import blocks, packing, partition
from pipelines.partitioning.inspection import inspect
from pipelines.prepare import prepare
from pipelines.records.record import Record
from pipelines.records.settings import Settings

ROWS = [(f"u{n % 40}", f"text {n}") for n in range(100)]


def random_rows(seed, count=1500):
    rng = random.Random(seed)
    return [
        (rng.choice([None, *[f"u{int(600 * rng.random() ** 3)}"] * 20]), "word " * rng.randrange(30))
        for _ in range(count)
    ]


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("seed", range(3))
def test_the_dataset_equals_a_plain_loop_over_the_rows(save, tmp_path, contents, seed):
    rows = random_rows(seed)
    result = prepare("table", save("a.jsonl", rows), tmp_path / "out", unit="customer", shard_bytes=5000)
    users, dropped = defaultdict(list), Counter()
    for user, text in rows:
        key = user and hashlib.sha256(user.encode()).digest()[:16]
        if not user or not text or text.strip() in users[key]:
            dropped["no_owner" if not user else "empty" if not text else "duplicate"] += 1
        else:
            users[key].append(text.strip())
    found = [(user, sorted(texts)) for split in contents(tmp_path / "out").values() for user, texts in split.items()]
    assert sorted(found) == sorted((user, sorted(texts)) for user, texts in users.items())
    counts = sorted(map(len, users.values()))
    assert (result["read"], result["dropped"], result["users"]) == (len(rows), dropped, len(users))
    assert result["kept"] == result["examples"] == sum(counts) == len(rows) - dropped.total()
    spread = result["examples_per_user"]
    assert (spread["min"], spread["median"], spread["max"]) == (counts[0], counts[(len(counts) - 1) // 2], counts[-1])
    assert result["unit"] == "customer"
    assert inspect(tmp_path / "out") == result


def test_no_user_affects_another_users_split_or_examples(save, tmp_path, contents):
    everyone = [(f"u{user}", f"shared text {n}") for user in range(4000) for n in range(3)]
    result = prepare("table", save("all.jsonl", everyone), tmp_path / "all", max_examples_per_user=2)
    prepare("table", save("some.jsonl", everyone[9000:]), tmp_path / "some", max_examples_per_user=2)
    whole, part = contents(tmp_path / "all"), contents(tmp_path / "some")
    assert sum(map(len, part.values())) == 1000
    assert all(whole[split][user] == texts for split in part for user, texts in part[split].items())
    assert result["dropped"] == {"over_user_cap": 4000}
    for split in ("validation", "test"):
        assert abs(len(whole[split]) - 200) < 4 * (4000 * 0.05 * 0.95) ** 0.5


def test_the_bytes_do_not_depend_on_order_files_format_path_or_workers(save, tmp_path, monkeypatch):
    rows = random_rows(0)
    options = {"shard_bytes": 8000, "max_examples_per_user": 5}
    first = prepare("table", save("a.jsonl", rows), tmp_path / "first", **options)
    random.Random(1).shuffle(rows)
    files = [save(f"elsewhere/{n}.jsonl", rows[n::4]) for n in range(3)]
    text = "User;Text\n" + "".join(f"{(user or 'null').upper()};{text}\n" for user, text in rows[3::4])
    files.insert(0, save("elsewhere/rest.csv.gz", gzip.compress(text.encode())))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)
    workers = ["--runner=DirectRunner", "--direct_num_workers=3", "--direct_running_mode=multi_threading"]
    second = prepare("table", files, tmp_path / "second", beam_options=workers, **options)
    assert first | {"path": "", "ledger": ""} == second | {"path": "", "ledger": ""}
    one, other = (snapshot(tmp_path / name) | {"manifest.json": ""} for name in ("first", "second"))
    assert len(one) > 12
    assert one == other


@pytest.mark.slow
def test_separate_worker_processes_give_the_same_dataset(save, tmp_path):
    rows = random_rows(0)
    files = [str(save(f"{n}.jsonl", rows[n::2])) for n in range(2)]
    command = [sys.executable, "-m", "usertune", "prepare", "table", *files, "--out", tmp_path / "many", "--json"]
    workers = ["--", "--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    done = subprocess.run(command + workers, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["fingerprint"] == prepare("table", files, tmp_path / "one")["fingerprint"]


def test_the_whole_flow_runs_on_a_remote_store(save, tmp_path):
    local, bucket = save("a.jsonl", ROWS), f"memory://{uuid.uuid4().hex}"
    UPath(f"{bucket}/in/a.jsonl.gz").write_bytes(gzip.compress(local.read_bytes()))
    for inputs in (f"{bucket}/in/*.gz", f"{bucket}/in"):
        prepare("table", inputs, f"{bucket}/out")
    assert inspect(f"{bucket}/out")["fingerprint"] == prepare("table", local, tmp_path / "out")["fingerprint"]
    assert {path.name for path in UPath(f"{bucket}/out").iterdir()} == set(snapshot(tmp_path / "out"))


def test_a_public_corpus_holds_each_document_once_and_keeps_some_aside(save, tmp_path):
    texts = [f"document {n}" for n in range(500)]
    path = save("a.csv", "\n".join(["text", *texts, *texts[:50]]))
    result = prepare("table", path, tmp_path / "out", public=True)
    dataset = open_dataset(tmp_path / "out")
    splits = [dataset.split(name) for name in ("train", "validation", "test")]
    assert sorted(e.text for split in splits for e in split.read_flat(range(split.examples))) == sorted(texts)
    assert (dataset.public, result["users"], result["dropped"]) == (True, 0, {"duplicate": 50})
    assert all(0 < split.examples < 25 for split in splits[1:])


def test_shard_numbers_have_no_gaps_when_one_user_fills_several(save, tmp_path):
    path = save("a.jsonl", [("giant", f"{n:080}") for n in range(10)])
    prepare("table", path, tmp_path / "out", shard_bytes=400, validation_share=0, test_share=0)
    names = sorted(path.name for path in (tmp_path / "out").glob("train.tfrecord*"))
    assert names == [f"train.tfrecord-0000{n}-of-00003" for n in range(3)]
    assert len(open_dataset(tmp_path / "out").split("train").read_flat(range(10))) == 10


def test_malformed_records_are_listed_up_to_the_allowed_share_and_fail_above_it(save, tmp_path):
    path = save("a.jsonl", save("a.jsonl", ROWS[:98]).read_text() + "oops\n{oops\n")
    with pytest.raises(DataError, match=r"2 of 100 records are malformed.*a.jsonl, line 99.*--max-bad-share"):
        prepare("table", path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    result = prepare("table", path, tmp_path / "out", max_bad_share=0.02)
    assert (result["read"], result["kept"], result["dropped"]) == (100, 98, {"malformed": 2})
    assert [(row["file"], row["line"]) for row in result["malformed"]] == [(str(path), 99), (str(path), 100)]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no records"), ("user,text\n", "no records"), ("user,text\nNULL,a\n1,\n", "1 empty, 1 no_owner")],
)
def test_no_usable_rows_is_an_error(save, tmp_path, content, message):
    with pytest.raises(DataError, match=f"No usable rows in .*a.csv.*{message}"):
        prepare("table", save("a.csv", content), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train.tfrecord-00000-of-00001", "sub/a"])
def test_a_folder_that_holds_something_else_is_refused_even_with_overwrite(save, tmp_path, name):
    save(f"out/{name}", "mine")
    before = snapshot(tmp_path / "out")
    with pytest.raises(DataError, match="holds something else"):
        prepare("table", save("a.jsonl", ROWS), tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path / "out") == before


def test_the_same_command_again_keeps_or_repairs_its_output(save, tmp_path):
    save("in/a.jsonl", ROWS)
    out = tmp_path / "in" / "out"  # its own files must not be taken for input
    first = prepare("table", tmp_path / "in", out)
    before, shard = snapshot(out), out / "train.tfrecord-00000-of-00001"
    inode = shard.stat().st_ino
    assert prepare("table", tmp_path / "in", out) == first
    assert (snapshot(out), shard.stat().st_ino) == (before, inode)
    shard.write_bytes(b"damaged")
    prepare("table", tmp_path / "in", out)
    assert snapshot(out) == before


def test_another_dataset_replaces_the_first_only_with_overwrite(save, tmp_path):
    out = tmp_path / "out"
    prepare("table", save("a.jsonl", ROWS), out, shard_bytes=500)
    before = snapshot(out)
    for rows in (ROWS[:50], [(user, text.upper()) for user, text in ROWS]):  # the second has the same size
        with pytest.raises(DataError, match="--overwrite"):
            prepare("table", save("a.jsonl", rows), out, shard_bytes=500)
        assert snapshot(out) == before
    prepare("table", tmp_path / "a.jsonl", out, overwrite=True)
    prepare("table", tmp_path / "a.jsonl", tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), DataError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_job_that_fails_while_writing_leaves_earlier_output_untouched(save, tmp_path, monkeypatch, fault, raised):
    prepare("table", save("a.jsonl", ROWS), tmp_path / "out")
    before, write_shard = snapshot(tmp_path / "out"), partition.write_shard

    def fail(*args, **kwargs):
        write_shard(*args, **kwargs)
        raise fault

    monkeypatch.setattr(partition, "write_shard", fail)
    with pytest.raises(raised):
        prepare("table", save("b.jsonl", ROWS[:50]), tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("moves", [0, 1, 4, 7])
def test_a_job_stopped_while_publishing_looks_unfinished_and_runs_again(save, tmp_path, monkeypatch, moves):
    path, out, move, left = save("a.jsonl", ROWS), tmp_path / "out", LocalFileSystem.mv, [None] * moves
    options = {"validation_share": 0.3, "test_share": 0.3}
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(LocalFileSystem, "mv", lambda *args: left.pop() or move(*args))
        prepare("table", path, out, **options)
    with pytest.raises(DataError, match=r"unfinished|no dataset"):
        open_dataset(out)
    assert prepare("table", path, out, **options)["examples"] == 100


def test_a_killed_job_looks_unfinished_and_runs_again(save, tmp_path):
    path, out = save("a.jsonl", ROWS), tmp_path / "out"
    script = """
import os, signal, sys
from pipelines import prepare
from pipelines.partitioning import job
job.publish = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
prepare.prepare("table", *sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, path, out]).returncode == -signal.SIGKILL
    with pytest.raises(DataError, match="unfinished"):
        inspect(out)
    prepare("table", path, out)
    prepare("table", path, tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_a_giant_user_is_capped_in_bounded_memory_and_counted(tmp_path):
    settings, rng = Settings(0, 0, max_bytes_per_user=100_000), random.Random(0)
    records = (Record("giant", rng.randbytes(2500).hex()) for _ in range(8000))  # 40 MB
    stream = (blocks.pack([("train", b"g" * 16, packing._encode_record(record))]) for record in records)
    tracemalloc.start()
    try:
        (tally,) = partition._select_and_write((("train", 0, 1), stream), settings, str(tmp_path), False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tally.kept, tally.dropped, tally.capped) == (19, {"over_user_cap": 7981}, {"users": 1})
    assert peak < 4_000_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_options": ["--direct_num_workers=many"]}, "direct_num_workers"),
        ({"beam_options": ["--user-field=who"]}, "Beam has no option --user-field"),
        ({"beam_options": ["--runner=Nonsense"]}, "Nonsense"),
        ({"validation_share": 0.5, "test_share": 0.5}, "nothing to train on"),
        ({"max_bad_share": float("nan")}, "--max-bad-share"),
        ({"max_examples_per_user": 0}, "--max-examples-per-user"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(save, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        prepare("table", save("a.jsonl", ROWS), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_real_shakespeare(real_data, tmp_path):
    result = prepare("table", real_data / "shakespeare", tmp_path / "out")
    with gzip.open(real_data / "shakespeare" / "speeches.jsonl.gz") as lines:
        distinct = {(row["user"], row["text"].strip()) for row in map(json.loads, lines)}
    assert (result["read"], result["users"], result["examples"]) == (30_852, 1_319, len(distinct))
    assert result["dropped"] == {"duplicate": 30_852 - len(distinct)}
