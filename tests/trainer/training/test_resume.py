"""A resume replays, one key yields one release, and one job owns a run."""

import json
import logging
import shutil
import signal
import stat
import subprocess
import sys
import time
import uuid

import numpy as np
import pytest
from upath import UPath

import usertune
from pipelines.dataset import claim
from tests import tiny
from tests.trainer import combinations
from tests.trainer.interruption import interrupt
from trainer.errors import TrainingError
from trainer.files import copy_folder, files_under
from trainer.privacy.secret import Secret
from trainer.runs import checkpoints
from trainer.runs.claim import claim as claim_run

ELS = ("privacy={method: els, epsilon: 5, batch_size: 12, group_size: 2}",)


def key_of(run):
    return bytes.fromhex(json.loads((run / "private" / "key").read_text())["key"])


def assert_same_weights(first, second, atol=0):
    first, second = (tiny.flat(tiny.released_weights(run)) for run in (first, second))
    np.testing.assert_allclose(first, second, rtol=0, atol=atol)


def test_a_run_killed_with_sigkill_resumes_to_the_same_weights_and_epsilon(tmp_path, config, monkeypatch):
    config["training"]["steps"] = 150
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    run = tmp_path / "killed"
    command = [sys.executable, "-m", "usertune", "train", tmp_path / "config.yaml", "--out", run]
    with subprocess.Popen([*command, "execution.checkpoint_steps=1"], stderr=subprocess.DEVNULL) as job:
        while not any(run.glob("private/metrics/*3.jsonl")):
            assert job.poll() is None
            time.sleep(0.01)
        job.send_signal(signal.SIGSTOP)
        with pytest.raises(TrainingError, match="Another job"):
            usertune.train(config, out=run)
        job.kill()
    assert not (run / "release").exists()
    key = key_of(run)
    resumed = usertune.train(config, out=run)
    monkeypatch.setattr(Secret, "fresh", lambda: Secret(key))
    straight = usertune.train(config, out=tmp_path / "straight")
    assert resumed["guarantee"]
    assert resumed["epsilon"] == straight["epsilon"]
    assert_same_weights(run, tmp_path / "straight")
    logged = [json.loads(line) for path in sorted(run.glob("private/metrics/*.jsonl")) for line in path.open()]
    assert [record["step"] for record in logged] == list(range(1, 151))


@pytest.mark.parametrize(
    "overrides",
    [
        (*ELS, "privacy.seed=1", "training.optimizer=adafactor", "training.decay=cosine", "training.warmup_steps=1"),
        ("privacy.seed=1", "tuning.method=lora", "training.optimizer=sgd", "training.weight_decay=0.1"),
        ("privacy={method: none, batch_size: 4}", "training.optimizer=tensor_adam"),
        ("privacy={method: none, batch_size: 4}", "data={public}"),
    ],
    ids=["els-adafactor", "lora-sgd", "plain", "pretraining"],
)
def test_every_kind_of_run_resumes_exactly(tmp_path, config, overrides):
    overrides = [item.replace("{public}", str(tmp_path / "public")) for item in overrides]
    tiny.write_public(tmp_path / "public")
    usertune.train(config, *overrides, out=interrupt(config, *overrides, out=tmp_path / "resumed"))
    usertune.train(config, *overrides, out=tmp_path / "straight")
    assert_same_weights(tmp_path / "resumed", tmp_path / "straight")


@pytest.mark.parametrize("combination", combinations.ALL)
def test_every_method_resumes_exactly(tmp_path, config, families, combination):
    overrides = *combinations.resolved(combination, families), "privacy.seed=1"
    usertune.train(config, *overrides, out=interrupt(config, *overrides, out=tmp_path / "resumed"))
    usertune.train(config, *overrides, out=tmp_path / "straight")
    assert_same_weights(tmp_path / "resumed", tmp_path / "straight")
    resumed, straight = (
        [
            json.loads(line)["clip_norm"]
            for path in sorted(tmp_path.glob(f"{run}/private/metrics/*"))
            for line in path.open()
        ]
        for run in ("resumed", "straight")
    )
    assert resumed == straight


def test_a_resume_may_change_the_execution(tmp_path, config):
    run = interrupt(config, "privacy.seed=1", out=tmp_path / "resumed")
    usertune.train(config, "privacy.seed=1", "execution.mesh={data: 2, fsdp: 4}", out=run)
    usertune.train(config, "privacy.seed=1", out=tmp_path / "straight")
    assert_same_weights(run, tmp_path / "straight", atol=1e-5)


def test_a_resume_may_change_nothing_else(tmp_path, config, base):
    other_data = tiny.write_users(tmp_path / "other", tiny.people(61))
    other_model = usertune.train(config, out=tmp_path / "model")["release"]
    run = interrupt(config, out=tmp_path / "run")
    reshaped = shutil.copytree(base, tmp_path / "reshaped")
    (reshaped / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | {"n_head": 4}))
    before = tiny.snapshot(run)
    changes = {
        f"model.name={reshaped}": "not the model",
        "training.steps=5": "`training.steps` was 4",
        "training.learning_rate=0.5": "`training.learning_rate`",
        "privacy.noise_multiplier=2": "`privacy.noise_multiplier`",
        "privacy.seed=0": "`privacy.seed`",
        "privacy.selection=longest": "`privacy.selection`",
        "privacy.clipping=adaptive": "`privacy.clipping`",
        "model.window=start": "`model.window`",
        f"data={other_data}": "not the dataset",
        f"model.name={other_model}": "not the model",
    }
    for override, message in changes.items():
        with pytest.raises(TrainingError, match=message):
            usertune.train(config, override, out=run)
    assert tiny.snapshot(run) == before


def test_the_key_is_private_stays_in_its_file_and_is_destroyed(tmp_path, config, capfd, caplog):
    caplog.set_level(logging.DEBUG, "usertune")
    run = interrupt(config, out=tmp_path / "run")
    key = key_of(run)
    assert stat.S_IMODE((run / "private" / "key").stat().st_mode) == 0o600
    assert stat.S_IMODE((run / "private").stat().st_mode) == 0o700
    first = usertune.train(config, out=run)
    finished = tiny.snapshot(run)
    written = b"".join(finished.values()) + "".join([*capfd.readouterr(), caplog.text]).encode()
    assert key not in written
    assert key.hex().encode() not in written
    assert repr(key).encode() not in written
    assert usertune.train(config, out=run) == first
    assert tiny.snapshot(run) == finished


def test_a_lost_key_is_never_replaced(tmp_path, config):
    run, other = (interrupt(config, out=tmp_path / name) for name in ("run", "other"))
    assert key_of(run) != key_of(other)
    (run / "private" / "key").unlink()
    with pytest.raises(TrainingError, match="is gone"):
        usertune.train(config, out=run)
    shutil.copy(other / "private" / "key", run / "private")
    with pytest.raises(TrainingError, match="no longer match"):
        usertune.train(config, out=run, only_copy=True)


def test_an_edited_plan_does_not_resume(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    plan = json.loads((run / "private" / "run.json").read_text())
    plan["charges"][-1]["mechanism"]["noise_multiplier"] = 0.01
    (run / "private" / "run.json").write_text(json.dumps(plan))
    with pytest.raises(TrainingError, match="no longer match"):
        usertune.train(config, out=run)


def test_two_releases_of_one_run_do_not_verify_together(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    backup = shutil.copytree(run, tmp_path / "backup")
    usertune.train(config, out=run)
    usertune.train(config, "execution.dtype=bfloat16", out=backup, only_copy=True)
    assert usertune.verify(run, run) == usertune.verify(run) | {"runs": 2}
    with pytest.raises(TrainingError, match="different releases of one run"):
        usertune.verify(run, backup)
    usertune.train(config, f"model.name={run}", out=tmp_path / "child")
    with pytest.raises(TrainingError, match="different releases of one run"):
        usertune.verify(tmp_path / "child", backup)


@pytest.mark.parametrize("after", [1, 4])
def test_a_job_whose_folder_is_renamed_stops_and_only_the_renamed_run_releases(tmp_path, config, monkeypatch, after):
    run, save = tmp_path / "run", checkpoints.save

    def save_and_rename(folder, progress, state):
        save(folder, progress, state)
        if progress.step == after:
            run.rename(tmp_path / "renamed")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="moved or deleted"):
        patch.setattr(checkpoints, "save", save_and_rename)
        usertune.train(config, "execution.checkpoint_steps=1", out=run)
    assert not run.exists()
    assert usertune.train(config, out=tmp_path / "renamed")["guarantee"]


def test_another_runs_release_is_not_reported_as_this_ones(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    usertune.train(config, "privacy={method: none, batch_size: 4}", out=tmp_path / "plain")
    shutil.copytree(tmp_path / "plain" / "release", run / "release")
    with pytest.raises(TrainingError, match="belongs to another run"):
        usertune.train(config, out=run)


def test_a_backup_does_not_resume_even_if_it_gets_the_originals_inodes(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    backup = shutil.copytree(run, tmp_path / "backup")
    shutil.copytree(backup, run, dirs_exist_ok=True)
    with pytest.raises(TrainingError, match="is a copy"):
        usertune.train(config, out=run)


def test_a_copy_of_a_run_does_not_resume_but_a_renamed_run_does(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    backup = shutil.copytree(run, tmp_path / "backup")
    with pytest.raises(TrainingError, match="is a copy"):
        usertune.train(config, out=backup)
    assert usertune.train(config, out=run.rename(tmp_path / "renamed"))["guarantee"]
    with pytest.raises(TrainingError, match="is a copy"):
        usertune.train(config, out=backup.rename(run))
    assert usertune.train(config, out=run, only_copy=True)["guarantee"]


def test_a_crash_after_the_last_step_needs_no_key(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run", after=4)
    (run / "private" / "key").unlink()
    assert usertune.train(config, out=run)["steps"] == 4
    assert usertune.verify(run)["guarantee"]


def test_a_damaged_checkpoint_is_named(tmp_path, config):
    run = interrupt(config, out=tmp_path / "run")
    arrays = run / "private/checkpoints/2/state.npz"
    arrays.write_bytes(arrays.read_bytes()[:10])
    with pytest.raises(TrainingError, match="checkpoints/2 is damaged"):
        usertune.train(config, out=run)


@pytest.fixture
def bucket():
    return UPath(f"memory://{uuid.uuid4().hex}")


def test_a_run_in_a_bucket_resumes_verifies_and_evaluates(tmp_path, config, data, base, bucket):
    local = usertune.train(config, "privacy.seed=1", out=tmp_path / "local")
    copy_folder(UPath(data), bucket / "data")
    copy_folder(UPath(base), bucket / "base")
    remote = [f"data={bucket / 'data'}", f"model.name={bucket / 'base'}", "privacy.seed=1"]
    run = interrupt(config, *remote, out=str(bucket / "run"))
    assert usertune.train(config, *remote, out=run)["epsilon"] == local["epsilon"]
    copy_folder(UPath(run) / "release", UPath(tmp_path / "fetched" / "release"))
    assert_same_weights(tmp_path / "fetched", tmp_path / "local")
    assert usertune.evaluate(run) == usertune.evaluate(tmp_path / "local")


def test_a_copy_in_a_bucket_does_not_resume(config, bucket):
    run = UPath(interrupt(config, out=str(bucket / "run")))
    for name, file in files_under(run).items():
        (bucket / "copy" / name).write_bytes(file.read_bytes())
    with pytest.raises(TrainingError, match="is a copy"):
        usertune.train(config, out=str(bucket / "copy"))
    usertune.train(config, out=str(run))
    assert not (run / "private" / "key").exists()
    assert usertune.verify(str(run))["guarantee"]


def test_a_live_lease_blocks_and_a_dead_one_lapses(bucket, monkeypatch):
    monkeypatch.setattr(claim, "LEASE_SECONDS", 1.0)
    with claim_run(bucket) as confirm:
        with pytest.raises(TrainingError, match="Another job"), claim_run(bucket):
            pass
        confirm()
    monkeypatch.setattr(claim, "_send_heartbeats", lambda *_: None)
    with claim_run(bucket) as confirm_stalled, claim_run(bucket) as confirm_successor:
        confirm_successor()
        with pytest.raises(TrainingError, match="Another job"):
            confirm_stalled()
