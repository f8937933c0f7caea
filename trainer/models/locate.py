"""Finds the files behind a model's name: in a folder, in an earlier run, or on the Hugging Face hub."""

from dataclasses import dataclass
from functools import partialmethod

from upath import UPath

from trainer.errors import TrainingError
from trainer.files import is_local
from trainer.run_paths import STATEMENT_FILE, RunPaths

# Patterns of the files to download. A release's privacy statement is among them, since a run that starts from that
# release must account for it.
TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    STATEMENT_FILE,
]
MODEL_FILES = [*TOKENIZER_FILES, "config.json", "model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Location:
    """Where a model's files are. A model from the hub also has its name there, and the commit that was downloaded."""

    folder: UPath
    hub_name: str | None = None
    revision: str | None = None

    @property
    def reference(self) -> str:
        """A name that finds the same files from any working directory."""
        return self.hub_name or str(self.folder)


def locate(name: str, patterns: list[str], revision: str | None = None) -> Location:
    """Returns the location of a model folder, of a finished run's release, or of a model on the hub.

    From the hub, it first downloads the files that match `patterns`, at `revision`.
    """
    path = UPath(name)
    if is_local(path):
        path = path.expanduser().absolute()
    if path.is_dir():
        return Location(_model_folder_in(path, name))
    if _is_plainly_a_path(name, path):
        raise TrainingError(f"{name} is not a folder. Give a model folder, a finished run or a hub name.")
    return _download(name, patterns, revision)


def _model_folder_in(folder: UPath, name: str) -> UPath:
    """Returns the release if the folder is a run, and otherwise the folder itself."""
    run = RunPaths(folder)
    is_run = run.spec_file.is_file() or run.release.is_dir()
    if not is_run:
        return folder
    if not run.is_finished():
        raise TrainingError(f"The run in {name} is unfinished. Repeat its train command to resume.")
    return run.release


def _is_plainly_a_path(name: str, path: UPath) -> bool:
    """Returns whether the name looks like a path, perhaps a mistyped one. Such a name is never sent to the hub."""
    return path.exists() or name.count("/") > 1 or name[:1] in "./~" or ("/" in name and path.parent.is_dir())


def _download(name: str, patterns: list[str], revision: str | None) -> Location:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import tqdm

    # The hub draws progress bars even for files that it has cached, so every command would begin with them.
    class DelayedBar(tqdm):
        __init__ = partialmethod(tqdm.__init__, delay=2)
        set_description = partialmethod(tqdm.set_description, refresh=False)
        set_description_str = partialmethod(tqdm.set_description_str, refresh=False)

    try:
        folder = UPath(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DelayedBar))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise TrainingError(
            f"{name} is not a folder, and the model hub did not supply it ({type(error).__name__}). "
            "Check the name and the connection, or download the model and give its folder."
        ) from error
    # The hub's cache names each folder after its commit.
    return Location(folder, name, revision=folder.name)
