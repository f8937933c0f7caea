"""The benchmark's tasks: each one's compute, its score, and the two runs that `fit` is compared with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).parents[2] / "configs"
_LLAMA_PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_SENTIMENTS = ["negative", "neutral", "positive"]
_SET_SENTIMENTS = f"task.labels=[{', '.join(_SENTIMENTS)}]"


@dataclass(frozen=True, kw_only=True)
class QualityTask:
    """One corpus. All its runs compute the same number of example gradients, with one model and one length."""

    gradients: int
    # The field of `evaluate` that says how much better than no training a release is.
    gain: str
    # What `fit` cannot find out from the dataset.
    fit_overrides: tuple[str, ...] = ()
    # The config that the first release shipped for such a task, and what brings it to this data and compute.
    first_config: Path
    first_overrides: tuple[str, ...] = ()
    # Without privacy: the config's model, task and tuning, the examples in a step, and the learning rates to try.
    without_privacy: dict[str, Any]
    batch_size: int
    learning_rates: tuple[float, ...]


_TEXT = QualityTask(
    gradients=2560,
    gain="loss_gain",
    first_config=CONFIGS / "uls.yaml",
    without_privacy={
        "model": {"name": "distilbert/distilgpt2", "sequence_length": 64, "window": "anchored"},
        "tuning": {"method": "lora", "rank": 8, "targets": ["c_attn", "c_proj", "c_fc"]},
    },
    batch_size=16,
    learning_rates=(0.001, 0.003, 0.009),
)

# Each name is also that of the task's prepared dataset.
TASKS = {
    "stackexchange": _TEXT,
    "shakespeare": _TEXT,
    "news": _TEXT,
    "airline": QualityTask(
        gradients=2560,
        gain="gain_over_majority",
        fit_overrides=(_SET_SENTIMENTS,),
        first_config=CONFIGS / "tasks" / "sst2.yaml",
        first_overrides=(_SET_SENTIMENTS, "privacy.level=user", "privacy.group_size=1", "training.steps=20"),
        without_privacy={
            "model": {"name": "FacebookAI/roberta-base", "sequence_length": 64},
            "task": {"kind": "classification", "labels": _SENTIMENTS},
            "tuning": {"method": "lora", "rank": 8, "targets": ["query", "key", "value", "dense"]},
        },
        batch_size=16,
        learning_rates=(0.0003, 0.001, 0.003),
    ),
    "conversations": QualityTask(
        gradients=512,
        gain="loss_gain",
        first_config=CONFIGS / "chat.yaml",
        first_overrides=("model.sequence_length=128",),
        without_privacy={
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "sequence_length": 128},
            "task": {"kind": "chat"},
            "tuning": {"method": "lora", "rank": 8, "targets": [f"{name}_proj" for name in _LLAMA_PROJECTIONS]},
        },
        batch_size=8,
        learning_rates=(0.001, 0.003, 0.009),
    ),
}
