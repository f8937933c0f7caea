"""Opens a finished `synthesize`, and finds the run and the dataset behind it."""

from dataclasses import dataclass
from typing import NamedTuple

from pipelines.dataset import DataError, Dataset, open_dataset
from pipelines.dataset.file_operations import is_file
from trainer.config import TaskConfig
from trainer.errors import TrainingError
from trainer.files import PathLike, as_path
from trainer.run_paths import STATEMENT_FILE, RunPaths
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import RunSpec
from trainer.runs.statement import Statement, SyntheticData, read_statement
from trainer.runs.verification import check_release
from trainer.synthesis.folder import SynthesisFolder, SynthesisSpec
from trainer.synthesis.quality.texts import TextForm


class QualityOptions(NamedTuple):
    """What to score on. None stands for the default."""

    data: PathLike | None = None
    max_examples: int | None = None
    embedder: PathLike | None = None
    split: str | None = None


@dataclass(frozen=True)
class FinishedSynthesis:
    """The folder of a `synthesize` that has ended, with its checked release."""

    folder: SynthesisFolder
    spec: SynthesisSpec
    statement: Statement
    data: SyntheticData
    form: TextForm
    # The spec of the run whose model wrote the texts, or None if that run's private/ folder is not to be found.
    run_spec: RunSpec | None

    def open_dataset(self, given: PathLike | None, last_scored_on: str | None = None) -> Dataset:
        """Returns the dataset that is given, or else the run's own, or without the run, the one whose users voted.

        If that has moved, it is also looked for where the texts were last scored.
        """
        if given is not None:
            return open_dataset(given)
        known = self.run_spec or self.spec
        if known.data is None:
            raise TrainingError(
                f"The run's private/ folder names the real data, and it is not in {self.spec.run}. "
                "Give the dataset as --data."
            )
        for path in filter(None, dict.fromkeys([known.data, last_scored_on])):
            try:
                dataset = open_dataset(path)
            except (DataError, OSError):
                continue
            if dataset.fingerprint == known.fingerprint:
                return dataset
        raise TrainingError(f"The dataset at {known.data} is gone or has changed. Give the one to score on as --data.")


def holds_synthetic_data(path: PathLike) -> bool:
    """Returns whether the path is the --out of a `synthesize`, finished or not, or a release of synthetic data."""
    folder = SynthesisFolder(path)
    releases = [release for release in (folder.release, folder.root) if is_file(release / STATEMENT_FILE)]
    return read_statement(releases[0]).synthetic is not None if releases else is_file(folder.spec_file)


def check_finished(path: PathLike) -> None:
    """Refuses the folder of a `synthesize` that has not written its release."""
    folder = SynthesisFolder(path)
    if is_file(folder.spec_file) and not folder.is_finished():
        raise TrainingError(f"{path} is unfinished. Repeat its synthesize command to resume.")


def open_synthesis(path: PathLike) -> FinishedSynthesis:
    """Opens the --out of a `synthesize`, and refuses one that is unfinished, changed, or only a release."""
    check_finished(path)
    folder = SynthesisFolder(path)
    spec = folder.read_spec()
    if spec is None:
        raise TrainingError(
            f"{path} has no private/ folder, which scoring needs. Give the whole --out of `synthesize`. "
            "`usertune report --public` needs only the release."
        )
    statement, _ = check_release(folder.release)
    if not statement.synthetic or [one.id for one in statement.charges] != [one.id for one in spec.charges]:
        raise TrainingError(
            f"{folder.release} belongs to another job than {folder.private}. Move it away, and repeat the synthesize "
            "command, which writes the right one again at no cost."
        )
    task = TaskConfig.model_validate(statement.settings["task"])
    form = TextForm(task.labels, task.conversations)
    return FinishedSynthesis(folder, spec, statement, statement.synthetic, form, _find_run_spec(spec))


def _find_run_spec(spec: SynthesisSpec) -> RunSpec | None:
    """Returns the spec of the model's own run, and never that of another which has since taken its place."""
    training = spec.charges[-2 if spec.votes else -1]
    given = as_path(spec.run)
    # `synthesize` may have been given the run, its release, or the adapter in that.
    runs = [release.parent for release in (given, given.parent) if release.name == RunPaths(given).release.name]
    for folder in (given, *runs):
        run_spec = RunFolder(folder).read_spec()
        if run_spec and run_spec.charge.id == training.id:
            return run_spec
    return None
