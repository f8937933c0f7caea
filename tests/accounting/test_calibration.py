"""The noise multiplier for a target ε, and the targets that are refused."""

import pytest

from accounting import NOISE_DIGITS, AccountingError, calibrate, epsilon, round_up


@pytest.mark.parametrize(
    ("method", "rate", "group_size", "steps", "target", "delta"),
    [
        ("uls", 64 / 8700, 1, 40, 8, 5e-5),
        ("uls", 0.01, 1, 2000, 0.05, 1e-6),
        ("uls", 1, 1, 1, 1, 1e-11),
        ("uls", 0.2, 4, 10, 1000, 1e-4),
        ("els", 0.01, 16, 2000, 4, 1e-6),
        ("els", 0.05, 4, 50, 100, 1e-5),
        ("els", 0.01, 1024, 100, 2, 1e-6),
        pytest.param("uls", 0.001, 1, 10**6, 4, 1e-6, marks=pytest.mark.slow),
    ],
)
def test_the_noise_meets_the_target_and_a_thousandth_less_does_not(method, rate, group_size, steps, target, delta):
    settings = {"method": method, "rate": rate, "group_size": group_size, "steps": steps, "delta": delta}
    noise = calibrate(**settings, epsilon=target)
    assert epsilon(**settings, noise_multiplier=noise) <= target
    assert epsilon(**settings, noise_multiplier=noise * 0.999) > target
    assert noise == round_up(noise, NOISE_DIGITS)


def test_it_recovers_the_noise_of_a_reference_value():
    noise = calibrate(method="els", rate=0.01, group_size=4, steps=2000, epsilon=4.769, delta=1e-6)
    assert noise == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 1e-9}, "epsilon.*cannot be reached"),
        (
            {"epsilon": 0.002, "method": "els", "rate": 1, "group_size": 8192, "steps": 1000},
            "cannot be reached",
        ),
        ({"rate": 1e-9}, "next to no noise"),
        ({"epsilon": 1e300}, "next to no noise"),
        ({"delta": 1e-20}, "raise delta"),
        ({"steps": 10**400}, "steps"),
        *(({"epsilon": bad}, "epsilon is") for bad in (0, -1, float("inf"), float("nan"), True, "8")),
        ({"delta": 0}, "delta is"),
        ({"rate": 2}, "rate is"),
    ],
)
def test_refusals(change, message):
    settings = {"method": "uls", "rate": 0.1, "steps": 10, "epsilon": 1, "delta": 1e-6}
    with pytest.raises(AccountingError, match=message):
        calibrate(**settings | change)
