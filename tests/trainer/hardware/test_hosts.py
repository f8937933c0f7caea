"""Several hosts, signals and buckets, with real processes."""

import json

import numpy as np
import pytest
from upath import UPath

import usertune
from pipelines.dataset import claim
from tests import object_store, tiny
from tests.trainer.processes import endings, launched, wait_until
from trainer.files import copy_folder
from trainer.privacy.secret import Secret


def assert_as_on_one_host(run, folder, config, *overrides, key=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Secret, "fresh", lambda: Secret(bytes.fromhex(key)))
        result = usertune.train(config, *overrides, out=folder / "alone")
    weights, expected = (tiny.flat(tiny.released_weights(path)) for path in (run, folder / "alone"))
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    return result


@pytest.fixture
def lengthy(config):
    """SGD, since Adam magnifies rounding where a gradient is near zero."""
    config["training"] = {"steps": 60, "optimizer": "sgd", "learning_rate": 0.01}
    config["execution"]["checkpoint_steps"] = 2
    return config


@pytest.mark.slow
def test_two_hosts_resume_after_one_is_killed_and_end_as_one_host_does(tmp_path, lengthy):
    run = tmp_path / "run"
    with launched(tmp_path, lengthy, out=run, hosts=2) as jobs:
        wait_until(lambda: (run / "private/metrics/000000003.jsonl").exists(), jobs)
        jobs[1].kill()
        assert jobs[0].wait(timeout=300) != 0
    assert not (run / "release").exists()
    key = json.loads((run / "private" / "key").read_text())["key"]
    with launched(tmp_path, lengthy, "execution.mesh.fsdp=4", out=run, hosts=2, devices=2) as jobs:
        (leader, log), (follower, _) = endings(jobs)
    assert "on 2 hosts (data 1, fsdp 4)" in log
    assert "resuming after" in log
    assert json.loads(leader) == json.loads(follower)
    assert assert_as_on_one_host(run, tmp_path, lengthy, key=key)["epsilon"] == json.loads(leader)["epsilon"]
    assert usertune.verify(run)["guarantee"]


@pytest.mark.slow
def test_sigterm_to_one_host_saves_and_stops_all_and_one_host_can_go_on(tmp_path, lengthy):
    run = tmp_path / "run"
    pretraining = f"data={tiny.write_public(tmp_path / 'public')}", "privacy={method: none, batch_size: 5}"
    with launched(tmp_path, lengthy, *pretraining, out=run, hosts=2) as jobs:
        wait_until(lambda: (run / "private/metrics").exists(), jobs)
        jobs[1].terminate()
        (_, log), _ = endings(jobs, status=143)
    (checkpoint,) = run.glob("private/checkpoints/*")
    assert f"Stopped and saved after step {checkpoint.name}." in log
    assert int(checkpoint.name) < 60
    usertune.train(lengthy, *pretraining, out=run)
    assert_as_on_one_host(run, tmp_path, lengthy, *pretraining)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "message"),
    [("privacy.noise_multiplier=2", "disagree on the config"), ("--out={folder}/other", "cannot see the run")],
)
def test_hosts_that_differ_all_refuse(tmp_path, config, difference, message):
    only_on_last = [difference.format(folder=tmp_path)]
    with launched(tmp_path, config, out=tmp_path / "run", hosts=2, only_on_last=only_on_last) as jobs:
        assert all(message in log for _, log in endings(jobs, status=2))


@pytest.mark.slow
def test_a_run_in_a_slow_bucket_is_killed_and_resumes(tmp_path, lengthy, data, monkeypatch):
    monkeypatch.setattr(claim, "LEASE_SECONDS", 0.5)
    lengthy["training"]["steps"], lengthy["execution"]["checkpoint_steps"] = 30, 10
    with object_store.running(latency=0.03) as store:
        copy_folder(UPath(data), UPath("gs://bucket/data"))
        with launched(tmp_path, lengthy, "data=gs://bucket/data", out="gs://bucket/run") as jobs:
            wait_until(lambda: store.names("run/private/checkpoints/10/progress.json"), jobs)
        assert not store.names("run/release")
        key = json.loads(store.objects["bucket", "run/private/key"].data)["key"]
        usertune.train(lengthy, "data=gs://bucket/data", out="gs://bucket/run")
        assert not store.names("run/private/key")
        assert usertune.verify("gs://bucket/run")["guarantee"]
        copy_folder(UPath("gs://bucket/run/release"), UPath(tmp_path / "fetched/release"))
    assert_as_on_one_host(tmp_path / "fetched", tmp_path, lengthy, key=key)
