"""Commands, config keys, functions and make targets may be added to. Nothing that was released may go or change."""

import pytest

from tests.released import stored
from tests.released.compatibility import breaking_changes, lost_fields
from tests.released.interface import current_interface


@pytest.fixture(scope="module")
def current():
    return current_interface()


@pytest.fixture
def released():
    return stored.read_json(stored.V1 / "interface.json")


@pytest.fixture
def doctored():
    return stored.read_json(stored.V1 / "interface.json")


def test_the_released_interface_is_still_there(released, current):
    assert breaking_changes(released, current) == []


def test_the_list_tells_the_keywords_that_a_source_takes_from_those_that_it_refuses(current):
    assert "user_field" in current["usertune.prepare('table')"]
    assert "user_field" not in current["usertune.prepare('tff')"]


def test_removals_are_found(released, doctored):
    del doctored["command verify"], doctored["command train"]["--only-copy"], doctored["make"]["demo"]
    assert breaking_changes(released, doctored) == [
        "command train: --only-copy is gone",
        "command verify is gone",
        "make: demo is gone",
    ]


@pytest.mark.parametrize(
    ("group", "name", "facts", "complaint"),
    [
        ("command plan", "--out", {"required": True}, "has become required"),
        ("command plan", "--seed", {"required": True}, "is new and required"),
        ("command plan", "--method", {"accepts": ["uls"]}, "no longer accepts els"),
        ("command verify", "argument 1", {"takes": "one"}, "changed `takes` from 'one or more' to 'one'"),
        ("config.privacy", "clip_norm", {"default": 0.5}, "changed `default` from 1.0 to 0.5"),
        ("config.privacy", "group_size", {"accepts": ["<int>", "<null>"]}, "no longer accepts median"),
        ("config.sweep", "budgets", {"accepts": ["<str>"]}, "no longer accepts <int>"),
        ("usertune.generate", "prompt", {"position": 2}, "changed `position` from 1 to 2"),
        ("usertune.generate", "prompt", {"passed_by": ["keyword"]}, "can no longer be passed by position"),
        ("pipelines.dataset", "PAIR_FIELD", {"value": "pair"}, "changed `value` from 'text_pair' to 'pair'"),
    ],
)
def test_an_incompatible_change_is_found(released, doctored, group, name, facts, complaint):
    doctored[group].setdefault(name, {}).update(facts)
    assert breaking_changes(released, doctored) == [f"{group}: {name} {complaint}"]


def test_additions_pass(released, doctored):
    doctored["command export"] = {"--out": {"required": True}}
    doctored["command plan"]["--seed"] = {"default": None}
    doctored["command plan"]["--steps"] |= {"required": False, "default": 40}
    doctored["config.training"]["optimizer"]["accepts"].append("lion")
    doctored["config.execution"]["dtype"]["accepts"] = ["<str>"]
    doctored["usertune.generate"]["max_new_tokens"] |= {"passed_by": ["position", "keyword"], "position": 2}
    assert breaking_changes(released, doctored) == []


def test_a_result_may_gain_fields_but_not_lose_one_or_change_its_type():
    result = {"runs": 2, "delta": None, "chosen": [{"loss": 3.5}]}
    assert lost_fields(result, {"runs": 3, "delta": 0.1, "chosen": [{"loss": 4, "new": 1}], "new": 1}) == []
    assert lost_fields(result, {"runs": [], "chosen": [{}]}) == [
        "chosen[].loss",
        "chosen[].loss (number)",
        "delta",
        "runs (number)",
    ]
