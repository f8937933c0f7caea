"""One form for real and sampled texts, so that no measure can tell them apart by how they were stored."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipelines.dataset import Example
from trainer.data.whole_text_task import turns_of

# No more of a text is kept in memory.
MAX_CHARACTERS = 10_000
# Thai, Japanese and Chinese have no spaces, so there each character counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class ComparedText(NamedTuple):
    """A text, or a conversation's transcript, as the measures take it."""

    # Its first MAX_CHARACTERS.
    text: str
    # The place of its label among the task's. Without labels it is 0.
    label_number: int
    # A number for the user who wrote it. Each sample has a number of its own.
    writer: int
    # The words in the whole of it.
    length: int


class TextForm:
    """Puts texts into that form, for a task with these labels, and perhaps of conversations."""

    def __init__(self, labels: Sequence[str] | None, conversations: bool) -> None:
        self.labels, self.conversations = tuple(labels or ()), conversations
        self._label_numbers = {label.casefold(): number for number, label in enumerate(self.labels)}

    def label_number(self, label: str | None) -> int | None:
        """Returns a label's place among the task's, or None if it is not one of them."""
        return self._label_numbers.get((label or "").casefold()) if self.labels else 0

    def tidy(self, text: str) -> str:
        """Returns the text as it would be after `synthesize` had published it."""
        return transcript_of(turns_of(text)) if self.conversations else text.strip()

    def of_text(self, text: str, label_number: int, writer: int) -> ComparedText:
        """Returns a text whose label is known."""
        text = self.tidy(text)
        return ComparedText(text[:MAX_CHARACTERS], label_number, writer, len(words_of(text)))

    def of_example(self, example: Example, user: int) -> ComparedText | None:
        """Returns a real example, or None if the task could not have trained on it."""
        label_number = self.label_number(example.label)
        if label_number is None or (self.conversations and not example.messages):
            return None
        return self.of_text(example.text, label_number, user)


def transcript_of(turns: Iterable[tuple[str, str]]) -> str:
    """Returns a conversation as one text, from each turn's role and content."""
    return "\n".join(f"{role}: {content}" for role, content in turns)


def words_of(text: str) -> list[str]:
    """Returns the words of a text in lower case, without its punctuation."""
    return _WORD.findall(text.casefold())


def wording_of(text: str) -> str:
    """Returns what two texts share if they differ only in case, spacing and punctuation."""
    start = text[:MAX_CHARACTERS]
    return " ".join(words_of(start)) or start


def ngrams_of(words: Sequence[str], size: int) -> Iterable[tuple[str, ...]]:
    """Returns every run of `size` words in a row."""
    return zip(*(words[start:] for start in range(size)), strict=False)
