"""Opens and checks all that a run needs. It writes nothing."""

import datetime
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from upath import UPath

from pipelines.dataset import Dataset, Split, open_dataset
from trainer.config import Config
from trainer.data.feed import Batch
from trainer.data.shuffling import packed_batches
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.files import is_local
from trainer.hardware import devices, hosts
from trainer.models.starting import load_base_model
from trainer.models.storage import Model
from trainer.privacy.secret import Secret
from trainer.runs.checkpoints import Progress
from trainer.runs.spec import RunSpec, check_same_settings, make_spec, with_current_disclosures, with_date
from trainer.runs.starting_point import open_starting_point
from trainer.step.averaging import averaging_for
from trainer.step.step import Step
from trainer.training.setup import Setup, sampled_batches, set_up

log = logging.getLogger("usertune")

# Downloading this much takes about as long as a request for one example does.
_BYTES_WORTH_A_REQUEST = 1 << 20


@dataclass(frozen=True)
class Job(Setup):
    """One attempt at a run, new or resumed. Its config may differ from the spec's in `execution`."""

    config: Config
    spec: RunSpec
    dataset: Dataset
    step: Step

    def batches(self, secret: Secret, progress: Progress) -> Iterator[Batch]:
        """Returns this host's batches for the steps after `progress`."""
        config, split = self.config, self._training_split(steps_left=self.config.training.steps - progress.step)
        if not _packs_documents(self, self.dataset):
            return sampled_batches(self, config, self.spec.charge.mechanism, split, secret, progress.step)
        cursors = np.array(progress.cursors or [(0, 0)] * config.privacy.expected_units, np.int32)
        length, seed = config.model.sequence_length, config.training.init_seed
        return packed_batches(split, self.base.tokenizer, length, seed, cursors, hosts.share_of_units())

    def _training_split(self, steps_left: int) -> Split:
        """Returns the training split. One in a bucket is copied to this host's disk, if it fits and that pays."""
        split, mechanism = self.dataset.split("train"), self.spec.charge.mechanism
        if is_local(UPath(self.dataset.path)):
            return split
        size = sum(shard.records.size for shard in self.dataset.manifest.splits["train"])
        reads_per_step = self.config.privacy.expected_units * (mechanism.examples_per_unit if mechanism else 1)
        if size > steps_left * reads_per_step * _BYTES_WORTH_A_REQUEST:
            return split
        if size <= shutil.disk_usage(tempfile.gettempdir()).free // 2:
            log.info("Copying %.0f MB of training data to this machine's temporary folder.", size / 1e6)
            return split.with_local_copy()
        log.warning(
            "Warning: the training data (%.1f GB) does not fit in %s, so each step makes about %d requests to its "
            "bucket. A bucket starts at about 5,000 a second. Set TMPDIR to a larger disk.",
            *(size / 1e9, tempfile.gettempdir(), reads_per_step),
        )
        return split


def open_job(config: Config, spec: RunSpec | None, fit_memory: bool = True, today: datetime.date | None = None) -> Job:
    """Returns a job that resumes the run with this `spec` or, without one, begins a new run `today`."""
    devices.make_mesh(config.execution.mesh)  # Refuses a mesh that does not fit, before any model is downloaded.
    dataset = open_dataset(config.data)
    today = today or datetime.date.today()
    given_date, config = config.task.date, with_date(config, spec, today)
    if spec:
        check_same_settings(spec, config, dataset.fingerprint)
        spec = with_current_disclosures(spec, dataset)
        setup = set_up(config, _same_base_again(config, spec))
    else:
        start = open_starting_point(config)
        setup = set_up(config, start.model)
        spec = make_spec(config, dataset, start, chose_date=config.task.date != given_date)
        spec = spec.model_copy(update={"began": today})
        check_usable(setup.task, dataset.split("train"), config.data)
    averaging = averaging_for(config.privacy, spec.charge.mechanism, _packs_documents(setup, dataset))
    step = setup.make_step(averaging, fit_memory)
    return Job(config, setup.base, setup.network, setup.task, spec, dataset, step)


def _packs_documents(setup: Setup, dataset: Dataset) -> bool:
    """Returns whether documents are packed into full rows, as public text can be: it has no users to keep apart."""
    return dataset.public and setup.task.kind == "text" and not setup.config.task.learns_whole_texts


def _same_base_again(config: Config, spec: RunSpec) -> Model:
    under_adapter = spec.base.under_adapter
    base, location = load_base_model(config, spec.base.revision, under_adapter.revision if under_adapter else None)
    if base.digest() != spec.base.digest:
        raise TrainingError(
            f"{location.reference} is not the model that this run began with. Restore it, or train into a new --out."
        )
    return base
