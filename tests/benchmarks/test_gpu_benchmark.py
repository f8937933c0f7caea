"""Rehearses `python -m benchmarks.gpu` on the CPU, and breaks the trainer to see that its checks then fail."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
    ("model", "tuning", "check_count"),
    [
        ("gpt2", "lora", 7),
        pytest.param("llama", "full", 6, marks=pytest.mark.slow),
        pytest.param("gpt2-mixed", "full", 6, marks=pytest.mark.slow),
    ],
)
def test_the_rehearsal_times_each_method_and_passes_each_check(capsys, model, tuning, check_count):
    assert command.main([ONE_DEVICE, "--tiny", "--models", model, "--tunings", tuning]) == 0
    results = list(map(json.loads, capsys.readouterr().out.splitlines()))
    timings = [result for result in results if result.get("tokens_per_second")]
    assert [timing["method"] for timing in timings] == ["none", "els", "uls"]
    assert [timing["padding"] > 0 for timing in timings] == [model == "gpt2-mixed"] * 3
    assert [result["passed"] for result in results if "passed" in result] == [True] * check_count


def test_mixed_lengths_run_from_a_few_tokens_to_a_full_row():
    lengths = sorted(example.input_count for example in generated.random_examples(1000, 128, 64, mixed=True))
    assert 0 < lengths[0] < 10 and 45 < lengths[500] < 58 and lengths[-1] == 128


def test_it_needs_neither_beam_nor_pytorch_and_leaves_nothing_when_its_time_runs_out(tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "benchmarks.gpu", "--tiny", "--minutes", "0"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3 and "Raise --minutes" in done.stdout, done.stderr
    assert list(tmp_path.iterdir()) == []
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jax" in imported and imported.isdisjoint(["apache_beam", "torch", "transformers", "tensorflow"])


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
