"""Runs what DataflowRunner stages, in other processes and in an environment that holds only the staged package."""

import subprocess

import pytest
from upath import UPath

from pipelines.partitioning.inspection import inspect
from tests import loopback
from tests.pipelines.runners import jobs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", jobs.NAMES)
def test_workers_write_the_bytes_of_a_local_run(name, service, store, workers, tmp_path):
    service.execute = workers
    with loopback.children_only_own_servers(tmp_path / "guard"):
        remote = jobs.run(name, UPath("gs://bucket/job"), service.options)
    local = jobs.run(name, UPath(tmp_path))

    assert len(service.jobs) == 1
    assert remote == inspect("gs://bucket/job/out") | {key: remote[key] for key in ("record",) if key in remote}
    assert remote["examples"] >= 100 and (remote["read"], remote["dropped"]) == (local["read"], local["dropped"])
    shards = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir() if file.name != "manifest.json"}
    assert {name: store.objects["bucket", f"job/out/{name}"].data for name in shards} == shards
    assert len(store.names("job/out/")) == len(shards) + 1

    probe = "import importlib.util as u, pipelines; print(pipelines.__file__, u.find_spec('tensorflow'))"
    found = subprocess.check_output([workers.python, "-c", probe], cwd=workers.folder, text=True).split()
    assert found[0].startswith(str(workers.folder)) and found[1] == "None"
