"""Decides whether training has diverged, so that a useless model is not released.

It looks only at the weights, which the noise already protects, and at fixed public text. So the decision reveals
nothing that the run's ε does not cover. The training loss is exact, and must play no part in a private run.
"""

import numpy as np

from accounting import round_up
from trainer.data.tasks import with_label
from trainer.errors import TrainingError
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.encoded import EncodedExample
from trainer.models.network import Network, Weights
from trainer.models.storage import Model
from trainer.runs.spec import RunSpec

# The weights of working models stay below a thousand.
_MAX_WEIGHT = 1e6
# In nats per token. Guessing among a million tokens loses 14, and beyond this a perplexity no longer fits a float.
_MAX_LOSS = 700.0
# A model none of whose weights has moved further than this is not tried on text, which would take a compilation.
_SMALL_CHANGE = 1.0
_PUBLIC_TEXT = "The train leaves at nine, and we will be there by noon. Please send the form again if it is lost."


class Diverged(TrainingError):
    """Training has ruined the model. The run cannot go on, and releases nothing."""


def diverged_error(spec: RunSpec) -> Diverged:
    """Returns the error for a run that has diverged, which says what it has cost."""
    cost = spec.cost
    spending = "This run had no guarantee."
    if cost.guarantee and cost.epsilon is not None and cost.delta is not None:
        # When it stopped depends on the noised weights, so only the bound for the whole run holds.
        spending = f"Count all of its budget as spent: ε = {round_up(cost.epsilon):g}, δ = {round_up(cost.delta):g}."
    return Diverged(
        f"Training diverged, so nothing was released. {spending} "
        "Lower `training.learning_rate`, and train into a new --out."
    )


def has_blown_up(weights: Weights) -> bool:
    """Returns whether any of the weights is huge, or not a number."""
    return not all(np.abs(weight).max(initial=0) <= _MAX_WEIGHT for weight in weights.values())


def is_ruined(model: Model, base: Model, length: int, on_cpu: bool) -> bool:
    """Returns whether the tuned `model` has blown up, or does far worse than guessing on a sentence of English."""
    has_moved_far = False
    for name, weight in model.weights.items():
        if weight is not base.weights.get(name):
            values = np.asarray(weight, np.float32)
            if has_blown_up({name: values}):
                return True
            has_moved_far |= np.abs(values - np.asarray(base.weights.get(name, 0), np.float32)).max() > _SMALL_CHANGE
    if not has_moved_far:
        return False
    tokens = model.tokenizer.encode([_PUBLIC_TEXT])[0][:length]
    example = with_label(tokens, 0) if model.architecture.is_classifier else EncodedExample.all_in_loss(tokens)
    scorer = Scorer(Network(model.architecture), length, on_cpu)
    return not mean_loss(list(scorer(scorer.place(model.weights), [example]))) <= _MAX_LOSS
