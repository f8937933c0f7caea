"""Measures the memory that a large model takes: `python -m benchmarks.large_model [run | compile]`.

`run` writes a random bfloat16 Llama of 1.5 billion parameters, takes one private LoRA step through `usertune.train`,
and releases it. `compile` compiles the step at the shape of Llama 3 8B, and runs nothing.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import psutil
from upath import UPath

import usertune
from accounting import Mechanism, SamplingMethod
from benchmarks.gpu.generated import word_tokenizer, write_users
from benchmarks.training.measuring import Verdict, own_process, report
from trainer.config_file import load_config
from trainer.hardware import devices
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.family import Architecture
from trainer.models.lazy_tensor import LazyTensor
from trainer.models.network import Network
from trainer.models.storage import Model, write_model
from trainer.step import memory
from trainer.step.averaging import averaging_for
from trainer.step.dtypes import all_stored_in
from trainer.step.step import Step
from trainer.step.tactics import TacticsChooser
from trainer.training import workflow
from trainer.training.loop import Loop

_MOST_OVER_CHECKPOINT = 1.5
# JAX takes three quarters of a card's memory unless it is told otherwise.
_BYTES_OF_AN_80_GB_CARD = 60 * 10**9
_SECONDS_BETWEEN_SAMPLES = 0.005


def llama(vocabulary: int, width: int, inner_width: int, layers: int, heads: int, tied: bool) -> Architecture:
    return LlamaArchitecture.model_validate(
        {
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": inner_width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
            "tie_word_embeddings": tied,
        }
    )


# Llama 3.2 1B with four more layers.
TO_RUN = llama(vocabulary=128_256, width=2048, inner_width=8192, layers=20, heads=32, tied=True)
LLAMA_3_8B = llama(vocabulary=128_256, width=4096, inner_width=14_336, layers=32, heads=32, tied=False)


def write_random_model(architecture: Architecture, folder: Path) -> None:
    """Writes the weights that pretraining would start from, in bfloat16, without holding them all."""
    network = Network(architecture)

    def draw(name: str) -> np.ndarray:
        return network.initial_weights([name], seed=0)[name]

    weights = {
        name: LazyTensor(shape, np.dtype(np.float32), functools.partial(draw, name))
        for name, shape in network.shapes.items()
    }
    write_model(UPath(folder), Model(architecture, word_tokenizer(folder), weights), {}, "bfloat16")


class PhaseMeter:
    """Samples this process's resident memory, and keeps the peak and the duration of each phase."""

    def __init__(self, first_phase: str) -> None:
        self.peaks: dict[str, int] = {}
        self.seconds: dict[str, float] = {}
        self._phase, self._began = first_phase, time.monotonic()
        self._lock = threading.Lock()

    def begin(self, phase: str) -> None:
        self._sample()
        with self._lock:
            self.seconds[self._phase] = time.monotonic() - self._began
            self._phase, self._began = phase, time.monotonic()

    def begins(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the function in a form that begins the phase when it is called."""

        def announced(*arguments: Any) -> Any:
            self.begin(phase)
            return function(*arguments)

        return announced

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        done = threading.Event()

        def sample_until_done() -> None:
            while not done.wait(_SECONDS_BETWEEN_SAMPLES):
                self._sample()

        threading.Thread(target=sample_until_done).start()
        try:
            yield
            self.begin("")
        finally:
            done.set()

    def _sample(self) -> None:
        with self._lock:
            self.peaks[self._phase] = max(self.peaks.get(self._phase, 0), psutil.Process().memory_info().rss)


def train_and_measure(folder: Path, overrides: Sequence[str]) -> dict[str, tuple[int, float]]:
    """Returns each phase's peak in bytes, and its seconds. Loading lasts until the weights are on the device."""
    settings = {
        "data": str(folder / "data"),
        "model": {"name": str(folder / "base"), "sequence_length": 32},
        "tuning": {"method": "lora"},
        "privacy": {"method": "uls", "epsilon": 8, "cohort_size": 8},
        "training": {"steps": 1},
        "execution": {"mesh": {"data": 1}, "microbatch_size": 4, "buckets": 1, "compilation_cache": False},
    }
    meter = PhaseMeter("loading")
    with (
        mock.patch.object(Loop, "run", meter.begins("step", Loop.run)),
        mock.patch.object(workflow, "_release", meter.begins("export", workflow._release)),
        meter.sampling(),
    ):
        usertune.train(settings, *overrides, out=folder / "run")
    usertune.verify(folder / "run")
    return {phase: (meter.peaks[phase], seconds) for phase, seconds in meter.seconds.items()}


def run(architecture: Architecture, folder: Path, overrides: Sequence[str]) -> list[Verdict]:
    """Prints the memory of each phase of a run. It has a process of its own, which writing the model has not grown."""
    with own_process() as process:
        process.submit(write_random_model, architecture, folder / "base").result()
    write_users(folder / "data", users=40, most_words=30)
    with own_process() as process:
        phases = process.submit(train_and_measure, folder, overrides).result()
    network, checkpoint = Network(architecture), (folder / "base" / "model.safetensors").stat().st_size
    released = sum(file.stat().st_size for file in (folder / "run" / "release").rglob("*.safetensors"))
    print(f"{network.count(network.base_names):,} parameters in {checkpoint / 1e9:.2f} GB.", end=" ")
    print(f"The release has {released / 1e9:.2f} GB.\n")
    print("| Phase | Peak, GB | Over the checkpoint | Seconds |\n|---|---|---|---|")
    for phase, (peak, seconds) in phases.items():
        print(f"| {phase} | {peak / 1e9:.2f} | {peak / checkpoint:.2f} | {seconds:.0f} |")
    return [
        Verdict(f"Peak of {phase} over the checkpoint", phases[phase][0] / checkpoint, "at most", _MOST_OVER_CHECKPOINT)
        for phase in ("loading", "export")
    ]


def compile_only(architecture: Architecture, length: int, overrides: Sequence[str]) -> list[Verdict]:
    """Compiles a private LoRA step on a bfloat16 model in each dtype, and prints the memory that the compiler plans.

    As on an accelerator, the blocks are scanned, a microbatch has 4,096 tokens, and the schedule saves memory. A CPU's
    compiler still widens the scanned copy of the weights to float32, which an accelerator's has no need to.
    """
    settings = {
        "data": "unused",
        "model": {"name": "unused", "sequence_length": length},
        "tuning": {"method": "lora", "rank": min(16, architecture.sizes.width // 4)},
        "privacy": {"method": "uls", "noise_multiplier": 1, "cohort_size": 256},
        "training": {"steps": 1},
        "execution": {"mesh": {"data": 1}, "microbatch_size": 4, "buckets": 1, "remat": True},
    }
    mechanism = Mechanism(SamplingMethod.ULS, rate=1, divisor=256, group_size=1, noise_multiplier=1, steps=1)
    usual_tactics, verdicts = TacticsChooser.tactics, []
    print("| `execution.dtype` | Microbatch | Frozen weights, GB | In all, GB |\n|---|---|---|---|")
    for dtype in ("bfloat16", "float32"):
        config = load_config(settings, [f"execution.dtype={dtype}", *overrides])
        network = Network(architecture, config.tuning)
        stored = all_stored_in(network, "bfloat16")
        mesh, averaging = devices.make_mesh(config.execution.mesh), averaging_for(config.privacy, mechanism)
        options = devices.inference_options(mesh.devices.flat[0], network.count(network.base_names))
        with (
            mock.patch.object(TacticsChooser, "tactics", lambda *given: usual_tactics(*given)._replace(scan=True)),
            mock.patch.object(
                jax.stages.Lowered, "compile", functools.partialmethod(jax.stages.Lowered.compile, options)
            ),
        ):
            step = Step(network, mesh, config, averaging, stored)
            needed = memory.bytes_needed(step)
        frozen = devices.bytes_per_device(step.summation.abstract_frozen)
        print(f"| {dtype} | {step.microbatch_size} × {length} | {frozen / 1e9:.1f} | {needed / 1e9:.1f} |")
        limit = memory.USABLE_SHARE * _BYTES_OF_AN_80_GB_CARD
        verdicts.append(Verdict(f"GB compiled in {dtype}", needed / 1e9, "at most", limit / 1e9))
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["run", "compile"], default="run")
    parser.add_argument("overrides", nargs="*", help="config keys, as in release.dtype=base")
    arguments = parser.parse_args()
    if arguments.what == "compile":
        return report(compile_only(LLAMA_3_8B, 1024, arguments.overrides))
    with tempfile.TemporaryDirectory() as folder:
        return report(run(TO_RUN, Path(folder), arguments.overrides))


if __name__ == "__main__":
    sys.exit(main())
