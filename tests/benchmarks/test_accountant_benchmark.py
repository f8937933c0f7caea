"""The accountant's benchmark, in settings that dp-accounting finishes quickly."""

import pytest

import accounting
from accounting import composition
from benchmarks import accountant
from benchmarks.accountant import Calibration, Comparison, Setting

ULS, ELS = Setting("uls", 4, 0.01, 100, 0.1, 1e-5), Setting("els", 2, 0.002, 100, 0.03, 1e-5)


def test_both_accountants_find_the_same_noise(capsys):
    _, excess, memory = accountant.run([ULS, ELS], [ELS], rounds=1)
    assert excess.met and memory.measured > 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    for setting, (_, ours, _, theirs, *_) in zip([ULS, ELS], rows, strict=True):
        assert float(ours) == accounting.calibrate(**setting._asdict()) == pytest.approx(float(theirs), rel=0.01)


def test_a_round_gains_nothing_from_the_one_before():
    accountant.calibrate_ours(ULS)
    first = composition._cached_epsilon.cache_info()
    accountant.calibrate_ours(ULS)
    assert composition._cached_epsilon.cache_info() == first


def test_a_ratio_is_the_median_and_range_over_the_rounds():
    ours, default, tuned = ([Calibration(1.5, one) for one in times] for times in ([1, 2, 4], [30, 20, 80], [2, 2, 2]))
    row = accountant.table_row(Comparison(ULS, 0.01, ours, default, tuned))
    assert row.endswith("| 1.5 | 2 s | 1.5 | 30 s | 20.0 (10.0 to 30.0) | 0.01 | 2 s | 1.0 (0.5 to 2.0) |")
