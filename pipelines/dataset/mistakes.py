"""Notices mistakes in preparing data: those that weaken people's protection, and those that would waste a run.

The warnings depend on the data, so they are for the engineer alone, and never go into a release.
"""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from pydantic import BaseModel
from upath import UPath

from pipelines.dataset.errors import DataError, quoted
from pipelines.dataset.example import KNOWN_ROLES
from pipelines.dataset.manifest import MANIFEST_FILE, ContentCounts, Manifest, read_manifest
from pipelines.dataset.split import Split
from pipelines.dataset.storage import is_local

SAMPLE_FILE = "corpus-sample.json"  # in a vocabulary's folder: the `DataSample` of the corpus that it was fitted on
SAMPLE_FORMAT_VERSION = 1

_NAMES_A_RECORD = re.compile(
    r"(row|record|line|index|idx|conversation|conv|convo|dialog|dialogue|chat|session|thread|ticket|case|message|msg"
    r"|post|comment|tweet|review|order|call|doc|document|example|sample)(id|uuid|key|no|nr|num|number|index)?"
)
_NAMES_A_PERSON = re.compile(r"user|customer|client|account|author|member|person|patient|sender|owner|speaker|email")
_MIN_USERS_TO_JUDGE = 10
_SUSPICIOUS_RECORDS_PER_USER = 1.05
_MAX_NEIGHBOURS = 200  # folders beside a dataset that are looked into
_TEXTS_SAMPLED = 5000
_MIN_TELLING_CHARACTERS = 30  # two people may well write the same shorter text
_MIN_SHARED_TEXTS = 5
_MIN_SHARED_INPUT_SHARE = 0.01
_UNKNOWN_ROLES_NAMED = 5


class DataSample(BaseModel):
    """Enough of a dataset to recognise the same data elsewhere. It holds no text and no folder's name."""

    format_version: int = SAMPLE_FORMAT_VERSION
    inputs: list[tuple[str, int]]  # each input file's name and size
    text_hashes: list[str] = []

    def overlaps(self, other: "DataSample") -> bool:
        """Returns whether the two seem to come from the same files, or hold several of the same texts."""
        shared_bytes = sum(size for _, size in set(self.inputs) & set(other.inputs))
        smaller_bytes = min(sum(size for _, size in sample.inputs) for sample in (self, other))
        shares_inputs = shared_bytes > _MIN_SHARED_INPUT_SHARE * smaller_bytes
        return shares_inputs or len(set(self.text_hashes) & set(other.text_hashes)) >= _MIN_SHARED_TEXTS


def sample_of_inputs(manifest: Manifest) -> DataSample:
    """Returns a sample that names the dataset's inputs, and reads none of its text."""
    return DataSample(inputs=[(os.path.basename(file.path), file.size) for file in manifest.job.inputs])


def sample_of(folder: UPath, manifest: Manifest) -> DataSample:
    """Returns a sample with the dataset's inputs, and the first texts of its first training shard."""
    split = Split(folder, manifest.splits["train"][:1])
    texts = (example.text for example in split.stream(range(min(split.examples, _TEXTS_SAMPLED))))
    hashes = {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts if len(text) >= _MIN_TELLING_CHARACTERS}
    return sample_of_inputs(manifest).model_copy(update={"text_hashes": sorted(hashes)})


def taken_as_public_warning(private_data: object, public_data: object) -> str:
    """Returns the warning that `public_data`, which is used without any protection, overlaps `private_data`."""
    return (
        f"{public_data} is treated as public, but seems to hold the same text as the private {private_data}. "
        "Public text has no protection: a vocabulary, a pretrained model or a plan that is made from it can reveal "
        "what people wrote, whatever ε the release states. Use text that really is public."
    )


def dataset_warnings(folder: UPath, manifest: Manifest) -> list[str]:
    """Returns a warning for each sign that the dataset's options do not protect the people in it."""
    own = _public_data_warning(folder, manifest) if manifest.public else _user_field_warning(folder, manifest)
    return [*filter(None, [own]), *_overlap_warnings(folder, manifest)]


def content_warnings(manifest: Manifest) -> list[str]:
    """Returns a warning for each sign that the dataset does not hold what training and evaluation need."""
    warnings = [_empty_split_warning(manifest, split) for split in ("validation", "test")]
    if manifest.contents:
        warnings += [_unknown_roles_warning(manifest.contents), _no_assistant_warning(manifest.contents)]
    return [warning for warning in warnings if warning]


def _empty_split_warning(manifest: Manifest, split: str) -> str | None:
    """Returns a warning if a held-out split is empty, unless the settings ask for none."""
    if any(shard.examples for shard in manifest.splits[split]):
        return None
    settings = manifest.job.settings
    share = settings.get(f"{split}_share")
    if settings.get(f"{split}_from"):
        remedy = f"No example has a date in its range: change --{split}-from."
    elif share:
        remedy = f"Raise --{split}-share from {share:g}, or set it to 0 if you need no such split."
    elif share is None and f"{split}_share" in settings:
        remedy = "The data kept its own splits. To divide it anew, pass --split-by user."
    else:
        return None
    return f"The split {split} is empty, so nothing can be measured on it. {remedy}"


def _unknown_roles_warning(contents: ContentCounts) -> str | None:
    unknown = {role: turns for role, turns in contents.roles.items() if role not in KNOWN_ROLES}
    if not unknown:
        return None
    names = ", ".join(map(quoted, list(unknown)[:_UNKNOWN_ROLES_NAMED]))
    if len(unknown) > _UNKNOWN_ROLES_NAMED:
        names += " and others"
    turns = sum(unknown.values()) + contents.unlisted_roles
    all_turns = sum(contents.roles.values()) + contents.unlisted_roles
    return (
        f"{turns:,} of {all_turns:,} turns have a role that is none of {', '.join(KNOWN_ROLES)}: {names}. Training "
        "takes them for the user's. Say whose they are with --agent-role or --customer-role."
    )


def _no_assistant_warning(contents: ContentCounts) -> str | None:
    if not contents.chats_without_assistant:
        return None
    return (
        f"{contents.chats_without_assistant:,} of {contents.chats:,} chats have no assistant's turn, so they hold no "
        "answer to learn from. If the answers have another role, name it with --agent-role."
    )


def _public_data_warning(folder: UPath, manifest: Manifest) -> str | None:
    if not manifest.person_fields:
        return None
    return (
        f"{folder} is treated as public, but its input has the field {manifest.person_fields[0]!r}, as people's "
        "private text would. Public text has no protection. If it is private, use `prepare` with --user-field."
    )


def _user_field_warning(folder: UPath, manifest: Manifest) -> str | None:
    """Returns a warning if the user field seems to name rows or conversations, and not people."""
    settings = manifest.job.settings
    user_field = settings.get("user_field")
    if not user_field:
        return None
    plain_name = re.sub(r"[\W_]", "", user_field.lower())
    if user_field == settings.get("conversation_field"):
        sign = "it also names the conversation"
    elif _NAMES_A_RECORD.fullmatch(plain_name):
        sign = "its name is that of a row or a conversation"
    elif _users_have_one_record(manifest):
        sign = "nearly every value of it has only one record"
    elif manifest.person_fields and not _NAMES_A_PERSON.search(plain_name):
        sign = f"the input also has the field {manifest.person_fields[0]!r}"
    else:
        return None
    return (
        f"--user-field {user_field!r} of {folder} may not identify people: {sign}. Each value is protected as one "
        "user, so a person with many values is protected far less than the release states. Name a field that stays "
        "the same for a person, such as a customer id."
    )


def _users_have_one_record(manifest: Manifest) -> bool:
    users_by_split = [sum(shard.users for shard in shards) for shards in manifest.splits.values()]
    splits_share_users = manifest.job.settings.get("split_by") in ("date", "example")
    users = max(users_by_split) if splits_share_users else sum(users_by_split)
    # A record may be cut into several examples, and several records may be joined into one.
    records = min(manifest.kept, sum(shard.examples for shard in manifest.shards))
    was_capped = bool(manifest.capped)
    return users >= _MIN_USERS_TO_JUDGE and records <= _SUSPICIOUS_RECORDS_PER_USER * users and not was_capped


def _overlap_warnings(folder: UPath, manifest: Manifest) -> Iterator[str]:
    """Yields a warning for each dataset that has the same inputs as this one, where only one of the two is public.

    It looks at the datasets beside this one, and at those that a corpus was filtered against.
    """
    own_sample = sample_of_inputs(manifest)
    filtered_against = [UPath(path) for path in manifest.job.settings.get("against", ())]
    for other_folder in dict.fromkeys([*filtered_against, *folders_beside(folder)]):
        with contextlib.suppress(DataError, OSError):  # it is not a dataset, or no longer there
            other = read_manifest(other_folder)
            if other.public != manifest.public and own_sample.overlaps(sample_of_inputs(other)):
                private, public = (other_folder, folder) if manifest.public else (folder, other_folder)
                yield taken_as_public_warning(private, public)


def folders_beside(folder: UPath) -> Iterable[UPath]:
    """Returns the datasets that share a local folder with this one, itself included."""
    if not is_local(folder):
        return []
    try:
        neighbours = list(itertools.islice(folder.parent.iterdir(), _MAX_NEIGHBOURS))
    except OSError:
        return []
    return sorted((path for path in neighbours if os.path.isfile((path / MANIFEST_FILE).path)), key=str)
