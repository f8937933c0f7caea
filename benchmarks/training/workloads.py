"""The steps that `speed` times: each one's config, its batch, and the arithmetic that it cannot avoid."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.training.measuring import MODEL
from trainer.config import Config
from trainer.config_file import load_config
from trainer.data import feed
from trainer.models.encoded import EncodedExample
from trainer.models.network import Network
from trainer.models.starting import architecture_of
from trainer.privacy.batching import Unit, input_count
from trainer.privacy.sampling import private_sampler
from trainer.privacy.secret import Secret
from trainer.training.job import open_job


class Workload(NamedTuple):
    title: str
    tuning: str
    method: str
    units: int
    task: str = "text"
    model: str = MODEL
    length: int = 128


WORKLOADS = {
    "lora-els": Workload("LoRA, ELS", "lora", "els", 64),
    "lora-uls": Workload("LoRA, ULS", "lora", "uls", 32),
    "full-els": Workload("Full, ELS", "full", "els", 64),
    "full-uls": Workload("Full, ULS", "full", "uls", 32),
    "chats": Workload("Chats, LoRA, ELS", "lora", "els", 8, "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", 512),
}
_GROUP_SIZE = 8


def private_config(workload: Workload, data: str) -> Config:
    if workload.method == "els":
        sizes = {"batch_size": workload.units}
    else:
        sizes = {"cohort_size": workload.units, "group_size": _GROUP_SIZE}
    return _config(workload, data, {"method": workload.method, "noise_multiplier": 1, **sizes})


def plain_config(workload: Workload, data: str, examples: int) -> Config:
    return _config(workload, data, {"method": "none", "batch_size": examples})


def _config(workload: Workload, data: str, privacy: dict[str, Any]) -> Config:
    settings = {
        "data": data,
        "model": {"name": workload.model, "sequence_length": workload.length},
        "task": {"kind": workload.task},
        "tuning": {"method": workload.tuning},
        "privacy": privacy,
        # One step of a long run is timed. The weights stay put, so that all contenders must report the same loss.
        "training": {"steps": 1000, "learning_rate": 1e-12},
    }
    return load_config(settings)


def batch_for(config: Config) -> list[Unit]:
    """Returns generated chats, or the first draw from the dataset that has the expected number of units or more."""
    expected = config.privacy.expected_units
    if config.task.kind == "chat":
        return _generated_chats(expected, config.model.sequence_length, architecture_of(config).vocab_size)
    job, secret = open_job(config, None, fit_memory=False), Secret.from_seed(0)
    split, mechanism = job.dataset.split("train"), job.spec.charge.mechanism
    assert mechanism
    all_draws = map(private_sampler(split, mechanism, secret), itertools.count())
    draws = next(draws for draws in all_draws if len(draws) >= expected)
    return feed.read_units(split, draws, job.task, config.model, secret, 0)


def _generated_chats(count: int, length: int, vocabulary_size: int) -> list[Unit]:
    """Returns chats of half the length to all of it, of which the last 5 to 15% is the answer."""
    rng, units = np.random.default_rng(0), []
    for size in rng.integers(length // 2, length + 1, count):
        answer_size = max(1, round(size * rng.uniform(0.05, 0.15)))
        tokens = rng.integers(vocabulary_size, size=size, dtype=np.int32)
        units.append((EncodedExample(tokens, np.arange(size) >= size - answer_size),))
    return units


def needed_operations(config: Config, units: Sequence[Unit]) -> float:
    """Counts 4 operations for each token and weight of a frozen matrix, and 6 for a trained one.

    The output layer counts only at tokens that are in the loss. Padding, attention, clipping and noise do not count.
    """
    architecture = architecture_of(config)
    network = Network(architecture)
    in_blocks = [name for name, uses in network.uses.items() if uses and "look_up" not in uses]
    block_weights = network.count(name for name in in_blocks if not name.startswith("lm_head."))
    output_weights = architecture.vocab_size * architecture.sizes.width
    targets = sum(int(example.target_mask.sum()) for unit in units for example in unit)
    per_weight = 6 if config.tuning.method == "full" else 4
    return per_weight * (block_weights * sum(map(input_count, units)) + output_weights * targets)
