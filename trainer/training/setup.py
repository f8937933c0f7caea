"""The one set-up of a model for training. Training, the audit, personalization and the survey all start here."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from accounting import Mechanism
from pipelines.dataset import Split
from trainer.config import Config, CoreConfig, ExecutionConfig
from trainer.data.feed import Batch
from trainer.data.selection import private_units
from trainer.data.shuffling import shuffled_units
from trainer.data.tasks import Task, task_for
from trainer.hardware import devices, hosts
from trainer.models.network import Network, Weights
from trainer.models.storage import Model
from trainer.privacy.secret import Secret
from trainer.step import memory
from trainer.step.averaging import Averaging
from trainer.step.dtypes import StoredDtypes
from trainer.step.step import Step


@dataclass(frozen=True)
class Setup:
    """A starting model, with the network that tunes it and the task that feeds it."""

    config: CoreConfig
    base: Model
    network: Network
    task: Task

    @property
    def stored_dtypes(self) -> StoredDtypes:
        """The dtype of each of the starting model's weights."""
        return {name: weight.dtype.name for name, weight in self.base.weights.items()}

    @property
    def release_dtype(self) -> str:
        """The dtype of the released weights."""
        return self.base.dtype if self.config.release.dtype == "base" else "float32"

    def starting_weights(self) -> Weights:
        """Returns the starting model's weights, and the first values of those that the tuning method adds."""
        added = self.network.initial_weights(self.network.added_names, self.config.training.init_seed)
        return self.base.weights | added

    def make_step(self, averaging: Averaging, fit_memory: bool = True) -> Step:
        """Returns the step on the config's mesh. To `fit_memory` it compiles the step, and shrinks it if need be."""
        mesh = devices.make_mesh(self.config.execution.mesh)
        if fit_memory:
            return memory.fitted_step(self.network, mesh, self.config, averaging, self.stored_dtypes)
        return Step(self.network, mesh, self.config, averaging, self.stored_dtypes)

    def tuned_model(self, trained: Weights) -> Model:
        """Returns a model that stands alone, with the `trained` weights merged in, and rounded as its release is."""
        architecture, weights = self.network.tuning.released(self.base.weights | trained)
        needed = {name: weights[name] for name in Network(architecture).base_names}
        dtype = self.release_dtype
        return Model(
            architecture, self.task.tokenizer, needed, dtype=dtype, generation=self.base.generation
        ).rounded_to(dtype)


def set_up(config: CoreConfig, base: Model) -> Setup:
    """Returns the set-up that tunes `base` as the config says."""
    return Setup(config, base, Network(base.architecture, config.tuning), task_for(config, base.tokenizer))


def sampled_batches(
    setup: Setup, config: Config, mechanism: Mechanism | None, split: Split, secret: Secret, first_step: int = 0
) -> Iterator[Batch]:
    """Returns this host's batches from `first_step` on: the mechanism's draws or, without one, shuffled epochs."""
    share = hosts.share_of_units()
    if mechanism:
        units_at = private_units(split, mechanism, secret, config, setup.base, setup.task, share)
    else:
        units_at = shuffled_units(split, setup.task, config, secret, share)
    return (Batch(units_at(step)) for step in itertools.count(first_step))


def configure_process(execution: ExecutionConfig) -> None:
    """Sets the memory allocator and the compilation cache, which hold for the whole process."""
    devices.configure_allocator()
    if execution.compilation_cache:
        devices.use_compilation_cache()
