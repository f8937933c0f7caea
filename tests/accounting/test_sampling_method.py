"""What each sampling method answers, and that no other name passes for one."""

import json

import pytest

import accounting
from accounting import AccountingError, Mechanism, SamplingMethod, sampling_method
from accounting.planner import Facts

GROUP_SIZE = 6
FACTS = Facts(users=100, median_examples=8, pooled=700, norms={1: 1.0})

# A new method fails the tests below until its answers are written here.
ANSWERS = {
    SamplingMethod.ULS: {
        "name": "uls",
        "units_per_user": 1,
        "examples_per_unit": 6,
        "unit_name": "user",
        "size_key": "cohort_size",
        "default_group_size": 1,
        "group_size_affects_epsilon": False,
        "population": 100,
    },
    SamplingMethod.ELS: {
        "name": "els",
        "units_per_user": 6,
        "examples_per_unit": 1,
        "unit_name": "example",
        "size_key": "batch_size",
        "default_group_size": "median",
        "group_size_affects_epsilon": True,
        "population": 700,
    },
}

# Everything that takes a method, with valid values for its other arguments.
TAKES_A_METHOD = {
    Mechanism: {"divisor": 8, "steps": 10, "noise_multiplier": 1.0},
    accounting.epsilon: {"steps": 10, "noise_multiplier": 1.0, "delta": 1e-5},
    accounting.calibrate: {"steps": 10, "epsilon": 1.0, "delta": 1e-5},
    accounting.delta: {"steps": 10, "noise_multiplier": 1.0, "epsilon": 1.0},
    accounting.steps: {"noise_multiplier": 1.0, "epsilon": 1.0, "delta": 1e-5},
}
UNKNOWN_NAMES = ["dpsgd", "", "ul", "uls ", "uls,els"]
DIFFERENTLY_CASED = ["ULS", "ELS", "Uls", "elS"]
NOT_STRINGS = [None, 0, True, b"uls", ["els"], ("uls",), SamplingMethod]


@pytest.mark.parametrize("method", SamplingMethod)
def test_each_method_answers_every_question(method):
    assert ANSWERS[method] == {
        "name": str(method),
        "units_per_user": method.units_per_user(GROUP_SIZE),
        "examples_per_unit": method.examples_per_unit(GROUP_SIZE),
        "unit_name": method.unit_name,
        "size_key": method.size_key,
        "default_group_size": method.default_group_size,
        "group_size_affects_epsilon": method.group_size_affects_epsilon,
        "population": FACTS.population(method),
    }


@pytest.mark.parametrize("method", SamplingMethod)
def test_a_mechanism_made_from_a_name_gives_that_methods_answers(method):
    answers = ANSWERS[method]
    mechanism = Mechanism(answers["name"], rate=0.1, divisor=8, group_size=GROUP_SIZE, noise_multiplier=1.0, steps=10)
    assert mechanism.method is method
    assert mechanism.units_per_user == answers["units_per_user"]
    assert mechanism.examples_per_unit == answers["examples_per_unit"]


@pytest.mark.parametrize("method", SamplingMethod)
def test_a_method_is_stored_as_its_name_and_read_back(method):
    stored = json.loads(json.dumps(method))
    assert stored == ANSWERS[method]["name"]
    assert sampling_method(stored) is method
    assert sampling_method(method) is method


@pytest.mark.parametrize("method", SamplingMethod)
def test_epsilon_depends_on_the_group_size_just_where_the_method_says_so(method):
    run = {"method": method, "rate": 0.1, "steps": 10, "noise_multiplier": 2.0, "delta": 1e-5}
    differs = accounting.epsilon(**run, group_size=GROUP_SIZE) != accounting.epsilon(**run, group_size=1)
    assert differs == method.group_size_affects_epsilon


@pytest.mark.parametrize("name", [*UNKNOWN_NAMES, *DIFFERENTLY_CASED, *NOT_STRINGS], ids=repr)
@pytest.mark.parametrize("function", TAKES_A_METHOD)
def test_any_other_name_is_refused(function, name):
    with pytest.raises(AccountingError) as refusal:
        function(method=name, rate=0.1, group_size=2, **TAKES_A_METHOD[function])
    assert str(refusal.value) == f"method is {name!r}: give 'uls' or 'els'."
