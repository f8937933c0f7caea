"""What a release must say about the dataset that it was trained on.

Each sentence follows from the dataset's settings alone. One that appeared only for some data would leak that data.
"""

from collections.abc import Iterable

from pipelines.dataset.manifest import READERS_KEEP_ROWS_APART, READERS_KEEP_TOOL_CALLS, Manifest

EARLIER_READERS = (
    "The data was prepared by an earlier version of usertune. If it came from tables, one row may have changed how "
    "others were read: their quotes, the order of day and month in their dates, or which field held their text."
)
_STACK_EXCHANGE_EDITS = (
    "Anyone can edit a Stack Exchange post. Its text counts as its owner's, so the people who edited it are not "
    "protected there."
)
_AGENTS_IN_A_CHAT = (
    "A conversation belongs to its customer. The agents who answered in it are not protected, "
    "since their turns are spread over many customers."
)
# The same for every layout, so that the same chats give a dataset with the same fingerprint in all of them.
CHATS_NOT_COVERED = (
    _AGENTS_IN_A_CHAT,
    "If chats came as a row per turn, each conversation id is taken to be one customer's. Where it is not, an "
    "agent's turn may be kept for the wrong customer, or be lost to one because of another's row.",
)
_OTHERS_IN_A_CHAT = (
    "Whatever anyone else wrote in a customer's conversation counts as that customer's. Its author is not protected "
    "there, even if they are a user too."
)
_STACK_EXCHANGE_SOURCES = ("stackexchange", "tff")
_CHAT_SETTINGS = {"messages_field", "conversation_field", "reply_field"}
# The sources that read tables, or can read a dataset that was made from tables.
_TABLE_SOURCES = ("table", "stackexchange", "tfds", "grouper")
# How the sentences begin that version 1 of the readers stored only if some row needed them.
_QUOTES_OPENING = "Quotes in a TSV file were kept as text because of some of its rows"
_DATES_OPENING = "The order of day and month was taken from other rows of a file"


def disclosures_of(manifest: Manifest) -> list[str]:
    """Returns the sentences for the `not_covered` of a release that was trained on this dataset."""
    sentences = inheritable_disclosures(manifest)
    # The settings of any layout of chats store that sentence, and it passes to what is made from them. This one is not
    # stored beside it, since that would change the fingerprints.
    if _AGENTS_IN_A_CHAT in sentences:
        sentences.append(_OTHERS_IN_A_CHAT)
    return sentences


def inheritable_disclosures(manifest: Manifest) -> list[str]:
    """Returns the sentences that pass to a dataset which is made from this one's shards."""
    sentences = without_data_dependent(manifest.not_covered)
    is_by_earlier_readers = manifest.readers_version < READERS_KEEP_ROWS_APART
    if is_by_earlier_readers and manifest.job.source in _TABLE_SOURCES and not manifest.public:
        sentences.append(EARLIER_READERS)
    if manifest.job.source in _STACK_EXCHANGE_SOURCES:
        sentences.append(_STACK_EXCHANGE_EDITS)
    return sentences


def without_data_dependent(sentences: Iterable[str]) -> list[str]:
    """Returns the sentences, without those that version 1 of the readers stored for some data only."""
    return [sentence for sentence in sentences if not sentence.startswith((_QUOTES_OPENING, _DATES_OPENING))]


def kept_quotes_as_text(manifest: Manifest) -> bool:
    """Returns whether version 1 of the readers took a TSV's quotes as text, where --tsv-quotes must now say so."""
    return any(sentence.startswith(_QUOTES_OPENING) for sentence in manifest.not_covered)


def may_lack_tool_calls(manifest: Manifest) -> bool:
    """Returns whether the dataset holds chats from a version of the readers that left out tool calls."""
    is_of_chats = manifest.job.settings.keys() & _CHAT_SETTINGS
    return manifest.readers_version < READERS_KEEP_TOOL_CALLS and bool(is_of_chats)


def is_same_dataset(first: Manifest, second: Manifest) -> bool:
    """Returns whether the two have one fingerprint, apart from the sentences that only some versions store."""

    def fingerprint(manifest: Manifest) -> str:
        stored = without_data_dependent(manifest.not_covered)
        sentences = [text for text in stored if text not in (EARLIER_READERS, _STACK_EXCHANGE_EDITS)]
        return manifest.model_copy(update={"not_covered": sentences}).fingerprint

    return fingerprint(first) == fingerprint(second)
