"""Opens and checks all that a run needs. It writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipelines.dataset import Dataset, open_dataset
from trainer.config import Config
from trainer.data.feed import Batch
from trainer.data.shuffling import packed_batches
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.hardware import devices, hosts
from trainer.models.starting import load_base_model
from trainer.models.storage import Model
from trainer.privacy.secret import Secret
from trainer.runs.checkpoints import Progress
from trainer.runs.spec import RunSpec, check_same_settings, make_spec
from trainer.runs.starting_point import open_starting_point
from trainer.step.averaging import averaging_for
from trainer.step.step import Step
from trainer.training.setup import Setup, sampled_batches, set_up


@dataclass(frozen=True)
class Job(Setup):
    """One attempt at a run, new or resumed. Its config may differ from the spec's in `execution`."""

    config: Config
    spec: RunSpec
    dataset: Dataset
    step: Step

    def batches(self, secret: Secret, progress: Progress) -> Iterator[Batch]:
        """Returns this host's batches for the steps after `progress`."""
        config, split = self.config, self.dataset.split("train")
        if not (self.dataset.public and self.task.kind == "text"):
            return sampled_batches(self, config, self.spec.charge.mechanism, split, secret, progress.step)
        # Public text has no users to keep apart, so its documents are packed into full rows.
        cursors = np.array(progress.cursors or [(0, 0)] * config.privacy.expected_units, np.int32)
        length, seed = config.model.sequence_length, config.training.init_seed
        return packed_batches(split, self.base.tokenizer, length, seed, cursors, hosts.share_of_units())


def open_job(config: Config, spec: RunSpec | None, fit_memory: bool = True) -> Job:
    """Returns a job that resumes the run with this `spec` or, without one, begins a new run."""
    devices.make_mesh(config.execution.mesh)  # Refuses a mesh that does not fit, before any model is downloaded.
    dataset = open_dataset(config.data)
    if spec:
        check_same_settings(spec, config, dataset.fingerprint)
        setup = set_up(config, _same_base_again(config, spec))
    else:
        start = open_starting_point(config)
        setup = set_up(config, start.model)
        spec = make_spec(config, dataset, start)
        check_usable(setup.task, dataset.split("train"), config.data)
    step = setup.make_step(averaging_for(config.privacy, spec.charge.mechanism), fit_memory)
    return Job(config, setup.base, setup.network, setup.task, spec, dataset, step)


def _same_base_again(config: Config, spec: RunSpec) -> Model:
    base, location = load_base_model(config, spec.base.revision)
    if base.digest() != spec.base.digest:
        raise TrainingError(
            f"{location.reference} is not the model that this run began with. Restore it, or train into a new --out."
        )
    return base
