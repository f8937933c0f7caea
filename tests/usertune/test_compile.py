"""`usertune compile`, with the real TPU compiler. It needs a process in which JAX has not started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.step.tpu_compiler import PRIVATE_LIBTPU
from usertune.cli import main

PAPER = Path(__file__).parents[2] / "configs/paper"
CONFIG = PAPER / "stackoverflow-uls-1024.yaml"
SMALL = ["model.layers=2", "model.width=128", "model.heads=1", "model.vocabulary_size=512", "privacy.group_size=1"]

needs_compiler = pytest.mark.skipif(not PRIVATE_LIBTPU.is_file(), reason="needs `make install-tpu-compiler`")


def compiled(config, topology, *overrides):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    options = ["--topology", topology, "--json", "execution.compilation_cache=false"]
    command = [sys.executable, "-m", "usertune", "compile", config, *options, *overrides]
    return json.loads(subprocess.run(command, env=plain, check=True, stdout=subprocess.PIPE).stdout)


@needs_compiler
def test_a_sharded_step_with_the_fused_kernel_compiles_from_its_config_alone():
    result = compiled(CONFIG, "v5e:2x2", *SMALL, "execution.mesh.fsdp=2", "execution.attention=fused")
    assert (result["devices"], result["fits"]) == (4, True)
    # At the least, half of the float32 weights and half of their running sum.
    assert 4 * result["parameters"] < result["bytes_per_device"] < result["capacity_per_device"]


@pytest.mark.parametrize("topology", ["v3", "v9:4x4", "v3:0x4", "4x4"])
def test_a_slice_that_does_not_exist_is_refused(topology, capsys):
    assert main(["compile", str(CONFIG), "--topology", topology]) == 2
    assert "as in v3:4x4" in capsys.readouterr().err


@needs_compiler
@pytest.mark.slow
def test_a_step_that_is_too_large_does_not_fit():
    huge = ["model.vocabulary_size=1000000", "execution.microbatch_size=64", "execution.remat=false"]
    result = compiled(CONFIG, "v5e:2x2", *SMALL, *huge, "execution.buckets=1")
    assert not result["fits"] and result["bytes_per_device"] > result["capacity_per_device"]


@needs_compiler
@pytest.mark.slow
def test_the_papers_model_fits_its_smallest_slice():
    result = compiled(CONFIG, "v3:4x4")
    assert (result["devices"], result["fits"]) == (32, True)
