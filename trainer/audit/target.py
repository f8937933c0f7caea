"""The run under attack, and what the attacks can ask of its starting model and its release."""

import functools
from collections.abc import Sequence

import numpy as np

from pipelines.dataset import Example, Message
from trainer.audit.gains import TokenGains
from trainer.config import Config
from trainer.evaluation.held_out import HeldOut
from trainer.inference.scoring import scores_of, target_losses_of
from trainer.models.chat_template import ASSISTANT, USER
from trainer.models.encoded import EncodedExample
from trainer.models.storage import Model
from trainer.privacy.secret import Secret


class NotApplicable(Exception):
    """Raised by an attack that this run's data or task gives nothing to work on."""


class Target:
    """A finished run that is being audited. `config` is its own, with the `execution` of the machine that audits."""

    def __init__(self, held_out: HeldOut, config: Config, seed: int | None) -> None:
        self.config = config
        self.spec = held_out.spec
        self.task = held_out.task
        self.release = held_out.release
        self.dataset = held_out.dataset
        self.training_split = held_out.dataset.split("train")
        self._held_out = held_out
        self._secret = Secret.fresh() if seed is None else Secret.from_seed(seed)

    @functools.cached_property
    def base(self) -> Model:
        """The model that the run started from."""
        return self._held_out.load_base()

    def secret(self, purpose: str) -> Secret:
        """Returns a key of the audit's own. The run's key is gone."""
        return Secret(self._secret.subkey("audit", purpose))

    def generator(self, purpose: str) -> np.random.Generator:
        """Returns a random generator for the attacker's choices."""
        return np.random.default_rng(list(self._secret.subkey("audit generator", purpose)))

    def example_with(self, text: str) -> Example:
        """Returns an example from which any task learns the text: as a document, a response, or under a label."""
        label = self.task.labels[0] if self.task.kind != "chat" and self.task.labels else None
        return Example(text, messages=(Message(USER, "Hello"), Message(ASSISTANT, text)), label=label)

    def encode(self, texts: Sequence[str]) -> list[EncodedExample]:
        """Returns each text whole, as the run's task would learn it."""
        encoded = self.task.encode([self.example_with(text) for text in texts])
        usable = [example for example in encoded if example is not None]
        assert len(usable) == len(texts), "every task can use such an example"
        return usable

    def losses(self, model: Model, examples: Sequence[EncodedExample], title: str) -> np.ndarray:
        """Returns each example's negative log-probability under a model."""
        return np.array([score.loss for score in scores_of(model, examples, self.task.length, title)])

    def gains(self, tuned: Model, examples_by_person: Sequence[Sequence[EncodedExample]]) -> TokenGains:
        """Returns how much more likely each token is under `tuned` than under the starting model, in nats."""
        examples = [example for own in examples_by_person for example in own]
        before = target_losses_of(self.base, examples, self.task.length, "Starting model")
        after = target_losses_of(tuned, examples, self.task.length, "Tuned model")
        tokens = np.concatenate([example.tokens[1:][example.target_mask] for example in examples])
        counts = [sum(example.target_mask.sum() for example in own) for own in examples_by_person]
        return TokenGains(before - after, tokens, np.repeat(np.arange(len(counts)), counts))
