"""Training and preparing against a bucket that is missing, refuses some requests, or has an odd name in its path."""

import gzip
import json
import shutil

import pytest
from upath import UPath

import usertune
from pipelines.formats.archives import PackedFile, unpack
from tests.trainer.interruption import interrupt
from trainer.files import copy_folder
from trainer.models.storage import read_model, reading
from usertune.cli import main

ROWS = "user,text\n" + "".join(f"user{n % 20},w1 w2 w{n % 29}\n" for n in range(200))


@pytest.fixture
def refusal_of_training(tmp_path, config, capsys):
    def run(out):
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        assert main(["train", str(tmp_path / "config.yaml"), "--out", out]) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return run


def test_a_misspelt_bucket_is_not_created(store, refusal_of_training):
    assert "Cannot find the bucket" in refusal_of_training("gs://misspelt/run")
    assert store.unknown_requests == []


@pytest.mark.parametrize("status", [403, 401])
def test_a_run_that_may_be_listed_but_not_read_is_not_taken_for_no_run(store, config, refusal_of_training, status):
    interrupt(config, out="gs://bucket/run")
    stored = store.names()
    store.refusals = dict.fromkeys(["describe", "read"], (status, "The caller may not read objects."))
    assert "may not read objects" in refusal_of_training("gs://bucket/run")
    assert store.names() == stored
    store.refusal = status, "The caller may not list objects."
    with pytest.raises(ValueError, match="may not list objects"):
        usertune.spent("gs://bucket/run")


def test_an_empty_bucket_works_without_the_right_to_read_its_settings(store, tmp_path):
    store.refusals = {"bucket": (403, "The caller does not have storage.buckets.get access.")}
    (tmp_path / "rows.csv").write_text(ROWS)
    assert usertune.prepare("table", tmp_path / "rows.csv", "gs://bucket/data")["kept"] == 200
    assert store.unknown_requests == []


def test_brackets_in_a_buckets_path_lose_no_file_and_leave_no_key(store, tmp_path, config):
    (tmp_path / "rows.csv").write_text(ROWS)
    usertune.prepare("table", tmp_path / "rows.csv", "gs://bucket/data[1]")
    usertune.train(config, "data=gs://bucket/data[1]", "execution.checkpoint_steps=2", out="gs://bucket/run[1]")
    assert usertune.verify("gs://bucket/run[1]")["guarantee"]
    assert not store.names("data[1]/.") and not store.names("run[1]/private/key")
    assert {name.split("/")[3] for name in store.names("run[1]/private/checkpoints/")} == {"4"}


@pytest.mark.slow
def test_a_large_model_in_a_bucket_is_read_by_the_tensor_and_released_there(store, tmp_path, config, base, monkeypatch):
    monkeypatch.setattr(reading, "MAX_KEPT_BYTES", 0)
    copy_folder(UPath(base), UPath("gs://bucket/base"))
    overrides = "tuning.method=lora", "privacy.seed=0"
    usertune.train(config, *overrides, "model.name=gs://bucket/base", out="gs://bucket/run")
    usertune.train(config, *overrides, out=tmp_path / "run")
    for name in ("model.safetensors", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"):
        assert UPath(f"gs://bucket/run/release/{name}").read_bytes() == (tmp_path / "run/release" / name).read_bytes()
    adapter = read_model(UPath("gs://bucket/run/release/adapter"))
    assert adapter.digest() == read_model(UPath(tmp_path / "run/release/adapter")).digest()
    UPath("gs://bucket/base/model.safetensors").write_bytes((tmp_path / "run/release/model.safetensors").read_bytes())
    with pytest.raises(ValueError, match="changed or removed while in use"):
        adapter.digest()
    assert store.unknown_requests == []


def test_shards_are_copied_to_disk_once_unless_they_do_not_fit(store, tmp_path, config, data, monkeypatch, caplog):
    for file in data.iterdir():
        UPath(f"gs://bucket/data/{file.name}").write_bytes(file.read_bytes())

    def reads_and_weights(out, steps):
        store.requests.clear()
        usertune.train(config, "data=gs://bucket/data", "privacy.seed=0", f"training.steps={steps}", out=tmp_path / out)
        reads = sum(operation == "read" and "tfrecord" in name for operation, name in store.requests)
        return reads, (tmp_path / out / "release" / "model.safetensors").read_bytes()

    (few_steps, _), (many_steps, weights) = reads_and_weights("few", 2), reads_and_weights("many", 12)
    assert many_steps == few_steps
    usage = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=10**9 * ("private" in str(path))))
    reads, same_weights = reads_and_weights("streamed", 12)
    assert reads > many_steps and same_weights == weights and "5,000 a second" in caplog.text


@pytest.mark.parametrize("status", [403, 404])
def test_an_archive_that_the_bucket_refuses_is_not_called_damaged(store, tmp_path, status):
    (archive := UPath("gs://bucket/Posts.xml.gz")).write_bytes(gzip.compress(b"<posts/>"))
    store.refusals = {"read": (status, "Not now.")}
    with pytest.raises(OSError):  # which a runner tries again, as it does not a DataError
        unpack(PackedFile(archive), UPath(tmp_path), lambda start: None)


def test_an_archive_that_times_out_is_not_called_damaged(tmp_path):
    def time_out(start):
        raise TimeoutError

    (archive := UPath(tmp_path / "Posts.xml.gz")).write_bytes(gzip.compress(b"<posts/>"))
    with pytest.raises(TimeoutError):
        unpack(PackedFile(archive), UPath(tmp_path / "scratch"), time_out)


@pytest.mark.parametrize("status", [403, 401])
def test_a_refusal_in_the_middle_of_a_job_is_one_message(store, tmp_path, capsys, status):
    (tmp_path / "rows.csv").write_text(ROWS)
    store.refusals = {"append": (status, "The caller may not create objects.")}
    assert main(["prepare", "table", str(tmp_path / "rows.csv"), "--out", "gs://bucket/data"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "may not create objects" in line or "Forbidden" in line
