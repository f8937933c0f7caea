"""Opens the release that synthetic text is sampled from. It reads nothing private."""

import logging
from dataclasses import dataclass

from upath import UPath

from trainer.config import TaskConfig
from trainer.data.whole_text_task import WholeTextTask
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.models.storage import Model, read_model
from trainer.run_paths import run_in
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release, release_folder

log = logging.getLogger("usertune")

_REMEDY_BY_KIND = {
    "chat": "was trained to give answers only, and cannot write the other side of a conversation. Train with "
    "task.kind=text task.conversations=true.",
    "classification": "is a classifier, and cannot write. Train with task.kind=text and the same `task.labels`.",
}


@dataclass(frozen=True)
class SourceModel:
    """A checked release, with the task that it was trained for."""

    release: UPath
    statement: Statement
    model: Model
    task: WholeTextTask


def open_source_model(run: PathLike) -> SourceModel:
    """Returns the model of a run or a release, and refuses one that cannot write whole texts."""
    release = release_folder(run_in(run))
    statement, _ = check_release(release)
    if statement.synthetic:
        raise TrainingError(f"{run} holds synthetic data, and no model. Give the run that it was made from.")
    settings = TaskConfig.model_validate(statement.settings["task"])
    if settings.kind != "text":
        raise TrainingError(f"The model in {run} {_REMEDY_BY_KIND[settings.kind]}")
    log.info("Loading the model.")
    model = read_model(release)
    length = statement.settings["model"]["sequence_length"]
    return SourceModel(
        release, statement, model, WholeTextTask(model.tokenizer, length, settings.labels, settings.conversations)
    )
