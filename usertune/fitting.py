"""`usertune fit`: prepares, plans, trains, scores and reports, each by the stage's own function.

Its folder holds `data/` and its ledger (if the input was a table), `plan.yaml` with its survey, `run/`, and `fit.json`,
which says what was asked for. Only `run/release/` is safe to publish.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, TypeAdapter
from upath import UPath

from pipelines.dataset import open_dataset
from pipelines.dataset.file_operations import is_file
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import PathLike, locate
from pipelines.formats.typed.python_rows import PythonRows, TableInputs, paths_or_rows
from pipelines.prepare import prepare
from trainer.config_file import load_config, read_settings, set_value
from trainer.errors import TrainingError
from trainer.evaluation.loss import evaluate
from trainer.files import read_versioned, write_json
from trainer.runs.claim import claim
from trainer.runs.run_folder import RunFolder, make_private_folder, names_in
from trainer.runs.statement import read_statement
from trainer.training.workflow import train
from usertune.planning.options import RunBudget
from usertune.planning.whole_run import plan_whole_run
from usertune.reports.page import write_report

log = logging.getLogger("usertune")

FORMAT_VERSION = 1


class FitRecord(BaseModel):
    """The content of fit.json: what was asked for, and what planning made of it."""

    format_version: int = FORMAT_VERSION
    # The budget, and the settings other than `execution`, which a resume may not change.
    request: dict[str, Any]
    evaluated_examples: int
    estimated_minutes: float
    warnings: list[str]


class FitFolder:
    """The folder of one `fit`, which may not have begun yet."""

    def __init__(self, root: PathLike) -> None:
        self.root = locate(root)
        self.data = self.root / "data"
        self.plan_file = self.root / "plan.yaml"
        self.run = RunFolder(self.root / "run")
        self.private = self.root / "private"
        self.record_file = self.private / "fit.json"

    def check_vacant_or_fit(self) -> None:
        """Refuses a folder that holds anything but what `fit` writes."""
        own_names = {self.data.name, f"{self.data.name}.ledger", self.run.root.name, self.private.name}
        names = names_in(self.root)
        foreign = {name for name in names - own_names if not name.startswith(self.plan_file.name)}
        # `private/` is made first, so without it the other names are someone else's too.
        if (
            self.root.is_file()
            or foreign
            or (names and self.private.name not in names)
            or is_file(self.private / "run.json")
        ):
            raise TrainingError(f"{self.root} holds something that `fit` did not write. Choose a new or empty --out.")


def fit(
    inputs: TableInputs,
    overrides: Sequence[str],
    out: PathLike,
    budget: RunBudget,
    model: str | None,
    labels: Sequence[str] | None,
    table_options: Mapping[str, Any],
    dry_run: bool,
    experiment: bool,
) -> dict[str, Any]:
    """Takes the inputs to a release and a verdict, or onward from wherever the same call stopped."""
    folder = FitFolder(out)
    paths_or_table = paths_or_rows(inputs)
    given = _given_settings(model, labels, table_options, overrides)
    folder.check_vacant_or_fit()
    make_private_folder(folder.private)
    with claim(folder.private):
        data = _dataset_of(paths_or_table, folder, table_options)
        settings = {"data": str(data)} | given
        if dry_run:
            return _plan(folder, budget, settings, experiment, dry_run=True) | {"dry_run": True}
        record = _plan_unless_begun(folder, budget, settings, experiment)
        execution = [override for override in overrides if override.startswith("execution")]
        config = load_config(str(folder.plan_file), [f"data={data}", *execution])
        trained = train(config, folder.run.root, experiment=experiment)
        scores = _scores(folder.run, record.evaluated_examples)
        report = write_report([folder.run.root], None, public=False)["report"]
    private_score = read_statement(folder.run.release).score
    return trained | {
        "run": str(folder.run.root),
        "report": report,
        "config": str(folder.plan_file),
        "estimated_minutes": record.estimated_minutes,
        "private_score": private_score.model_dump(exclude={"format_version"}) if private_score else None,
        "scores": scores,
        "verdict": scores["verdict"],
        "warnings": list(dict.fromkeys([*record.warnings, *trained["warnings"]])),
    }


def _given_settings(
    model: str | None, labels: Sequence[str] | None, table_options: Mapping[str, Any], overrides: Sequence[str]
) -> dict[str, Any]:
    """Returns the config keys that the flags and the overrides set."""
    settings: dict[str, Any] = {}
    if model:
        set_value(settings, "model.name", model)
    if labels:
        set_value(settings, "task.labels", list(labels))
    if table_options.get("example_level"):
        set_value(settings, "privacy.level", "example")
    settings = read_settings(settings, overrides)
    task = settings.get("task")
    if table_options.get("label_field") and not (isinstance(task, dict) and (task.get("labels") or task.get("kind"))):
        raise TrainingError(
            "--label-field needs --labels, as in --labels negative,positive. They are never read from the data, since "
            "a label that only one person has would give that person away."
        )
    if table_options.get("public"):
        raise TrainingError("`fit` trains on private data. For a --public corpus, use `prepare` and `train`.")
    return settings


def _dataset_of(inputs: list[PathLike] | PythonRows, folder: FitFolder, table_options: Mapping[str, Any]) -> UPath:
    """Returns the prepared dataset that the inputs are, or else prepares them as a table."""
    paths = [] if isinstance(inputs, PythonRows) else [locate(path) for path in inputs]
    prepared = [path for path in paths if is_file(path / MANIFEST_FILE)]
    if not prepared:
        log.info("Preparing the data.")
        prepare("table", inputs, folder.data, **table_options)
        data = folder.data
    elif "ledger" in table_options:
        raise TrainingError(
            f"{prepared[0]} is a prepared dataset, which names its own ledger. Leave out --ledger, and to change that "
            f"ledger run `usertune ledger {table_options['ledger']} --tie {prepared[0]}`."
        )
    elif len(paths) > 1 or table_options.keys() - {"label_field", "example_level"}:
        raise TrainingError(f"{prepared[0]} is a prepared dataset. Give it alone, without the options for tables.")
    else:
        data = prepared[0]
    if not open_dataset(data).split("validation").examples:
        raise TrainingError(
            f"{data} has no validation examples, so nothing could tell whether training helped. With few users, "
            "raise --validation-share, and choose a new --out."
        )
    return data


def _plan(
    folder: FitFolder, budget: RunBudget, settings: dict[str, Any], experiment: bool, dry_run: bool = False
) -> dict[str, Any]:
    out = str(folder.plan_file)
    return plan_whole_run(budget, settings, (), out, dry_run=dry_run, experiment=experiment, trains_next=True)


def _plan_unless_begun(folder: FitFolder, budget: RunBudget, settings: dict[str, Any], experiment: bool) -> FitRecord:
    """Plans the run, unless it has begun. Then it must have been asked for in the same way."""
    fixed_settings = {section: values for section, values in settings.items() if section not in ("data", "execution")}
    # In the form that it is stored in, where a date is text.
    request = TypeAdapter(dict).dump_python(budget.model_dump() | fixed_settings, mode="json")
    if folder.run.read_spec():
        record = read_versioned(folder.record_file, FitRecord, FORMAT_VERSION)
        if changed := [key for key in record.request | request if record.request.get(key) != request.get(key)]:
            raise TrainingError(
                f"The run in {folder.root} began with another `{changed[0]}`. Repeat the first command to resume it, "
                "or choose a new --out. The privacy cost of a new run adds to that of this one."
            )
        return record
    plan = _plan(folder, budget, settings, experiment)
    record = FitRecord(
        request=request, **{key: plan[key] for key in ("evaluated_examples", "estimated_minutes", "warnings")}
    )
    write_json(folder.record_file, record.model_dump())
    return record


def _scores(run: RunFolder, max_examples: int) -> dict[str, Any]:
    """Returns the run's scores on validation users: those that are stored, or else new ones."""
    spec = run.read_spec()
    stored = run.read_held_out("evaluation", "validation", spec.fingerprint) if spec else None
    if stored:
        return {name: value for name, value in stored.items() if name != "fingerprint"}
    log.info("Scoring the release and its starting model on held-out users.")
    return evaluate(run.root, max_examples=max_examples)
