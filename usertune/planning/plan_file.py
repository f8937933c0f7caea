"""Reads and writes a plan's two files: the config, and the private history of its surveys beside it.

Both say what planning has cost. A charge that is in either is kept, so losing one of them does not lose the cost.
"""

import contextlib
import hashlib
import io
from typing import Any

from ruamel.yaml import YAML

from pipelines.dataset.file_operations import make_folder
from trainer.config_file import planning_in
from trainer.errors import TrainingError
from trainer.files import as_path, read_versioned, write_atomically, write_json
from trainer.survey.history import FORMAT_VERSION, SurveyHistory

HISTORY_SUFFIX = ".survey.json"
_SECTION_ORDER = ("data", "model", "task", "tuning", "privacy", "training", "release", "description", "execution")
_HEADER = b"# Written by `usertune plan`. `privacy.planning` is what planning has cost: keep it with these settings.\n"


class PlanFile:
    """The config at `path`, and the history file that belongs to it. Neither need exist yet."""

    def __init__(self, path: str) -> None:
        self.path = as_path(path)
        if self.path.is_dir():
            raise TrainingError(f"{path} is a folder. Give --out a file, such as plan.yaml.")
        self._history_path = self.path.with_name(self.path.name + HISTORY_SUFFIX)

    def load_history(self, overwrite: bool) -> SurveyHistory:
        """Returns the stored history, with any charges that the existing config lists added to it.

        Without `overwrite`, it refuses an existing config that has been edited, or that the planner did not write.
        """
        history = self.read_history_file()
        if not self.path.exists():
            return history
        if not overwrite and _sha256(self.path.read_bytes()) not in (history.written, history.replaced):
            raise TrainingError(
                f"{self.path} is not a plan as it was written. Choose another --out, or pass --overwrite."
            )
        with contextlib.suppress(TrainingError):  # The file that is overwritten may not be a config at all.
            history = history.with_charges(planning_in(str(self.path)))
        return history

    def save_history(self, history: SurveyHistory) -> SurveyHistory:
        """Stores the history and returns it, after adding what another `plan` on this file has spent meanwhile."""
        history = history.with_charges(self.read_history_file().spent)
        make_folder(self.path.parent)
        write_json(self._history_path, history.model_dump(mode="json"), mode=0o600)
        return history

    def write_config(self, settings: dict[str, Any], history: SurveyHistory) -> None:
        """Stores the config's hash in the history, so that a later edit can be detected, and then writes the config.

        A kill between the two leaves the old config, so the history keeps that one's hash too.
        """
        content = _HEADER + _as_yaml(settings)
        replaced = _sha256(self.path.read_bytes()) if self.path.exists() else None
        self.save_history(history.model_copy(update={"written": _sha256(content), "replaced": replaced}))
        write_atomically(self.path, content)

    def read_history_file(self) -> SurveyHistory:
        """Returns the history as it is stored, or an empty one."""
        if not self._history_path.exists():
            return SurveyHistory()
        return read_versioned(self._history_path, SurveyHistory, FORMAT_VERSION)


def _as_yaml(settings: dict[str, Any]) -> bytes:
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 120
    buffer = io.BytesIO()
    yaml.dump({section: settings[section] for section in _SECTION_ORDER if section in settings}, buffer)
    return buffer.getvalue()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
