"""Lowers a step's programs for an accelerator that is not there.

It works in a process of its own, whose CPU devices pose as that accelerator, so the step makes all the choices that it
would make on one. Compiling is replaced by keeping the lowered text.
"""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import jax

from accounting import Mechanism
from trainer.hardware import devices
from trainer.models.network import Network
from trainer.step.averaging import averaging_for
from trainer.step.step import Step

CARDS = {
    "H100": {"platform": "gpu", "device_kind": "NVIDIA H100", "compute_capability": "9.0"},
    "v3": {"platform": "tpu", "device_kind": "TPU v3", "num_cores": 1},
    "v5e": {"platform": "tpu", "device_kind": "TPU v5 lite", "num_cores": 1},
}


class LoweredStep(NamedTuple):
    """The StableHLO of a step."""

    # One program for each shape that was asked for, from the largest down.
    microbatches: list[str]
    # The program in which the devices' sums meet, and the number of arrays in those sums.
    finish: str
    sums: int
    # With `whole`, every program that a run compiles before its first step.
    programs: list[str]


def lowering_process(card, device_count):
    """Returns an executor in which `lower` lowers for this many devices of one kind."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pose_as, (card, device_count))


_card = {}
_programs = []


def _pose_as(card, device_count):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    _card.update(CARDS[card])


def _keep_text(lowered, *_, **__):
    _programs.append(text := lowered.as_text())
    nothing = SimpleNamespace(temp_size_in_bytes=0, output_size_in_bytes=0, alias_size_in_bytes=0)
    return SimpleNamespace(text=text, memory_analysis=lambda: nothing)


@contextlib.contextmanager
def _on_the_card():
    lower_traced, platform = jax.stages.Traced.lower, {"gpu": "cuda", "tpu": "tpu"}[_card["platform"]]
    with (
        mock.patch.multiple(jax.Device, create=True, **_card),
        mock.patch.object(
            jax.stages.Traced, "lower", lambda traced, **_: lower_traced(traced, lowering_platforms=(platform,))
        ),
        mock.patch.object(jax.stages.Lowered, "compile", _keep_text),
        mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000),
    ):
        yield


def lower(architecture, config, whole=False):
    """Lowers the step's largest shape or, if `whole`, all of its programs."""
    privacy, mesh = config.privacy, devices.make_mesh(config.execution.mesh)
    mechanism = privacy.sampling and Mechanism(privacy.sampling, 1, privacy.expected_units, privacy.group_size, 1, 1)
    _programs.clear()
    with _on_the_card():
        step = Step(Network(architecture, config.tuning), mesh, config, averaging_for(privacy, mechanism))
        if whole:
            list(step.peak_bytes())
        programs, summation = list(_programs), step.summation
        microbatches = [summation.program(shape).text for shape in step.shapes[::-1][: None if whole else 1]]
        finish = summation.finish.lower(summation.abstract_running).as_text()
    return LoweredStep(microbatches, finish, len(jax.tree.leaves(summation.abstract_running)), programs)
