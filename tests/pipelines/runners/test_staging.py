"""A large local job keeps its shuffles in files, and writes the same bytes."""

import logging
import shutil
import types

import pytest
from apache_beam.runners.portability.fn_api_runner import execution
from upath import UPath

import usertune
from pipelines.dataset import DataError
from pipelines.runners import runner, staging
from tests.pipelines.runners import jobs

QUICK_JOBS = ("table", "turns", "decontaminate")
IN_TWO_PROCESSES = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]


@pytest.fixture
def always_staged(monkeypatch):
    monkeypatch.setattr(staging, "MIN_STAGED_BYTES", 0)


def stored(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir() if path.name != "manifest.json"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(pytest.param(name, [], marks=[] if name in QUICK_JOBS else pytest.mark.slow) for name in jobs.NAMES),
        *(pytest.param(name, IN_TWO_PROCESSES, marks=pytest.mark.slow) for name in QUICK_JOBS),
    ],
)
def test_a_staged_job_writes_the_same_bytes_and_leaves_nothing_else(tmp_path, monkeypatch, name, options):
    usual = jobs.run(name, UPath(tmp_path / "usual"))
    monkeypatch.setattr(staging, "MIN_STAGED_BYTES", 0)
    assert jobs.run(name, UPath(tmp_path / "staged"), options)["fingerprint"] == usual["fingerprint"]
    assert stored(tmp_path / "staged") == stored(tmp_path / "usual")


@pytest.mark.parametrize("name", QUICK_JOBS)
def test_the_runner_holds_no_block_of_a_staged_job(tmp_path, monkeypatch, name):
    held = []
    for buffer in (execution.ListBuffer, execution.GroupingBuffer):
        monkeypatch.setattr(
            buffer, "append", lambda self, data, append=buffer.append: held.append(data) or append(self, data)
        )

    def holds_a_block(folder):
        held.clear()
        jobs.run(name, UPath(tmp_path / folder))
        return any(b"\x28\xb5\x2f\xfd" in data for data in held)  # how every Zstandard frame begins

    assert holds_a_block("usual")
    monkeypatch.setattr(staging, "MIN_STAGED_BYTES", 0)
    assert not holds_a_block("staged")


def test_a_disk_that_is_too_small_is_refused_and_a_tight_one_warned_of(tmp_path, monkeypatch, always_staged, caplog):
    table = tmp_path / "rows.csv"
    table.write_text("user,text\n" + "".join(f"{number},some words\n" for number in range(100)))

    def prepare_with(share_free):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: types.SimpleNamespace(free=share_free * table.stat().st_size)
        )
        return usertune.prepare("table", table, tmp_path / "out")

    with pytest.raises(DataError, match=r"of disk.*Choose an --out on a larger disk"):
        prepare_with(0.1)
    assert not (tmp_path / "out").exists()
    assert prepare_with(2)["kept"] == 100 and "of disk" not in caplog.text
    assert prepare_with(1)["kept"] == 100 and "of disk" in caplog.text


def test_rows_from_python_are_never_staged(tmp_path, monkeypatch, always_staged):
    monkeypatch.delattr(staging, "staged")
    assert usertune.prepare("table", [{"user": "ann", "text": "hello"}], tmp_path / "out")["kept"] == 1


def test_making_a_pipeline_does_not_swallow_later_warnings(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    runner.make_pipeline([])
    logging.getLogger("a library").warning("still shown")
    assert "still shown" in capsys.readouterr().err
