"""Rehearses `python -m benchmarks.gpu` on the CPU, and breaks the trainer to see that its checks then fail."""

import json

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import checks, generated, speed
from trainer.privacy import clipping, noise
from trainer.step.step import Step
from trainer.training.loop import Loop

ONE_DEVICE = "execution.mesh={data: 1}"


@pytest.fixture
def gpt2(tmp_path):
    return generated.random_model(generated.TINY.architectures["gpt2"], tmp_path / "tokenizer")


@pytest.mark.parametrize(
    ("model", "tuning", "check_count"), [("gpt2", "lora", 7), pytest.param("llama", "full", 6, marks=pytest.mark.slow)]
)
def test_the_rehearsal_times_each_method_and_passes_each_check(capsys, model, tuning, check_count):
    assert command.main([ONE_DEVICE, "--tiny", "--models", model, "--tunings", tuning]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [result["method"] for result in results if result.get("tokens_per_second")] == ["none", "els", "uls"]
    assert [result["passed"] for result in results if "passed" in result] == [True] * check_count


def test_the_real_sizes_are_refused_without_a_gpu(capsys):
    with pytest.raises(SystemExit):
        command.main([])
    assert "JAX sees no GPU" in capsys.readouterr().err


def test_each_check_of_a_step_fails_on_its_own_fault(gpt2, monkeypatch):
    block_norms, add_noise = clipping._block_norms, noise.add_noise
    monkeypatch.setattr(clipping, "_block_norms", lambda gradients: 0.999 * block_norms(gradients))
    monkeypatch.setattr(noise, "add_noise", lambda sums, size, secret, *_: add_noise(sums, 0.8 * size, secret, step=0))
    case = speed.Case(gpt2, "full", "els", generated.TINY, [ONE_DEVICE])
    step_checks = checks.StepChecks(case.step, Loop(case.setup, case.step).weights)
    found = [step_checks.sensitivity(case.units), *step_checks.noise(speed.NOISE_MULTIPLIER)]
    assert [check.passed for check in found] == [False] * 3


def test_a_resume_that_draws_the_first_steps_noise_again_fails(tmp_path, gpt2, monkeypatch):
    noise_state_before = Step.noise_state_before
    monkeypatch.setattr(Step, "noise_state_before", lambda step, _, secret: noise_state_before(step, 0, secret))
    assert not checks.resume(gpt2, generated.TINY.sequence_length, tmp_path, [ONE_DEVICE]).passed
