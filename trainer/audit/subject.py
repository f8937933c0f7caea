"""The run under attack, and the attacker's view of its two models."""

import functools
from collections.abc import Sequence

import numpy as np

from pipelines.dataset import Example, Message, Split
from trainer.config import Config
from trainer.evaluation.held_out import HeldOut
from trainer.inference.scoring import scores_of
from trainer.models.chat_template import ASSISTANT, USER
from trainer.models.storage import Model
from trainer.privacy.secret import Secret


class NotApplicable(Exception):
    """An attack that this run's data or task gives nothing to work on."""


class Subject:
    """`config` is the run's own, with the `execution` of the machine that audits it."""

    def __init__(self, held_out: HeldOut, config: Config, seed: int | None) -> None:
        self.plan, self.config, self.task = held_out.plan, config, held_out.task
        self.release, self.dataset, self._held_out = held_out.release, held_out.dataset, held_out
        self.training: Split = held_out.dataset.split("train")
        self._secret = Secret.fresh() if seed is None else Secret.from_seed(seed)

    @functools.cached_property
    def base(self) -> Model:
        return self._held_out.base()

    def secret(self, purpose: str) -> Secret:
        """Never the run's own key, which is gone."""
        return Secret(self._secret.subkey("audit", purpose))

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(list(self._secret.subkey("audit generator", purpose)))

    def written(self, text: str) -> Example:
        """The text where the task learns it: as a document, as a response, or under the first label."""
        label = next(iter(self.config.task.labels or ()), None)
        return Example(text, messages=(Message(USER, "Hello"), Message(ASSISTANT, text)), label=label)

    def losses(self, model: Model, examples: Sequence[np.ndarray], title: str) -> np.ndarray:
        """Each example's negative log-probability."""
        return np.array([score.loss for score in scores_of(model, examples, self.task.length, title)])

    def gains(self, tuned: Model, examples: Sequence[np.ndarray]) -> np.ndarray:
        """log p_tuned − log p_pretrained, for each example."""
        return self.losses(self.base, examples, "Starting model") - self.losses(tuned, examples, "Tuned model")
