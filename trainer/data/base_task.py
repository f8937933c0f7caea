"""What every task shares: how one window of an example is chosen and tokenized, from that example alone."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pipelines.dataset import Example
from trainer.data import long_records
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer

# A number of options -> the index of the one to use.
Pick = Callable[[int], int]

_EXCERPTS_AT_ONCE = 256


def pick_first(option_count: int) -> int:
    """Always picks the first option."""
    return 0


class Excerpt(NamedTuple):
    """The part of an example that is tokenized, and how to choose the window within it."""

    example: Example
    pick: Pick
    # The size of the whole example, if this is only a part of it.
    characters_in_all: int | None = None
    # Whether a text goes on before and after it.
    is_cut_at_start: bool = False
    is_cut_at_end: bool = False

    def tokens_in_all(self, encoded: EncodedExample) -> float:
        """Returns the whole example's tokens: counted if this is all of it, and otherwise estimated."""
        if self.characters_in_all is None:
            return len(encoded)
        return self.characters_in_all / long_records.USUAL_CHARACTERS_PER_TOKEN

    def without_false_ends(self, encoded: EncodedExample) -> EncodedExample | None:
        """Returns its tokens without a begin or an end token where the text goes on, or None if too few are left."""
        if not (self.is_cut_at_start or self.is_cut_at_end):
            return encoded
        trimmed = encoded.slice(int(self.is_cut_at_start), len(encoded) - int(self.is_cut_at_end))
        return trimmed if trimmed.input_count > 0 else None


class BaseTask(ABC):
    """What all tasks share. `length` is the most inputs that one example may have in training."""

    # What an example must have for the task to use it, in words for a message.
    NEEDS: str

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer = tokenizer
        self.length = length
        self.whole_characters = long_records.whole_characters(length)

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> Sequence[EncodedExample | None]:
        """Returns each example whole, however long it is, or None for one that the task cannot use."""

    def window(self, example: EncodedExample, pick: Pick = pick_first) -> EncodedExample:
        """Returns a part of the example with at most `length` inputs. `pick` chooses among the possible parts."""
        excess = example.input_count - self.length
        start = pick(excess + 1) if excess > 0 else 0
        return example.slice(start, start + self.length + 1)

    def windows(self, examples: Iterable[Example], picks: Iterable[Pick]) -> list[EncodedExample | None]:
        """Returns the window of each example that its pick chooses, or None for one that the task cannot use.

        Of a long example, only the part around that window is tokenized.
        """
        return [
            None if encoded is None else self.window(encoded, excerpt.pick)
            for excerpt, encoded in self._encode_excerpts(examples, picks)
        ]

    def first_windows(self, examples: Iterable[Example]) -> list[EncodedExample]:
        """Returns the first window of each example that the task can use."""
        return [window for window in self.windows(examples, itertools.repeat(pick_first)) if window is not None]

    def token_counts(self, examples: Iterable[Example]) -> list[float]:
        """Returns each example's tokens, or NaN for one that the task cannot use. A long one's are estimated."""
        return [
            math.nan if encoded is None else excerpt.tokens_in_all(encoded)
            for excerpt, encoded in self._encode_excerpts(examples, itertools.repeat(pick_first))
        ]

    def _excerpt(self, example: Example, pick: Pick) -> Excerpt:
        """Returns the part of the example that holds the window which `pick` chooses. A short one stays whole."""
        return Excerpt(example, pick)

    def _encode_excerpts(
        self, examples: Iterable[Example], picks: Iterable[Pick]
    ) -> Iterator[tuple[Excerpt, EncodedExample | None]]:
        excerpts = map(self._excerpt, examples, picks)
        while batch := list(itertools.islice(excerpts, _EXCERPTS_AT_ONCE)):
            for excerpt, encoded in zip(batch, self.encode([excerpt.example for excerpt in batch]), strict=True):
                yield excerpt, None if encoded is None else excerpt.without_false_ends(encoded)
