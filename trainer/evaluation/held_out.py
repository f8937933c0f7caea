"""Opens a finished run together with the data that it is to be scored on."""

import logging
from dataclasses import dataclass
from typing import Any

from pipelines.dataset import Dataset, Split, open_dataset
from trainer.data.tasks import Task, task_for
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.models.starting import load_base_model
from trainer.models.storage import Model, read_model
from trainer.run_paths import HeldOutResult
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import RunSpec
from trainer.training.setup import configure_process

log = logging.getLogger("usertune")

_DEFAULT_MAX_EXAMPLES = 2000
_NO_LIMIT = 2**63


@dataclass(frozen=True)
class HeldOut:
    """A finished run, its released model, and one split of a dataset."""

    run: RunFolder
    spec: RunSpec
    dataset: Dataset
    split_name: str
    split: Split
    release: Model
    task: Task

    def load_base(self) -> Model:
        """Loads the model that the run started from, and refuses it if it has changed since."""
        return load_starting_model(self.spec)

    def save(self, kind: HeldOutResult, result: dict[str, Any]) -> str:
        """Stores a result with the run's other private files, and returns its path."""
        return str(self.run.write_held_out(kind, self.split_name, result, self.dataset.fingerprint))


def load_starting_model(spec: RunSpec) -> Model:
    """Loads the model that a run started from, and refuses it if it has changed since."""
    config, base = spec.config, spec.base
    # The config may hold a relative path. The spec's reference works from any folder.
    location_key = "name" if config.model.name else "tokenizer"
    under = base.under_adapter
    paths = {location_key: base.reference, "base": under.reference if under else None}
    config = config.model_copy(update={"model": config.model.model_copy(update=paths)})
    log.info("Loading the starting model.")
    model, _ = load_base_model(config, base.revision, under.revision if under else None)
    if model.digest() != base.digest:
        raise TrainingError(f"{base.reference} has changed since training, so it gives no base score. Restore it.")
    return model


def open_held_out(
    path: PathLike, split_name: str, data: PathLike | None, if_data_changed: str = "Pass --data to score on it anyway."
) -> HeldOut:
    """Opens the run at `path` with a split of its own dataset, or of `data`. `if_data_changed` is a remedy to give."""
    run = RunFolder(path)
    spec = run.read_spec()
    if spec is None or not run.is_finished():
        raise TrainingError(f"{path} is not a finished run. Give the --out of a train command that has ended.")
    dataset = open_dataset(str(data or spec.data))
    if data is None and dataset.fingerprint != spec.fingerprint:
        raise TrainingError(f"{spec.data} has changed since training. {if_data_changed}")
    split = dataset.split(split_name)
    if split.examples == 0:
        raise TrainingError(f"{dataset.path} has no {split_name} examples. Choose another --split or --data.")
    configure_process(spec.config.execution)
    log.info("Loading the release.")
    release = read_model(run.release)
    task = task_for(spec.config, release.tokenizer)
    check_usable(task, split, f"the {split_name} split")
    return HeldOut(run, spec, dataset, split_name, split, release, task)


def example_limit(max_examples: int | None) -> int:
    """Returns the most examples to score for a --max-examples, in which None is the default and 0 means all."""
    if max_examples is None:
        return _DEFAULT_MAX_EXAMPLES
    if max_examples < 0:
        raise TrainingError("--max-examples cannot be negative. Give 0 to score them all.")
    return max_examples or _NO_LIMIT
