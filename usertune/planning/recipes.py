"""The recipes: every setting of a run, as a function of its task, its compute and its number of users.

They were tuned once, on public data, so that nobody spends privacy on tuning. docs/results/quality.md has the figures.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import accounting
from accounting.bands import noise_in_totals
from accounting.planner import Guarantee, noise_for_both
from trainer.config import TaskKind
from trainer.models.family import Architecture

Settings = dict[str, Any]

# A run of this many gradients takes this many steps. The steps grow as the cube root of the gradients.
_REFERENCE_GRADIENTS = 2560
_REFERENCE_STEPS = 20
# Adam's usual 0.9 would average over most of so short a run.
_BETA1 = 0.7
_MAX_GROUP_SIZE = 8
# Beyond this share of the users in a step, more examples of each help more than more users do.
_MAX_COHORT_SHARE = 1 / 4
_BANDS_TO_TRY = (1, 2, 4, 8)
# Each user's turn must come this many times. With fewer, bands lose.
_MIN_ROUNDS = 4
# More bands must leave at most this share of the noise's variance, since they also take memory.
_WORTHWHILE_NOISE_SHARE = 0.9
# For a tuning method that is not the recipe's. These are usual values, and were not tuned.
_UNTUNED_LEARNING_RATES = {"full": 5e-4, "lora": 2e-3, "adapter": 3e-3, "compacter": 0.03, "rgp": 5e-4}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that suit one kind of task."""

    # Each pair is for a CPU, and for an accelerator.
    models: tuple[str, str]
    sequence_lengths: tuple[int, int]
    window: str = "random"
    tuning: Settings
    optimizer: str
    # The learning rate for `_REFERENCE_STEPS` steps with plain noise.
    learning_rate: float
    warmup_share: float
    decay_share: float
    clip_norm: float


_TEXT_RECIPE = Recipe(
    models=("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M"),
    sequence_lengths=(64, 256),
    window="anchored",
    tuning={"method": "lora", "rank": 1},
    optimizer="tensor_adam",
    learning_rate=0.0265,
    warmup_share=0.1,
    decay_share=0.5,
    clip_norm=0.01,
)

# Whole conversations, for `task.kind: text`. They are longer than most texts.
CONVERSATIONS_RECIPE = replace(_TEXT_RECIPE, sequence_lengths=(256, 1024))

RECIPES: dict[TaskKind, Recipe] = {
    "text": _TEXT_RECIPE,
    "chat": replace(
        _TEXT_RECIPE,
        models=("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        sequence_lengths=(128, 512),
        window="random",
    ),
    "classification": Recipe(
        models=("FacebookAI/roberta-base", "FacebookAI/roberta-base"),
        sequence_lengths=(64, 256),
        tuning={"method": "head"},
        optimizer="adam",
        learning_rate=0.04,
        warmup_share=0,
        decay_share=0.35,
        clip_norm=5.0,
    ),
}


class RunSizes(NamedTuple):
    """How a run's gradients are divided: the steps, the expected users in each, and the most examples of each user."""

    steps: int
    cohort_size: int
    group_size: int

    @property
    def gradients(self) -> int:
        """The most example gradients in the whole run."""
        return self.steps * self.cohort_size * self.group_size


def tuning_for(recipe: Recipe, architecture: Architecture) -> Settings:
    """Returns the `tuning` section for a pretrained model. LoRA goes on every projection that its family has."""
    is_lora = recipe.tuning["method"] == "lora"
    return recipe.tuning | ({"targets": list(architecture.ALL_PROJECTIONS)} if is_lora else {})


def adapted_to(recipe: Recipe, tuning_method: str) -> Recipe:
    """Returns the recipe for a tuning method that the user may have chosen, at whose usual rate it then trains."""
    if tuning_method == recipe.tuning["method"]:
        return recipe
    learning_rate = _UNTUNED_LEARNING_RATES.get(tuning_method, 1e-3)
    return replace(recipe, optimizer="adam", learning_rate=learning_rate)


def sizes_for(
    gradients: int, users: int, steps: int | None, cohort_size: int | None, group_size: int | None
) -> RunSizes:
    """Returns the sizes that use about this many gradients. Those that are given are kept."""
    usual_steps = max(1, round(_REFERENCE_STEPS * (gradients / _REFERENCE_GRADIENTS) ** (1 / 3)))
    per_step = max(1, gradients // (steps or usual_steps))
    if group_size is None:
        group_size, largest = 1, 1 if cohort_size else min(_MAX_GROUP_SIZE, per_step)
        while 2 * group_size <= largest and per_step / group_size > _MAX_COHORT_SHARE * users:
            group_size *= 2
    cohort_size = cohort_size or max(1, min(per_step // group_size, users))
    return RunSizes(steps or max(1, gradients // (cohort_size * group_size)), cohort_size, group_size)


def bands_for(sizes: RunSizes, users: int, epsilon: float, delta: float, room: Guarantee | None = None) -> int:
    """Returns the number of bands that leaves the least noise in the weights, by the accountant's figures alone."""
    rate = min(1.0, sizes.cohort_size / users)
    best_bands, least_noise = 1, math.inf
    for bands in _BANDS_TO_TRY:
        if bands > 1 and (bands * rate > 1 or bands * _MIN_ROUNDS > sizes.steps):
            break
        run = {"method": "uls", "rate": rate, "steps": sizes.steps, "bands": bands}
        multiplier = noise_for_both(run, Guarantee(epsilon, delta), room)
        noise = multiplier**2 * noise_in_totals(accounting.best_coefficients(bands, sizes.steps), sizes.steps)
        if noise > _WORTHWHILE_NOISE_SHARE * least_noise:
            break
        best_bands, least_noise = bands, noise
    return best_bands


def training_for(recipe: Recipe, steps: int, bands: int) -> Settings:
    """Returns the `training` section."""
    # Adam divides by the size of one step's noise, which banded noise raises by about 1 / c₀.
    first_coefficient = accounting.best_coefficients(bands, steps)[0]
    # A shorter run gets no higher rate, since its first steps would overshoot.
    learning_rate = recipe.learning_rate * min(1, math.sqrt(_REFERENCE_STEPS / steps)) / first_coefficient
    return {
        "steps": steps,
        "optimizer": recipe.optimizer,
        "learning_rate": float(f"{learning_rate:.2g}"),
        "beta1": _BETA1,
        "warmup_steps": int(recipe.warmup_share * steps),
        "decay": "linear",
        "decay_share": recipe.decay_share,
    }
