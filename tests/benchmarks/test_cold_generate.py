"""Rehearses the benchmark of a cold `generate` on a tiny model."""

import pytest

from benchmarks import cold_generate
from tests import tiny


def test_both_processes_write_the_same_text_and_the_ratio_is_of_their_times(tmp_path, capsys):
    cold_generate.main(["--models", str(tiny.write_base(tmp_path, "llama")), "--prompt", "w3 w4", "--repeats", "1"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    (_, ours, theirs, _), (_, ratio, *_) = rows[1], rows[-1]
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), rel=0.02)


def test_a_peer_that_writes_another_text_is_not_compared(base, monkeypatch):
    monkeypatch.setattr(cold_generate, "time_process", lambda mode, *_: (1.0, mode))
    with pytest.raises(RuntimeError, match="did other work"):
        cold_generate.compare(str(base), "w3", 1)
