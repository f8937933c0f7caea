"""Rehearses the benchmark of sampling on a tiny model."""

import numpy as np
import pytest
import transformers
from upath import UPath

from benchmarks import sampling
from trainer.inference.sampler import Sampler
from trainer.inference.settings import DecodingSettings
from trainer.models.storage import read_model


@pytest.mark.slow
def test_a_tiny_run_reports_the_median_of_its_ratios(base, capsys):
    (verdict,) = sampling.run(str(base), sampling.TINY)
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith(("| 1 ", "| 2 "))]
    assert len(rows) == 2 and verdict.measured == pytest.approx(np.median([float(row[4]) for row in rows]), abs=0.01)


@pytest.mark.slow
def test_both_sides_count_the_same_tokens_when_they_write_the_same(base):
    settings = DecodingSettings(9, [5, 18, 31], temperature=1.0, top_k=1)
    prompts = [np.random.default_rng(number).integers(0, 29, 1 + number % 7) for number in range(14)]
    ours = sampling.our_lengths(Sampler(read_model(UPath(base)), settings, 7), prompts, 0)
    theirs = sampling.peer_lengths(transformers.AutoModelForCausalLM.from_pretrained(base), settings, prompts, 4)
    assert sorted(ours) == sorted(theirs) and min(ours) < max(ours) == 9
