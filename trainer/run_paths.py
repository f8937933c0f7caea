"""The names of the files and folders in a run. Other code asks for them here, and does not spell them."""

from typing import Literal, TypeVar

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.files import PathLike, as_path

# In a release, the file that states its guarantee. It is written last, and so also marks the release as complete.
STATEMENT_FILE = "privacy.json"
# In a release, its model card, and the file that holds its owner's own words.
CARD_FILE = "README.md"
DESCRIPTION_FILE = "description.txt"
# In a release with LoRA merged in, the folder that holds the adapter alone.
ADAPTER_FOLDER = "adapter"

HeldOutResult = Literal["evaluation", "personalization", "predictions", "scores"]
_Path = TypeVar("_Path", bound=PathLike)


class RunPaths:
    """Where a run keeps each thing: `release` is safe to publish, and `private` is as sensitive as the data."""

    def __init__(self, root: PathLike) -> None:
        self.root = as_path(root)
        self.release = self.root / "release"
        self.statement_file = self.release / STATEMENT_FILE
        self.private = self.root / "private"
        self.spec_file = self.private / "run.json"
        self.key_file = self.private / "key"
        self.home_mark = self.private / "home"
        self.diverged_mark = self.private / "diverged"
        self.private_score_file = self.private / "private-score.json"
        self.checkpoints = self.private / "checkpoints"
        self.metrics = self.private / "metrics"
        self.tensorboard = self.private / "tensorboard"
        self.unfinished_release = self.private / "release.partial"

    def is_finished(self) -> bool:
        """Returns whether the run has a complete release."""
        return is_file(self.statement_file)

    def audit_file(self, attack: str) -> UPath:
        """Returns the file that holds the latest result of one attack."""
        return self.private / f"audit-{attack}.json"

    def held_out_file(self, result: HeldOutResult, split: str) -> UPath:
        """Returns the file that holds the latest result of one kind on a split."""
        return self.private / f"{result}-{split}.json"

    def report_file(self, public: bool) -> UPath:
        """Returns the default place of a report. A public one lies beside the release, whose files are fixed."""
        return (self.root if public else self.private) / "report.html"


def run_in(path: _Path) -> _Path | str:
    """Returns the run in the folder of a `fit`, or else the path itself."""
    given, fitted = RunPaths(path), RunPaths(as_path(path) / "run")
    is_fit = is_file(fitted.spec_file) and not (is_file(given.spec_file) or given.is_finished())
    return str(fitted.root) if is_fit else path
