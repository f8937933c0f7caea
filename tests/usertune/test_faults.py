"""A full disk, an old terminal, a strange name or an absurd size gives one message, and never a traceback."""

import contextlib
import io
import json
import os
import resource
import signal
import sys

import pytest

import usertune
from pipelines.dataset import DataError
from pipelines.runners import runner
from tests import tiny
from usertune.cli import main

ROWS = "user,text\n" + "".join(f"user{n % 50},message number {n}\n" for n in range(2000))
EPSILON = ["epsilon", "--method", "uls", "--rate", "0.1", "--steps", "4", "--noise", "1", "--delta", "1e-5"]


@pytest.fixture
def config_file(tmp_path, config):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    return tmp_path / "config.yaml"


@pytest.fixture
def refusal_of(capsys):
    """Runs a command that must exit 2, and returns its message."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        err = capsys.readouterr().err
        assert status == 2 and "Traceback" not in err
        return err.splitlines()[-1]

    return run


@contextlib.contextmanager
def files_limited_to(size):
    """Makes a write past this size fail in this process and its children, as it would on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("beam", [(), ("--", "--direct_num_workers=2")], ids=["one process", "workers"])
def test_prepare_on_a_full_disk(tmp_path, refusal_of, beam):
    (tmp_path / "rows.csv").write_text(ROWS)
    with files_limited_to(20_000):
        message = refusal_of("prepare", "table", tmp_path / "rows.csv", "--out", tmp_path / "data", *beam)
    assert "no room" in message and not (tmp_path / "data").exists()


@pytest.mark.slow
def test_train_and_sweep_on_a_full_disk_stop_and_later_go_on(tmp_path, config_file, sweep_settings, refusal_of):
    sweep_file = tmp_path / "sweep.yaml"
    sweep_file.write_text(json.dumps(sweep_settings | {"sweep": sweep_settings["sweep"] | {"methods": ["uls"]}}))
    for command, file in {"train": config_file, "sweep": sweep_file}.items():
        # The first compiles, so that the limit tears no entry of the cache that the tests share.
        assert main([command, str(file), "--out", str(tmp_path / f"{command}-first")]) == 0
        arguments = [command, str(file), "--out", str(tmp_path / command)]
        with files_limited_to(50_000):
            message = refusal_of(*arguments)
        assert "no room" in message and str(tmp_path / command) in message
        assert main(arguments) == 0


def test_a_second_prepare_into_one_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text(ROWS)
    run, second_job = runner.run, []

    def run_while_another_tries(*arguments):
        monkeypatch.setattr(runner, "run", run)
        with pytest.raises(DataError, match="Another job is writing") as refused:
            usertune.prepare("table", tmp_path / "rows.csv", tmp_path / "data", validation_share=0.5)
        second_job.append(refused)
        run(*arguments)

    monkeypatch.setattr(runner, "run", run_while_another_tries)
    assert usertune.prepare("table", tmp_path / "rows.csv", tmp_path / "data")["kept"] == 2000 and second_job
    assert not list((tmp_path / "data").glob(".*"))


@pytest.mark.parametrize("writes", [2, 3])
def test_a_plan_that_is_killed_around_writing_its_file_can_be_repeated(tmp_path, monkeypatch, writes):
    options = {"users": 1000, "examples": 9000, "steps": 4, "budget": 8, "out": tmp_path / "plan.yaml"}
    usertune.plan(epsilon=8, **options)
    replace, done = os.replace, []

    def replace_and_die(*arguments):
        replace(*arguments)
        done.append(arguments)
        if len(done) == writes:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_and_die)
        usertune.plan(epsilon=4, **options)
    assert usertune.plan(epsilon=4, **options)["epsilon"] == 4


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "ascii"])
def test_a_terminal_without_greek_gets_the_letters_names(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(EPSILON) == 0
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert b"epsilon = " in terminal.buffer.getvalue() and b"show the epsilon" in terminal.buffer.getvalue()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("arguments", [EPSILON, ["--help"]])
def test_stdout_on_a_full_device(refusal_of, monkeypatch, arguments):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in refusal_of(*arguments)


def test_a_name_that_is_not_utf_8(tmp_path, refusal_of):
    (tmp_path / "in").mkdir()
    (file := tmp_path / "in" / os.fsdecode(b"caf\xe9.csv")).write_text(ROWS)
    for named in (file, file.parent):
        assert "caf\\xe9.csv is not valid UTF-8" in refusal_of("prepare", "table", named, "--out", tmp_path / "data")


def test_a_truncated_metrics_file_is_named_and_the_remedy_works(tmp_path, config, refusal_of):
    usertune.train(config, out=tmp_path)
    (metrics,) = (tmp_path / "private" / "metrics").glob("*.jsonl")
    metrics.write_bytes(metrics.read_bytes()[:-20])
    assert f"{metrics} is truncated" in refusal_of("report", tmp_path)
    metrics.unlink()
    assert main(["report", str(tmp_path)]) == 0


@pytest.mark.parametrize("value", ["2024-13-45", "!!int ten", "!!bool maybe", "!!timestamp soon"])
def test_a_value_that_yaml_cannot_build(tmp_path, config_file, refusal_of, value):
    assert "not valid YAML" in refusal_of("train", config_file, f"training.steps={value}", "--out", tmp_path / "run")
    config_file.write_text(f"training: {{steps: {value} }}")
    assert "not valid YAML" in refusal_of("train", config_file, "--out", tmp_path / "run")


@pytest.mark.parametrize(
    "override",
    [
        "privacy.group_size=2000000000",
        "execution.microbatch_size=2000000000",
        "model.width=2000000000",
        "model.vocabulary_size=2000000000",
        "model.layers=1000000",
        "model.sequence_length=100000000",
        "tuning.rank=2000000000",
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(tmp_path, config_file, base, refusal_of, override):
    scratch = f"model={{tokenizer: {base}, layers: 1, width: 8, heads: 1, sequence_length: {tiny.LENGTH}}}"
    message = refusal_of("train", config_file, scratch, override, "--out", tmp_path / "run")
    assert f"`{override.partition('=')[0]}` is" in message and "the limit" in message


def test_a_model_larger_than_the_machine_is_refused(tmp_path, config_file, base, refusal_of):
    scratch = f"model={{tokenizer: {base}, layers: 1000, width: 65536, heads: 1}}"
    assert "for its weights alone" in refusal_of("train", config_file, scratch, "--out", tmp_path / "run")
