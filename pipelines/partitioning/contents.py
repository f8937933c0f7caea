"""Counts a dataset's labels and roles, in bounded memory however many different ones the data has."""

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel, Field
from upath import UPath

from pipelines.dataset.example import ASSISTANT_ROLE, KNOWN_ROLES, feature_names_in_schema
from pipelines.dataset.manifest import ContentCounts, Manifest
from pipelines.dataset.split import Split

MAX_NAMES = 1000  # of labels, and of roles
MAX_NAME_LENGTH = 100  # longer names are cut, and counted together if they start alike


class NameTally(BaseModel):
    """Counts names. Of more than MAX_NAMES it lists the known roles, and then the first in alphabetical order.

    Unlike the commonest, those can be found exactly from partial tallies, so the workers never change the result.
    """

    by_name: Counter[str] = Field(default_factory=Counter)
    unlisted: int = 0

    def count(self, name: str, times: int) -> None:
        """Counts a name so many times."""
        by_name = self.by_name
        by_name[name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 3]}..."] += times
        if len(by_name) > 2 * MAX_NAMES:
            self._trim()

    def add(self, other: "NameTally") -> None:
        """Adds another tally to this one."""
        self.unlisted += other.unlisted
        for name, times in other.by_name.items():
            self.count(name, times)

    def finish(self) -> tuple[dict[str, int], int]:
        """Returns the counts of the listed names, the commonest first, and the count of all the others."""
        self._trim()
        return dict(sorted(self.by_name.items(), key=lambda item: (-item[1], item[0]))), self.unlisted

    def _trim(self) -> None:
        for name in sorted(self.by_name, key=lambda name: (name not in KNOWN_ROLES, name))[MAX_NAMES:]:
            self.unlisted += self.by_name.pop(name)


class ContentTally(BaseModel):
    """The labels and the chats among some examples. These tallies add up in any order."""

    labels: NameTally = Field(default_factory=NameTally)
    roles: NameTally = Field(default_factory=NameTally)
    chats: int = 0
    chats_without_assistant: int = 0

    def count_label(self, label: str, examples: int = 1) -> None:
        """Counts so many examples with this label."""
        self.labels.count(label, examples)

    def count_chat(self, roles: Sequence[str], examples: int = 1) -> None:
        """Counts so many chats whose turns have these roles."""
        self.chats += examples
        if ASSISTANT_ROLE not in roles:
            self.chats_without_assistant += examples
        for role in roles:
            self.roles.count(role, examples)

    def add(self, other: "ContentTally") -> None:
        """Adds another tally to this one."""
        self.labels.add(other.labels)
        self.roles.add(other.roles)
        self.chats += other.chats
        self.chats_without_assistant += other.chats_without_assistant

    def to_counts(self) -> ContentCounts:
        """Returns the counts as a manifest stores them."""
        labels, unlisted_labels = self.labels.finish()
        roles, unlisted_roles = self.roles.finish()
        return ContentCounts(
            labels=labels,
            unlisted_labels=unlisted_labels,
            roles=roles,
            unlisted_roles=unlisted_roles,
            chats=self.chats,
            chats_without_assistant=self.chats_without_assistant,
        )


def count_stored_contents(folder: UPath, manifest: Manifest) -> ContentCounts | None:
    """Counts from the shards, for a manifest that lacks the counts.

    Returns None unless the schema shows labels or chats, so that a large corpus of plain text is not decoded in vain.
    """
    features = feature_names_in_schema((folder / manifest.features.name).read_bytes())
    if "label" not in features and "messages" not in features:
        return None
    tally = ContentTally()
    for shard in manifest.shards:
        for example in Split(folder, [shard]).stream(range(shard.examples)):
            if example.label:
                tally.count_label(example.label)
            if example.messages:
                tally.count_chat([turn.role for turn in example.messages])
    return tally.to_counts()
