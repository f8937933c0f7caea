"""The mechanism's validation, the accountant's limits, and the small helpers."""

import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accounting import AccountingError, Mechanism, composed_epsilon, default_delta, epsilon, epsilon_of, round_up

VALID = Mechanism(method="els", rate=0.1, divisor=8, group_size=2, noise_multiplier=1.0, steps=10)
NEVER_VALID = [math.nan, math.inf, -1, 0, True, "1", None]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            (field.name, value)
            for field in dataclasses.fields(Mechanism)
            for value in NEVER_VALID
            if value is not field.default
        ),
        ("method", "ULS"),
        ("rate", 1.0000001),
        ("divisor", 8.0),
        ("group_size", 1.5),
        ("steps", 1e3),
        ("noise_multiplier", 10**400),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(AccountingError, match=f"^{field} is .*: give"):
        dataclasses.replace(VALID, **{field: value})


def test_it_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        VALID.noise_multiplier = 0.0


def test_numpy_numbers_become_plain_ones_that_survive_json():
    mechanism = Mechanism("uls", np.float32(0.1), np.int64(8), np.int32(2), np.float32(1.1), np.uint8(200))
    assert Mechanism(**json.loads(json.dumps(dataclasses.asdict(mechanism)))) == mechanism


def test_the_method_and_the_function_agree():
    expected = epsilon(method="els", rate=0.1, group_size=2, steps=10, noise_multiplier=1.0, delta=1e-5)
    assert epsilon_of(VALID, 1e-5) == expected


@pytest.mark.parametrize("delta", [*NEVER_VALID, 1])
def test_a_bad_delta_is_named(delta):
    with pytest.raises(AccountingError, match=r"^delta is"):
        epsilon_of(VALID, delta)


@pytest.mark.parametrize(
    ("change", "delta", "message"),
    [
        ({}, 1e-16, "rounding error.*raise delta"),
        ({"steps": 10**6}, 1e-11, "rounding error.*fewer steps"),
        ({"steps": 10**7 + 1}, 1e-3, "steps is"),
        ({"group_size": 10**9}, 1e-6, "group_size is"),
        ({"noise_multiplier": 1e-7}, 1e-6, "noise_multiplier is"),
    ],
)
def test_what_cannot_be_accounted_is_refused(change, delta, message):
    with pytest.raises(AccountingError, match=message):
        epsilon_of(dataclasses.replace(VALID, **change), delta)


def test_no_mechanisms_is_refused():
    with pytest.raises(AccountingError, match="empty"):
        composed_epsilon([], 1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", [{"rate": 1e-300}, {"noise_multiplier": 1e300}])
def test_a_run_that_reveals_less_than_delta_costs_nothing(change):
    assert epsilon_of(dataclasses.replace(VALID, **change), 1e-6) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_tiny_noise_costs_what_being_sampled_in_every_step_does(noise):
    # All 10 steps include the user with probability 2⁻¹⁰, far above δ, and each then loses about 1 / 2σ².
    least = 10 / (2 * noise**2)
    assert least <= epsilon_of(Mechanism("uls", 0.5, 1, 1, noise, 10), 1e-6) <= 1.03 * least


def test_default_delta():
    assert default_delta(1024) == pytest.approx(2**-11)
    for users in (1, 0, -5, 2.0, True):
        with pytest.raises(AccountingError, match="users is"):
            default_delta(users)


@pytest.mark.parametrize(
    ("value", "digits", "expected"),
    [
        (2.95501, 4, 2.956),
        (0.1, 4, 0.1),
        (8.0, 2, 8.0),
        (9.9991, 4, 10.0),
        (1.231e-7, 3, 1.24e-7),
        (0.0, 4, 0.0),
    ],
)
def test_round_up_keeps_significant_digits(value, digits, expected):
    assert round_up(value, digits) == expected


@given(st.floats(1e-30, 1e30), st.integers(1, 8))
def test_round_up_never_rounds_down(value, digits):
    assert value <= round_up(value, digits) <= value * (1 + 10.0 ** (1 - digits))
