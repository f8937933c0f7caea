"""What is compiled follows the run's length, and a scanned step does not grow with the layers."""

import jax
import numpy as np
import pytest

from tests import tiny
from tests.trainer.harness import Harness, text_unit
from trainer.config_file import load_config
from trainer.hardware import devices
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.network import Network
from trainer.step.averaging import averaging_for
from trainer.step.layer_stacks import LayerStacks
from trainer.step.shapes import choose_shapes
from trainer.step.step import Step
from trainer.step.tactics import TacticsChooser
from trainer.step.tpu_compiler import stand_in_mechanism


def step_arguments(architecture, *overrides):
    settings = {
        "data": "unused",
        "model": {"name": "unused", "sequence_length": 128},
        "privacy": {"method": "uls", "noise_multiplier": 1, "cohort_size": 8, "group_size": 4},
        "training": {"steps": 2},
        "execution": {"mesh": {"data": 1}},
    }
    config = load_config(settings, overrides)
    averaging = averaging_for(config.privacy, stand_in_mechanism(config))
    return Network(architecture, config.tuning), config, devices.make_mesh(config.execution.mesh), averaging


@pytest.fixture
def always_scan(monkeypatch):
    usual = TacticsChooser.tactics
    return lambda: monkeypatch.setattr(TacticsChooser, "tactics", lambda *given: usual(*given)._replace(scan=True))


def test_a_short_run_of_a_deep_model_scans_a_few_shapes_and_a_long_one_unrolls_many():
    deep = Gpt2Architecture(n_layer=30, n_embd=576, n_head=9)
    short, long = (choose_shapes(*step_arguments(deep, f"training.steps={steps}"), True) for steps in (2, 5000))
    assert short.scan and [shape.length for shape in short.shapes] == [64, 128, 256, 512]
    assert not long.scan and len(long.shapes) == 20
    assert short.shapes[-1] == long.shapes[-1]


@pytest.mark.parametrize(("group_size", "lengths_up_to_one_example"), [(1, 16), (8, 9)])
def test_a_long_run_takes_finer_lengths_until_the_shapes_are_too_many(group_size, lengths_up_to_one_example):
    settings = "tuning.method=lora", "training.steps=100000", f"privacy.group_size={group_size}"
    shapes = choose_shapes(*step_arguments(Gpt2Architecture(n_layer=6), *settings), True).shapes
    assert sum(shape.length <= 128 for shape in shapes) == lengths_up_to_one_example and len(shapes) <= 28


def test_the_rotary_angles_are_computed_once_for_all_the_layers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    network, config, mesh, averaging = step_arguments(LlamaArchitecture(vocab_size=32, **sizes), "tuning.method=lora")
    step = Step(network, mesh, config, averaging)
    assert step.summation.program(step.shapes[0]).as_text().count(" cosine(") == 1


def test_a_shallow_model_is_not_scanned_and_buckets_that_are_set_are_kept():
    chosen = choose_shapes(*step_arguments(Gpt2Architecture(n_layer=6), "execution.buckets=4"), True)
    assert not chosen.scan
    assert [shape.length for shape in chosen.shapes[:4]] == [32, 64, 96, 128]


@pytest.mark.parametrize("setting", ["execution.clipping=ghost", "tuning.method=lora"])
def test_a_scanned_step_has_as_many_products_whatever_the_layers(monkeypatch, always_scan, setting):
    always_scan()
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda lowered: lowered.as_text())

    def count_operations(layers):
        architecture = Gpt2Architecture(n_layer=layers, n_embd=16, n_head=2, vocab_size=32)
        network, config, mesh, averaging = step_arguments(architecture, setting)
        step = Step(network, mesh, config, averaging)
        program = step.summation.program(step.shapes[0])
        return program.count("stablehlo.dot_general"), program.count("stablehlo.reduce")

    assert count_operations(2) == count_operations(6) > (0, 0)


def test_a_scan_still_clips_each_layer_on_its_own(config, always_scan):
    settings = "privacy.clipping=per_layer", "privacy.clip_norm=1e-3"
    units = [text_unit(np.arange(start, start + 9)) for start in (0, 5)]
    unrolled = Harness(config, *settings).total(units)
    always_scan()
    np.testing.assert_allclose(Harness(config, *settings).total(units), unrolled, atol=2e-5)


def test_only_parameters_of_one_shape_in_several_layers_are_stacked():
    shapes = {"h.0.a": (2,), "h.1.a": (2,), "h.10.a": (2,), "h.0.b": (2,), "h.1.b": (3,), "h.1.c": (2,), "wte": (2,)}
    weights = {name: np.full(shape, number, np.float32) for number, (name, shape) in enumerate(shapes.items())}
    stacks = LayerStacks(shapes, shapes)
    stacked = stacks.stack(weights)
    assert set(stacked) == {"h.*.a", "h.0.b", "h.1.b", "h.1.c", "wte"}
    assert stacked["h.*.a"][:, 0].tolist() == [0, 1, 2]
    assert np.array_equal(tiny.flat(stacks.unstack(stacked)), tiny.flat(weights))


def test_frozen_weights_are_not_copied_on_a_cpu_and_trained_ones_are(config):
    for method, is_shared in (("lora", True), ("full", False)):
        harness = Harness(config, f"tuning.method={method}")
        placed = harness.step.place_frozen(harness.weights) | harness.step.first_state(harness.weights).weights
        assert (placed["wte.weight"].unsafe_buffer_pointer() == harness.weights["wte.weight"].ctypes.data) == is_shared
