"""Finds the files behind a model's name: in a folder, in an earlier run, or on the Hugging Face hub.

The name may be that of a PEFT adapter, whose base model then has to be found too.
"""

import errno
from dataclasses import dataclass, replace
from functools import partialmethod

from upath import UPath

from pipelines.dataset.errors import printable
from pipelines.dataset.file_operations import is_file
from pipelines.dataset.paths import locate as locate_path
from trainer.errors import TrainingError
from trainer.files import read_json, sha256_of
from trainer.run_paths import ADAPTER_FOLDER, STATEMENT_FILE, RunPaths

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Among our notes in an adapter's config: `Model.digest_as_base` of the model that it was trained on.
BASE_NOTE = "usertune_base"
# The files in which PyTorch's tools pickle weights. They are never read, or downloaded.
PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
PICKLED_ADAPTER = "adapter_model.bin"

# Patterns of the files to download. A release's privacy statement is among them, since a run that starts from that
# release must account for it.
TOKENIZER_FILES = [
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    STATEMENT_FILE,
]
CONFIG_FILES = ["config.json", ADAPTER_CONFIG]
MODEL_FILES = [*TOKENIZER_FILES, *CONFIG_FILES, GENERATION_CONFIG, "model*.safetensors", WEIGHTS_INDEX, ADAPTER_WEIGHTS]


@dataclass(frozen=True)
class Location:
    """Where a model's files are. A model from the hub also has its name there, and the commit that was downloaded."""

    folder: UPath
    hub_name: str | None = None
    revision: str | None = None
    # Where the base model of a PEFT adapter is, once `with_base` has found it.
    base: "Location | None" = None

    @property
    def reference(self) -> str:
        """A name that finds the same files from any working directory."""
        return self.hub_name or str(self.folder)

    def offers(self, name: str) -> bool:
        """Returns whether the model has a file of this name, even one that was not downloaded from the hub."""
        if is_file(self.folder / name) or not self.hub_name:
            return is_file(self.folder / name)
        from huggingface_hub import file_exists

        try:
            return file_exists(self.hub_name, name, revision=self.revision)
        except Exception:  # The answer only chooses between two error messages.
            return False


def locate(name: str, patterns: list[str], revision: str | None = None) -> Location:
    """Returns the location of a model folder, of a finished run's release, or of a model on the hub.

    From the hub, it first downloads the files that match `patterns`, at `revision`.
    """
    if folder := local_folder(name):
        return Location(folder)
    if _is_plainly_a_path(name, locate_path(name)):
        raise TrainingError(f"{name} is not a folder. Give a model folder, a finished run or a hub name.")
    return _download(name, patterns, revision)


def with_base(
    location: Location, patterns: list[str], name: str | None = None, revision: str | None = None
) -> Location:
    """Returns the location with that of its base model, if it holds a PEFT adapter.

    `name` is the base that the user gives, and `revision` a commit to take in place of the one that the adapter names.
    """
    folder = location.folder
    if not is_file(folder / ADAPTER_CONFIG):
        if name:
            raise TrainingError(
                f"`model.base` is for a PEFT adapter, and {location.reference} is a whole model. Remove it."
            )
        return location
    if not name and any(is_file(folder / file) for file in (WEIGHTS, WEIGHTS_INDEX, *PICKLED_WEIGHTS)):
        return replace(location, base=location)
    config = read_json(folder / ADAPTER_CONFIG)
    named_base, named_revision = _base_in_run(folder) or (config.get("base_model_name_or_path"), config.get("revision"))
    if not (name := name or named_base):
        raise TrainingError(
            f"{location.reference} holds a PEFT adapter that does not name its base model. To train from it, set "
            "`model.base`. To generate, give its run, or a copy that has the base's config.json and weights in it too."
        )
    try:
        base = locate(str(name), patterns, revision or (named_revision if name == named_base else None))
    except TrainingError as error:
        raise TrainingError(
            f"The base model of the adapter in {location.reference} was not found. {error} To train from the adapter, "
            "`model.base` can give its place."
        ) from error
    # Our own adapter names such a folder when it has taken in the adapter that lies there.
    is_meant_alone = base.folder == folder or BASE_NOTE in (config.get("auto_mapping") or ())
    if is_file(base.folder / ADAPTER_CONFIG) and not (is_meant_alone and is_file(base.folder / "config.json")):
        raise TrainingError(
            f"{base.reference}, the base of the adapter in {location.reference}, is a PEFT adapter too. Give a whole "
            "model as `model.base`. PEFT's merge_and_unload makes one."
        )
    return replace(location, base=base)


def _base_in_run(adapter: UPath) -> tuple[str, str | None] | None:
    """Returns the base's name and revision if the adapter is still in its run, whose spec knows even a local path."""
    release = adapter.parent if adapter.name == ADAPTER_FOLDER else adapter
    run = RunPaths(release.parent)
    if release != run.release or not is_file(run.spec_file):
        return None
    start = read_json(run.spec_file).get("base", {})
    base = start.get("under_adapter", start)
    return base.get("reference"), base.get("revision")


def local_folder(name: str) -> UPath | None:
    """Returns the folder of a model's files on a disk or in a bucket, or None if the name is not that of a folder."""
    path = locate_path(name)
    return _model_folder_in(path, name) if path.is_dir() else None


def _model_folder_in(folder: UPath, name: str) -> UPath:
    """Returns the release if the folder is a run or a part of that release, and otherwise the folder itself."""
    run = RunPaths(folder)
    is_run = run.spec_file.is_file() or run.release.is_dir()
    if not is_run:
        return folder.parent if _is_adapter_without_statement(folder) else folder
    if not run.is_finished():
        raise TrainingError(f"The run in {name} is unfinished. Repeat its train command to resume.")
    return run.release


def _is_adapter_without_statement(folder: UPath) -> bool:
    """Returns whether the folder is the adapter/ of a release that was written before those had their own statement.

    That release is the same model, with the adapter merged in float32, and it says what the model has cost.
    """
    if folder.name != ADAPTER_FOLDER or not is_file(folder.parent / STATEMENT_FILE):
        return False
    hashes = read_json(folder.parent / STATEMENT_FILE).get("files", {})
    return f"{ADAPTER_FOLDER}/{STATEMENT_FILE}" not in hashes and all(
        is_file(folder / name) and sha256_of(folder / name) == hashes.get(f"{ADAPTER_FOLDER}/{name}")
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    )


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
