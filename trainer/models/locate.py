"""Finds the files behind a model's name: in a folder, in an earlier run, or on the Hugging Face hub."""

import errno
from dataclasses import dataclass
from functools import partialmethod

from upath import UPath

from pipelines.dataset.errors import printable
from pipelines.dataset.paths import locate as locate_path
from trainer.errors import TrainingError
from trainer.run_paths import STATEMENT_FILE, RunPaths

# Patterns of the files to download. A release's privacy statement is among them, since a run that starts from that
# release must account for it.
TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    STATEMENT_FILE,
]
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ["config.json", ADAPTER_CONFIG]
MODEL_FILES = [*TOKENIZER_FILES, *CONFIG_FILES, "model*.safetensors", "model.safetensors.index.json"]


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
    if folder := local_folder(name):
        return Location(folder)
    if _is_plainly_a_path(name, locate_path(name)):
        raise TrainingError(f"{name} is not a folder. Give a model folder, a finished run or a hub name.")
    return _download(name, patterns, revision)


def local_folder(name: str) -> UPath | None:
    """Returns the folder of a model's files on a disk or in a bucket, or None if the name is not that of a folder."""
    path = locate_path(name)
    return _model_folder_in(path, name) if path.is_dir() else None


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
    from huggingface_hub.utils import tqdm

    # The hub draws progress bars even for files that it has cached, so every command would begin with them.
    class DelayedBar(tqdm):
        __init__ = partialmethod(tqdm.__init__, delay=2)
        set_description = partialmethod(tqdm.set_description, refresh=False)
        set_description_str = partialmethod(tqdm.set_description_str, refresh=False)

    try:
        folder = UPath(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DelayedBar))
    except Exception as error:  # The hub's client passes on the errors of its HTTP library and of Xet's.
        raise TrainingError(
            f"{name} is not a folder, and the model hub did not supply it. {_explain_hub_error(name, error)} "
            "You can also download the model yourself, and give its folder."
        ) from error
    # The hub's cache names each folder after its commit.
    return Location(folder, name, revision=folder.name)


def _explain_hub_error(name: str, error: BaseException) -> str:
    """Returns the cause of a failed download, with its remedy."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return (
            f"It is gated: accept its licence at https://huggingface.co/{name}, and set HF_TOKEN to an access token "
            "of that account."
        )
    if any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in causes):
        return "Check the name. For a private model, set HF_TOKEN to an access token."
    if statuses & {401, 403}:
        return "Access was refused. Check HF_TOKEN, and whether the model has a licence to accept on its page."
    if getattr(causes[-1], "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"Its cache cannot be written ({causes[-1]}). Free some space, or set HF_HOME to another folder."
    detail = printable(str(causes[-1]).partition("\n")[0][:200])
    return (
        f"The download failed ({type(causes[-1]).__name__}: {detail}). Check the name, the connection and any proxy "
        "(HTTPS_PROXY). If only large files fail, set HF_HUB_DISABLE_XET=1."
    )
