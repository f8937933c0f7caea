"""Trains again as a run did, with planted users and a new key. No weight is stored, so nothing is released."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from tqdm import tqdm

from pipelines.dataset import Example, Split
from trainer.audit.subject import Subject
from trainer.config import Config
from trainer.data import feed
from trainer.data.selection import private_units
from trainer.data.shuffling import shuffled_units
from trainer.data.tasks import Text
from trainer.errors import TrainingError
from trainer.hardware import devices
from trainer.models.network import Network
from trainer.models.storage import Model
from trainer.privacy.secret import Secret
from trainer.step import memory
from trainer.step.step import State

log = logging.getLogger("usertune")


class Planted(Split):
    """A split's users, if there is one, and then the planted ones."""

    def __init__(self, real: Split | None, planted: Sequence[Sequence[Example]]) -> None:
        counts = np.array([len(examples) for examples in planted], np.int64)
        self._real, self._planted = real, list(itertools.chain.from_iterable(planted))
        self._real_users, self._real_examples = (real.users, real.examples) if real else (0, 0)
        self.examples_per_user = np.concatenate([real.examples_per_user, counts]) if real else counts
        self.users, self.examples = len(self.examples_per_user), self._real_examples + len(self._planted)
        self._first_example = np.cumsum(self.examples_per_user) - self.examples_per_user

    def user_id(self, user: int) -> bytes:
        return self._real.user_id(user) if self._real and user < self._real_users else f"planted {user}".encode()

    def read_flat(self, numbers: Sequence[int] | np.ndarray) -> list[Example]:
        first = self._real_examples
        real = iter(self._real.read_flat([number for number in numbers if number < first]) if self._real else ())
        return [next(real) if number < first else self._planted[number - first] for number in numbers]


class Rehearsal:
    """The mechanism is the run's own, so the planted users change neither the rate, the divisor nor σ."""

    def __init__(self, subject: Subject, config: Config, network: Network) -> None:
        self._subject, self._config, self._network = subject, config, network
        self._mechanism = subject.plan.charge.mechanism
        self.mesh = devices.make_mesh(config.execution.mesh)
        self.step = memory.fitted_step(network, self.mesh, config, self._mechanism)
        weights = subject.base.weights | network.initial(network.added_names, config.training.init_seed)
        self._frozen = self.step.frozen(weights)
        self.state: State = self.step.first_state(weights)

    def steps(self, split: Split, task: Text, secret: Secret, title: str) -> Iterator[int]:
        """Takes the steps, and gives the number of each once `state` holds its result."""
        config, count = self._config, self._config.training.steps
        if self._mechanism:
            units_at = private_units(split, self._mechanism, secret, config, self._subject.base, task=task)
        else:
            units_at = shuffled_units(split, task, config, secret, self.step.divisor)
        quiet = not log.isEnabledFor(logging.INFO)
        with contextlib.closing(feed.ahead(map(units_at, range(count)), count)) as draws:
            for number, units in enumerate(tqdm(draws, title, count, unit="step", disable=quiet, mininterval=5)):
                self.state, _ = jax.block_until_ready(self.step(self.state, self._frozen, units, secret, number))
                yield number


def trained_with(subject: Subject, planted: Sequence[Sequence[Example]], purpose: str) -> Model:
    """The model that the run would have released, had these users been in its data too."""
    network = Network(subject.base.architecture, subject.config.tuning)
    rehearsal, split = Rehearsal(subject, subject.config, network), Planted(subject.training, planted)
    for _ in rehearsal.steps(split, subject.task, subject.secret(purpose), f"Training with {purpose}"):
        pass
    trained = jax.device_get(rehearsal.state.weights)
    if not all(np.isfinite(weight).all() for weight in trained.values()):
        raise TrainingError(f"Training diverged with {purpose}. Audit a run with a lower `training.learning_rate`.")
    architecture, weights = network.method.released(subject.base.weights | trained)
    needed = {name: weights[name] for name in Network(architecture).base_names}
    return Model(architecture, subject.task.tokenizer, needed)
