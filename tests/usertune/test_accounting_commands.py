import json
import re

import pytest
from scipy.stats import norm

import usertune
from usertune.cli import main

SETTINGS = "--rate 0.01 --steps 2000 --delta 1e-6"


@pytest.fixture
def run(capsys):
    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [("els --group-size 4", 14.535), ("uls --group-size 4", 2.955), ("uls", 2.955)],
)
def test_epsilon(run, options, expected):
    status, out, _ = run(f"epsilon --method {options} {SETTINGS} --noise 1 --json")
    assert status == 0
    assert json.loads(out)["epsilon"] == pytest.approx(expected, abs=0.003)


def test_delta_and_steps_find_a_reference_value_again(run):
    known = "--method els --group-size 4 --rate 0.01 --noise 2 --epsilon 4.769"
    assert json.loads(run(f"delta {known} --steps 2000 --json")[1])["delta"] == pytest.approx(1e-6, rel=0.01)
    assert run(f"steps {known} --delta 1e-6")[1].startswith("2,000 steps")


def test_the_risk_of_the_reference_run_is_given_in_json_in_words_and_in_python(run):
    settings = {"method": "uls", "rate": 64 / 8711, "steps": 40, "delta": 8711**-1.1}
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    risk = json.loads(run(f"epsilon {flags} --noise 0.38599 --json")[1])["risk"]
    assert {rate: f"{100 * share:.3g}" for rate, share in risk.items()} == {
        "0.001": "2.29",
        "0.01": "6.45",
        "0.1": "20.7",
    }
    assert usertune.risk(**settings, noise_multiplier=0.38599) == risk
    assert run(f"epsilon {flags} --noise 0.38599")[1].splitlines()[1] == (
        "An attacker who wrongly accuses 1% of the people who are not in the data can detect at most 6.5% of those "
        "who are."
    )


def test_calibrate_and_steps_give_the_risk_of_what_they_found(run):
    """At rate 1, T steps are one Gaussian, whose best test is known."""
    for command in ("calibrate --steps 4", "steps --noise 3"):
        found = json.loads(run(f"{command} --method uls --rate 1 --epsilon 3 --delta 1e-6 --json")[1])
        best = norm.cdf(norm.ppf(0.01) + found["steps"] ** 0.5 / found["noise_multiplier"])
        assert best <= found["risk"]["0.01"] <= 1.005 * best
    none = json.loads(run("steps --noise 0.5 --method uls --rate 1 --epsilon 1 --delta 1e-6 --json")[1])
    assert (none["steps"], none["risk"]) == (0, {"0.001": 0.001, "0.01": 0.01, "0.1": 0.1})


def test_compare_adds_two_looser_bounds(run):
    command = f"epsilon --method els --group-size 4 {SETTINGS} --noise 1 --compare"
    result = json.loads(run(f"{command} --json")[1])
    assert result["epsilon"] < result["renyi_epsilon"] < result["generic_epsilon"]
    assert run(command)[1].count("For comparison") == 2


def test_the_printed_epsilon_is_rounded_up(run):
    command = f"epsilon --method uls {SETTINGS} --noise 1"
    exact = json.loads(run(f"{command} --json")[1])["epsilon"]
    assert round(exact, 3) < exact, "this case must be one that plain rounding gets wrong"
    assert exact <= float(re.search(r"ε = (\S+)", run(command)[1])[1]) <= exact + 0.001


def test_the_printed_noise_meets_the_target(run):
    options = f"--method els --group-size 4 {SETTINGS}"
    noise = re.search(r"σ = (\S+)", run(f"calibrate {options} --epsilon 3")[1])[1]
    assert json.loads(run(f"calibrate {options} --epsilon 3 --json")[1])["noise_multiplier"] == float(noise)
    assert 2.99 < json.loads(run(f"epsilon {options} --noise {noise} --json")[1])["epsilon"] <= 3


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (f"epsilon --method els {SETTINGS} --noise 1", "--group-size"),
        (f"calibrate --method els {SETTINGS} --epsilon 1", "--group-size"),
        (f"epsilon --method uls --group-size 0 {SETTINGS} --noise 1", "group_size"),
        (f"epsilon --method uls {SETTINGS} --noise nan", "noise"),
        (f"epsilon --method uls {SETTINGS}", "--noise"),
        (f"epsilon --method dp {SETTINGS} --noise 1", "--method"),
        (f"calibrate --method uls {SETTINGS} --epsilon 1e-9", "cannot be reached"),
        ("epsilon --method uls --rate 64 --steps 10 --delta 1e-6 --noise 1", "rate"),
        ("epsilon --method uls --rate 0.1 --steps 10 --delta 1e-30 --noise 1", "raise delta"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, command, named):
    status, out, err = run(f"{command} --json")
    assert (status, out) == (2, "")
    assert named in err
    assert err.count("\n") == 1
