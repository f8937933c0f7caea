"""A finished run, with the data that it is to be scored on."""

from dataclasses import dataclass
from typing import Any

from pipelines.dataset import Dataset, Split, open_dataset
from trainer.data.tasks import Text, task_for
from trainer.errors import TrainingError
from trainer.files import PathLike, write_json
from trainer.hardware import allocator, devices
from trainer.models.starting import starting_point
from trainer.models.storage import Model, read_model
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import Plan

_DEFAULT_MAX_EXAMPLES = 2000


@dataclass(frozen=True)
class HeldOut:
    run: RunFolder
    plan: Plan
    dataset: Dataset
    name: str
    split: Split
    release: Model
    task: Text

    def base(self) -> Model:
        """The model that the run started from."""
        config, base = self.plan.config, self.plan.base
        found_again = config.model.model_copy(update={"name" if config.model.name else "tokenizer": base.reference})
        model, _ = starting_point(config.model_copy(update={"model": found_again}), base.revision)
        if model.digest() != base.digest:
            raise TrainingError(f"{base.reference} has changed since training, so it gives no base score. Restore it.")
        return model

    def keep(self, what: str, result: dict[str, Any]) -> str:
        """Stores a result with the run's other private files, and says where."""
        path = self.run.private / f"{what}-{self.name}.json"
        write_json(path, result | {"fingerprint": self.dataset.fingerprint})
        return str(path)


def open_held_out(path: PathLike, split: str, data: PathLike | None) -> HeldOut:
    run = RunFolder(path)
    plan = run.read_plan()
    if plan is None or not run.is_finished():
        raise TrainingError(f"{path} is not a finished run. Give the --out of a train command that has ended.")
    dataset = open_dataset(str(data or plan.data))
    if data is None and dataset.fingerprint != plan.fingerprint:
        raise TrainingError(f"{plan.data} has changed since training. Pass --data to score on it anyway.")
    if dataset.split(split).examples == 0:
        raise TrainingError(f"{dataset.path} has no {split} examples. Choose another --split or --data.")
    allocator.keep_freed_memory()
    if plan.config.execution.compilation_cache:
        devices.use_compilation_cache()
    release = read_model(run.release)
    task = task_for(plan.config, release.tokenizer)
    task.check(dataset.split(split), f"the {split} split")
    return HeldOut(run, plan, dataset, split, dataset.split(split), release, task)


def limit_from(max_examples: int | None) -> int:
    if max_examples is not None and max_examples < 0:
        raise TrainingError("--max-examples cannot be negative. Give 0 to score them all.")
    return _DEFAULT_MAX_EXAMPLES if max_examples is None else max_examples or 2**63
