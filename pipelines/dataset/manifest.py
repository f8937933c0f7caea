"""The manifest: what a dataset holds and how it was made. A folder without one is unfinished."""

import hashlib
import itertools
import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from upath import UPath

from pipelines.dataset.errors import DataError, altered_dataset_error

FORMAT = "usertune-dataset"
# A dataset has a later version only where an earlier reader would pass over something: 2 for tool calls, tools or
# documents, and 3 for a tie to a ledger, whose cap must not be ignored.
FORMAT_VERSION = 3
READERS_VERSION = 4
READERS_KEEP_ROWS_APART = 2  # from this version of the readers on, no user's row can change how another's is read
READERS_KEEP_TOOL_CALLS = 3
READERS_KNOW_MORE_EXPORTS = 4  # corrected how mail, tables and Stack Exchange's files are read
MANIFEST_FILE = "manifest.json"
WORK_PREFIX = ".unfinished-"  # begins the name of whatever an unfinished job keeps in a dataset's folder
SPLITS = ("train", "validation", "test")
EXAMPLE_UNIT = "one example"  # the privacy unit of data without users, in which each example is stored as a user


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_FrozenModel):
    """A file in the dataset's folder, with the size and hash that it must have."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    size: int
    sha256: str


class Shard(_FrozenModel):
    """One part of a split: a TFRecord file, its index, and how many users and examples it holds."""

    records: StoredFile
    index: StoredFile
    users: int
    examples: int


class InputFile(_FrozenModel):
    """A file that the job read, and its size in bytes."""

    path: str
    size: int


class BadRecord(_FrozenModel):
    """Where a malformed input record is, and what is wrong with it."""

    file: str
    line: int
    problem: str


class JobSpec(_FrozenModel):
    """The source, settings and inputs that a dataset was made from: enough to run its job again."""

    source: str
    settings: dict[str, Any] = {}
    inputs: tuple[InputFile, ...] = ()


class ContentCounts(_FrozenModel):
    """How often each label and each role occurs in a dataset. Only so many are listed by name, the commonest first."""

    labels: dict[str, int] = {}  # the examples with each
    unlisted_labels: int = 0  # the examples with any other label
    roles: dict[str, int] = {}  # the turns with each
    unlisted_roles: int = 0  # the turns with any other role
    chats: int = 0
    chats_without_assistant: int = 0


class LedgerTie(_FrozenModel):
    """The ledger on which all that is spent on a dataset must be recorded."""

    path: str
    id: str


class Manifest(_FrozenModel):
    """The content of manifest.json. It is as private as the dataset, since its counts and hashes are exact."""

    unit: str | None  # the privacy unit, which says what one user is; None for a public corpus
    not_covered: tuple[str, ...] = ()  # sentences that a release must disclose because of how the data was made
    features: StoredFile
    splits: dict[str, tuple[Shard, ...]]
    read: int  # input records; equals `kept` plus all of `dropped`
    kept: int
    dropped: dict[str, int] = {}  # by reason
    malformed: tuple[BadRecord, ...] = ()  # only the first ones, if there are many
    capped: dict[str, int] = {}  # the users over a cap, and the examples cut from records that were kept in part
    job: JobSpec
    readers_version: int = 1
    person_fields: tuple[str, ...] = ()  # the input's unread fields whose names suggest that they identify people
    tool_calls: int = 0
    examples_with_tools: int = 0  # those that have tool definitions
    examples_with_documents: int = 0
    contents: ContentCounts | None = None  # None if whatever wrote the dataset did not count them
    ledger: LedgerTie | None = Field(default=None, exclude_if=lambda tie: tie is None)

    @property
    def has_tool_use(self) -> bool:
        """Whether any example has tool calls, tool definitions or documents."""
        return bool(self.tool_calls or self.examples_with_tools or self.examples_with_documents)

    @property
    def format_version(self) -> int:
        """The earliest version of the format that can hold this dataset."""
        if self.ledger:
            return 3
        return 2 if self.has_tool_use else 1

    @property
    def public(self) -> bool:
        """Whether this is a public corpus, which has no users."""
        return self.unit is None

    @property
    def example_level(self) -> bool:
        """Whether each example is its own user, so that the guarantee protects single examples."""
        return self.unit == EXAMPLE_UNIT

    @property
    def is_split_by_user(self) -> bool:
        """Whether the settings put all of each user's data into one split, so that the splits hold different people."""
        settings = self.job.settings
        # Data that keeps its publisher's splits has no shares. An earlier version's may have them all the same.
        is_by_default = settings.get("split_by") is None and settings.get("test_share") is not None
        return settings.get("split_by") == "user" or (is_by_default and self.readers_version > 1)

    @property
    def shards(self) -> list[Shard]:
        """The shards of all the splits."""
        return list(itertools.chain.from_iterable(self.splits[split] for split in SPLITS))

    @property
    def files(self) -> list[StoredFile]:
        """Every file of the dataset except the manifest itself."""
        files = [self.features]
        for shard in self.shards:
            files += [shard.records, shard.index]
        return files

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the content. Where the data came from and what was dropped do not affect it."""
        file_hashes = [[file.name, file.sha256] for file in self.files]
        return hash_json([self.unit, self.not_covered, file_hashes])


def hash_json(value: object) -> str:
    """Returns the SHA-256 of a value as JSON, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_manifest(folder: UPath, manifest: Manifest) -> None:
    """Writes manifest.json, adding the format's name and version, the fingerprint, and a checksum of all the rest."""
    fields = {
        "format": FORMAT,
        "format_version": manifest.format_version,
        "fingerprint": manifest.fingerprint,
        "public": manifest.public,
        **manifest.model_dump(mode="json"),
    }
    text = json.dumps({**fields, "checksum": hash_json(fields)}, indent=2)
    (folder / MANIFEST_FILE).write_bytes(text.encode() + b"\n")


def read_manifest(folder: UPath) -> Manifest:
    """Reads a dataset's manifest. Raises DataError if it is missing, damaged, or in another or a newer format."""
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
        raise altered_dataset_error(path, "is not valid JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DataError(f"{path} does not describe a usertune dataset. Make one with `usertune prepare`.")
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, and this usertune reads up to {FORMAT_VERSION}. "
            "Upgrade usertune, or prepare the data again."
        )
    checksum = fields.pop("checksum", None)
    if checksum != hash_json(fields):
        raise altered_dataset_error(path, "does not match its checksum")
    try:
        return Manifest.model_validate(fields)
    except ValidationError:
        raise altered_dataset_error(path, "has missing or invalid fields") from None
