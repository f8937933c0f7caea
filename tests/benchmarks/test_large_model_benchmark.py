"""Rehearses the benchmark of a large model on a tiny one."""

import pytest

from benchmarks import large_model
from tests.trainer.saved_models import read_json

TINY = large_model.llama(vocabulary=64, width=32, inner_width=48, layers=2, heads=4, tied=True)


@pytest.mark.slow
def test_a_tiny_model_is_trained_and_released_and_misses_the_target(tmp_path, capsys):
    """Python's own memory is many times this checkpoint."""
    verdicts = large_model.run(TINY, tmp_path, ["release.dtype=base"])
    assert [verdict.met for verdict in verdicts] == [False, False]
    phases = [line.split()[1] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert phases == ["loading", "step", "export"]
    assert read_json(tmp_path / "run/release/config.json")["dtype"] == "bfloat16"


def test_a_tiny_model_is_compiled_and_fits():
    verdicts = large_model.compile_only(TINY, 16, [])
    assert len(verdicts) == 2 and all(verdict.met and verdict.measured > 0 for verdict in verdicts)
