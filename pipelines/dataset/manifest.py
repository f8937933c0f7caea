"""The manifest: what a dataset holds and how it was made. A folder without one is unfinished."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from upath import UPath

from pipelines.dataset.errors import DataError, altered

FORMAT = "usertune-dataset"
FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
SPLITS = ("train", "validation", "test")
EXAMPLE_UNIT = "one example"  # the unit of data without users, in which each example is stored as a user


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_Frozen):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    size: int
    sha256: str


class Shard(_Frozen):
    records: StoredFile
    index: StoredFile
    users: int
    examples: int


class InputFile(_Frozen):
    path: str
    size: int


class BadRecord(_Frozen):
    file: str
    line: int
    problem: str


class Job(_Frozen):
    """Enough to run the job again."""

    source: str
    settings: dict[str, Any] = {}
    inputs: tuple[InputFile, ...] = ()


class Manifest(_Frozen):
    unit: str | None  # None for a public corpus
    not_covered: tuple[str, ...] = ()
    features: StoredFile
    splits: dict[str, tuple[Shard, ...]]
    read: int
    kept: int
    dropped: dict[str, int] = {}
    malformed: tuple[BadRecord, ...] = ()
    capped: dict[str, int] = {}
    job: Job

    @property
    def public(self) -> bool:
        return self.unit is None

    @property
    def example_level(self) -> bool:
        return self.unit == EXAMPLE_UNIT

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in SPLITS for shard in self.splits[split]]

    @property
    def files(self) -> list[StoredFile]:
        return [self.features, *(file for shard in self.shards for file in (shard.records, shard.index))]

    @property
    def fingerprint(self) -> str:
        """Names the content, and leaves out where it came from and what was dropped on the way."""
        return _digest([self.unit, self.not_covered, [[file.name, file.sha256] for file in self.files]])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_manifest(folder: UPath, manifest: Manifest) -> None:
    fields = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "fingerprint": manifest.fingerprint,
        "public": manifest.public,
        **manifest.model_dump(mode="json"),
    }
    text = json.dumps({**fields, "checksum": _digest(fields)}, indent=2)
    (folder / MANIFEST_FILE).write_bytes(text.encode() + b"\n")


def read_manifest(folder: UPath) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.exists():
        raise DataError(f"There is no dataset at {folder}. Check the path, or run `usertune prepare` first.")
    if not folder.is_dir():
        raise DataError(f"{folder} is a file, not a dataset folder. Make one with `usertune prepare`.")
    if not path.exists():
        raise DataError(
            f"{folder} has no {MANIFEST_FILE}: it is unfinished, or not a dataset. Run `usertune prepare` to its end."
        )
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise altered(path, "is not valid JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DataError(f"{path} does not describe a usertune dataset. Make one with `usertune prepare`.")
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, and this usertune reads up to {FORMAT_VERSION}. "
            "Upgrade usertune, or prepare the data again."
        )
    if fields.pop("checksum", None) != _digest(fields):
        raise altered(path, "does not match its checksum")
    try:
        return Manifest.model_validate(fields)
    except ValidationError:
        raise altered(path, "has missing or invalid fields") from None
