"""The timing from which a plan estimates a run's length."""

import pytest

from trainer.config import PrivacyConfig
from trainer.config_file import load_config
from trainer.models.starting import load_base_model
from trainer.step import compile_budget
from trainer.training.setup import set_up
from trainer.training.timing import time_device


@pytest.mark.parametrize(("buckets", "lengths"), [(None, range(16, 129, 16)), (16, range(8, 129, 8))])
def test_a_plan_does_not_pay_for_the_shapes_of_the_longest_runs_unless_they_are_set(
    base, monkeypatch, buckets, lengths
):
    monkeypatch.setattr(compile_budget, "seconds_of_arithmetic", lambda *_: 1e9)
    settings = {
        "data": "unused",
        "model": {"tokenizer": str(base), "layers": 1, "width": 16, "heads": 1, "sequence_length": 128},
        "tuning": {"method": "lora"},
        "privacy": {"method": "none", "batch_size": 1},
        "training": {"steps": 1},
        "execution": {"mesh": {"data": 1}, "buckets": buckets},
    }
    config = load_config(settings)
    setup = set_up(config, load_base_model(config)[0])
    speed = time_device(setup, PrivacyConfig(method="uls", noise_multiplier=1, cohort_size=256))
    assert speed.row_lengths == tuple(lengths)
