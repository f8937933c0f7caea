"""Finds the files behind a model's name: on the hub, in a folder or in an earlier run."""

from dataclasses import dataclass
from functools import partialmethod

from upath import UPath

from trainer.errors import TrainingError
from trainer.files import is_local

TOKENIZER_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "privacy.json"),
]
MODEL_FILES = [*TOKENIZER_FILES, "config.json", "model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Location:
    folder: UPath
    hub_name: str | None = None
    revision: str | None = None

    @property
    def reference(self) -> str:
        """A name that finds the same files from any working directory."""
        return self.hub_name or str(self.folder)


def locate(name: str, patterns: list[str], revision: str | None = None) -> Location:
    path = UPath(name)
    path = path.expanduser().absolute() if is_local(path) else path
    if path.is_dir():
        if (path / "private" / "run.json").is_file() or (path / "release").is_dir():
            if not (path / "release" / "privacy.json").is_file():
                raise TrainingError(f"The run in {name} is unfinished. Repeat its train command to resume.")
            path = path / "release"
        return Location(path)
    # What is plainly a path is not sent to the hub.
    if path.exists() or name.count("/") > 1 or name[:1] in "./~" or ("/" in name and path.parent.is_dir()):
        raise TrainingError(f"{name} is not a folder. Give a model folder, a finished run or a hub name.")
    return _download(name, patterns, revision)


def _download(name: str, patterns: list[str], revision: str | None) -> Location:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import tqdm

    # The hub draws its bars even for files that it has cached, which would open every command.
    class SlowOnly(tqdm):
        __init__ = partialmethod(tqdm.__init__, delay=2)
        set_description = partialmethod(tqdm.set_description, refresh=False)
        set_description_str = partialmethod(tqdm.set_description_str, refresh=False)

    try:
        folder = UPath(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=SlowOnly))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise TrainingError(
            f"{name} is not a folder, and the model hub did not supply it ({type(error).__name__}). "
            "Check the name and the connection, or download the model and give its folder."
        ) from None
    return Location(folder, name, revision=folder.name)
