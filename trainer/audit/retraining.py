"""Trains again as the run did, with planted users and a new key. No weight is stored, so nothing is released."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from tqdm import tqdm

from accounting import Mechanism
from pipelines.dataset import Example, Split
from trainer.audit.target import Target
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.models.storage import Model
from trainer.privacy.secret import Secret
from trainer.step.averaging import averaging_for
from trainer.training.loop import Loop, StepResult
from trainer.training.setup import Setup, sampled_batches, set_up

log = logging.getLogger("usertune")


class PlantedSplit(Split):
    """The users of a real split, if there is one, followed by planted ones that are held in memory."""

    def __init__(self, real: Split | None, planted: Sequence[Sequence[Example]]) -> None:
        self._real = real
        self._real_users = real.users if real else 0
        self._real_examples = real.examples if real else 0
        self._planted = list(itertools.chain.from_iterable(planted))
        planted_counts = np.array([len(examples) for examples in planted], np.int64)
        self.examples_per_user = np.concatenate([real.examples_per_user, planted_counts]) if real else planted_counts
        self.users = len(self.examples_per_user)
        self.examples = self._real_examples + len(self._planted)
        self._first_example = np.cumsum(self.examples_per_user) - self.examples_per_user

    def user_id(self, user: int) -> bytes:
        if self._real and user < self._real_users:
            return self._real.user_id(user)
        return f"planted {user}".encode()

    def stored_sizes(self, numbers: np.ndarray) -> np.ndarray:
        sizes = np.zeros(len(numbers), np.int64)  # The planted examples are in memory already.
        if self._real:
            is_real = numbers < self._real_examples
            sizes[is_real] = self._real.stored_sizes(numbers[is_real])
        return sizes

    def read_flat(self, numbers: Sequence[int] | np.ndarray) -> list[Example]:
        first_planted = self._real_examples
        real_numbers = [number for number in numbers if number < first_planted]
        real = iter(self._real.read_flat(real_numbers) if self._real else ())
        return [next(real) if number < first_planted else self._planted[number - first_planted] for number in numbers]


class Retraining:
    """The trainer's own step and loop. The mechanism is the run's, so planted users change no rate, divisor or σ."""

    def __init__(self, setup: Setup, config: Config, mechanism: Mechanism | None) -> None:
        self._setup = setup
        self._config = config
        self._mechanism = mechanism
        self.step = setup.make_step(averaging_for(config.privacy, mechanism))
        self.loop = Loop(setup, self.step)

    def run(self, split: Split, secret: Secret, title: str) -> Iterator[StepResult]:
        """Takes all the steps under a progress bar, and yields each once `loop.state` holds its outcome."""
        steps = self._config.training.steps
        batches = sampled_batches(self._setup, self._config, self._mechanism, split, secret)
        quiet = not log.isEnabledFor(logging.INFO)
        with contextlib.closing(self.loop.run(batches, secret, range(steps))) as results:
            yield from tqdm(results, title, steps, unit="step", disable=quiet, mininterval=5)


def retrain_with(target: Target, planted: Sequence[Sequence[Example]], purpose: str) -> Model:
    """Returns the model that the run would have released, had these users been in its data too."""
    setup = set_up(target.config, target.base)
    retraining = Retraining(setup, target.config, target.spec.charge.mechanism)
    split = PlantedSplit(target.training_split, planted)
    for _ in retraining.run(split, target.secret(purpose), f"Training with {purpose}"):
        pass
    trained = jax.device_get(retraining.loop.state.weights)
    if not all(np.isfinite(weight).all() for weight in trained.values()):
        raise TrainingError(f"Training diverged with {purpose}. Audit a run with a lower `training.learning_rate`.")
    return setup.tuned_model(trained)
