"""The user-inference benchmark, on a tiny model."""

import sys

import pytest

from benchmarks import user_inference as benchmark
from pipelines.dataset import open_dataset
from tests import tiny


def users_of(folder, name):
    split = open_dataset(folder).split(name)
    return {split.user_id(user) for user in range(split.users)}


@pytest.mark.slow
def test_it_attacks_three_runs_with_the_same_outsiders_and_repeats_none(tmp_path, base, capsys, monkeypatch):
    data, out = tiny.write_users(tmp_path / "data", tiny.people(1500)), tmp_path / "out"
    arguments = [str(data), f"--out={out}", "--users=40", f"--model={base}", f"--length={tiny.LENGTH}"]
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    assert benchmark.main() == 0
    table = capsys.readouterr().out
    plain, private, thin = (row.strip("| ").split(" | ") for row in table.splitlines()[2:])
    assert float(plain[1]) >= 1 > 0.1 > float(thin[1])
    assert plain[-1] == thin[-1] == "none" and "%" in private[-1]
    outsiders = users_of(out / "few", "validation")
    assert outsiders == users_of(out / "all", "validation") and not outsiders & users_of(out / "all", "train")
    monkeypatch.setattr(benchmark, "usertune", None)
    assert benchmark.main() == 0 and capsys.readouterr().out == table
