"""A fault in the path, the disk or the optimizer loses no work, and releases nothing that is wrong."""

import json
import os
import random
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import usertune
from tests import tiny
from tests.released import stored
from tests.trainer.interruption import interrupt
from trainer.errors import TrainingError
from trainer.runs import checkpoints


def test_a_run_with_brackets_in_its_path_resumes_and_releases(tmp_path, config, monkeypatch):
    (tmp_path / "proj [old]").mkdir()
    monkeypatch.chdir(tmp_path / "proj [old]")
    interrupt(config, out="run[1]")
    assert usertune.train(config, out="run[1]")["epsilon"] == usertune.verify("run[1]")["epsilon"]


def test_a_checkpoint_of_version_1_is_read_under_brackets_too(tmp_path):
    files = stored.copy_to(tmp_path / "proj [old]")
    checkpoint = next(files.rglob("checkpoints/*/progress.json")).parent
    assert json.loads((checkpoint / "progress.json").read_text())["format_version"] == 1
    (clip_norm,) = checkpoints._read_arrays(checkpoints.UPath(checkpoint), ["clip_norm"])
    assert clip_norm > 0


def test_no_step_is_taken_if_a_checkpoint_cannot_be_read_back(tmp_path, config, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(checkpoints, "_read_arrays", fail)
    with pytest.raises(TrainingError, match="no step was taken"):
        usertune.train(config, out=tmp_path)
    assert not (tmp_path / "private" / "metrics").exists()


def test_no_step_is_taken_without_room_for_a_checkpoint(tmp_path, config, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="no room"):
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
        usertune.train(config, out=tmp_path)
    assert usertune.spent(tmp_path)["steps_done"] == 0 and usertune.train(config, out=tmp_path)["guarantee"]


def test_a_flipped_bit_anywhere_in_a_checkpoint_is_caught(tmp_path, config):
    run, rng = interrupt(config, out=tmp_path / "run"), random.Random(0)
    folder = checkpoints.UPath(run / "private" / "checkpoints")
    arrays = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    whole = arrays.read_bytes()
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        arrays.write_bytes(damaged)
        with pytest.raises(TrainingError, match="is damaged"):
            checkpoints.restore_weights(folder, 2, ["wte.weight"])
    with pytest.raises(TrainingError, match="is damaged"):
        usertune.train(config, out=run)
    arrays.write_bytes(whole)
    progress = folder / "2" / "progress.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"cursors": [[1, 0]]}))
    with pytest.raises(TrainingError, match="is damaged"):
        usertune.train(config, out=run)


@pytest.mark.parametrize("overrides", [("1e10",), ("1e10", "execution.checkpoint_steps=1"), ("100",)])
def test_a_diverged_run_releases_nothing_and_says_what_it_spent(tmp_path, config, overrides):
    learning_rate, *others = overrides
    budget = "privacy.noise_multiplier=null", "privacy.epsilon=3"
    for _ in ("the run", "the same command again"):
        with pytest.raises(TrainingError, match=r"diverged.*spent: ε = (3|2\.99\d*), δ = 0\.011"):
            usertune.train(config, f"training.learning_rate={learning_rate}", *budget, *others, out=tmp_path)
    assert not (tmp_path / "release").exists() and not (tmp_path / "private" / "key").exists()
    assert usertune.spent(tmp_path)["epsilon"] == pytest.approx(3, abs=0.02)


def test_a_release_whose_loss_is_not_a_number_gets_a_message(tmp_path, config):
    usertune.train(config, out=tmp_path)
    weights = tmp_path / "release" / "model.safetensors"
    save_file({name: np.full_like(weight, 1e30) for name, weight in load_file(weights).items()}, weights)
    for use in (usertune.evaluate, usertune.audit):
        with pytest.raises(TrainingError, match="diverged"):
            use(tmp_path)


def test_sigterm_during_the_last_checkpoint_stops_the_process(tmp_path, config, monkeypatch):
    save = checkpoints.save

    def save_under_sigterm(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        save(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(checkpoints, "save", save_under_sigterm)
        usertune.train(config, out=tmp_path)
    assert usertune.spent(tmp_path)["steps_done"] == 4 and usertune.train(config, out=tmp_path)["guarantee"]


def test_lost_weights_are_not_reported_as_a_model_and_the_remedy_works(tmp_path, config):
    usertune.train(config, out=tmp_path)
    released = tiny.snapshot(tmp_path / "release")
    (tmp_path / "release" / "model.safetensors").unlink()
    with pytest.raises(TrainingError, match=r"model.safetensors is missing.*delete"):
        usertune.train(config, out=tmp_path)
    shutil.rmtree(tmp_path / "release")
    usertune.train(config, out=tmp_path)
    assert tiny.snapshot(tmp_path / "release") == released


def test_an_audit_after_an_erasure_names_no_flag_that_it_lacks(tmp_path, config):
    data = tiny.write_users(tmp_path / "data", tiny.people(30))
    usertune.train(config, f"data={data}", out=tmp_path / "run")
    shutil.rmtree(data)
    tiny.write_users(data, tiny.people(29))
    with pytest.raises(TrainingError, match="changed since training") as raised:
        usertune.audit(tmp_path / "run")
    assert "--data" not in str(raised.value)
