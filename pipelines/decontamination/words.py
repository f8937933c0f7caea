"""Hashes the words of many texts at once, and their runs of consecutive words.

A word is a sequence of letters, digits and marks, or one Chinese or Japanese character. Case, Unicode form,
punctuation and spacing do not count, since they change when text is copied from one page to another.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\x00-\x7f]*")  # `re` searches for this much faster than with a +
_SCRIPTS_WITHOUT_SPACES = ("CJK UNIFIED", "HIRAGANA", "KATAKANA")  # how their characters' Unicode names start
# Entry n is the mask that keeps the first n bytes of a little-endian uint64.
_FIRST_BYTES_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _fold_byte(byte: int) -> int:
    """Returns an ASCII letter or digit in lower case, 0 for any other ASCII character, and any other byte unchanged."""
    if byte > 127:
        return byte
    char = chr(byte)
    return ord(char.lower()) if char.isalnum() else 0


_FOLD_ASCII = bytes(map(_fold_byte, range(256)))  # a table for `bytes.translate`


class TextHashes(NamedTuple):
    """The 64-bit hashes of the words, or of the runs of words, of several texts, in one flat array."""

    values: np.ndarray
    counts: np.ndarray  # how many of the values belong to each text

    @property
    def offsets(self) -> np.ndarray:
        """Where each text's values start, and last where they all end."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def text_numbers(self) -> np.ndarray:
        """For each value, the number of its text."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def split_by_text(self) -> list[np.ndarray]:
        """Returns an array of values for each text."""
        return np.split(self.values, self.offsets[1:-1])


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finalizer to each value: a bijection in which every input bit affects every output bit."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def combine_hashes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one hash for each row of the columns. It depends on the order of the columns."""
    combined = columns[0].astype(np.uint64)
    for column in columns[1:]:
        combined *= _ODD_MULTIPLIER
        combined += column
    return mix_bits(combined)


@functools.lru_cache(maxsize=1 << 16)
def _fold_character(char: str) -> str:
    """Returns the character decomposed and case-folded, with spaces where it separates words."""
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
    return "".join(map(_mark_word_breaks, decomposed))


def _mark_word_breaks(char: str) -> str:
    """Returns a space in place of a separator, and puts spaces around a character that is a word by itself."""
    category = unicodedata.category(char)
    if category == "Cf":  # invisible, as a soft hyphen is
        return ""
    if category[0] not in "LMN":  # not a letter, a mark or a number
        return " "
    return f" {char} " if unicodedata.name(char, "").startswith(_SCRIPTS_WITHOUT_SPACES) else char


def _fold_text(text: str) -> bytes:
    """Returns the text's folded words in UTF-8, with zero bytes between them."""
    if text.isascii():
        partly_folded = text
    else:
        partly_folded = _NOT_ASCII.sub(lambda match: "".join(map(_fold_character, match[0])), text)
    folded = partly_folded.encode().translate(_FOLD_ASCII)
    if folded.strip(b"\0"):
        return folded
    # A text without words gets its hash as its one word. Otherwise all such texts would match each other.
    return hashlib.sha256(text.encode()).hexdigest().encode()


def hash_words(texts: Sequence[str]) -> TextHashes:
    """Returns a hash for each word of each text. Every text has at least one."""
    folded_texts = [_fold_text(text) for text in texts]
    # Zero bytes go before, between and after the texts, so every word has two edges and eight bytes to read.
    data = b"\0".join([b"", *folded_texts, bytes(8)])
    in_word = np.frombuffer(data, np.uint8) != 0
    edges = np.flatnonzero(in_word[1:] != in_word[:-1]) + 1
    word_starts = edges[::2]
    word_sizes = edges[1::2] - word_starts
    # With a stride of one byte, entry i is the eight bytes from position i, as one integer.
    eight_bytes_from = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = mix_bits(eight_bytes_from[word_starts] & _FIRST_BYTES_MASKS[np.minimum(word_sizes, 8)])

    # A longer word adds the hash of each further chunk of eight bytes, salted by the chunk's offset in the word.
    long_words = np.flatnonzero(word_sizes > 8)
    chunk_counts = (word_sizes[long_words] - 1) // 8
    chunk_words = np.repeat(long_words, chunk_counts)
    chunk_offsets = 8 * (_concatenated_ranges(chunk_counts) + 1)
    chunk_sizes = np.minimum(word_sizes[chunk_words] - chunk_offsets, 8)
    chunks = eight_bytes_from[word_starts[chunk_words] + chunk_offsets] & _FIRST_BYTES_MASKS[chunk_sizes]
    np.add.at(hashes, chunk_words, combine_hashes([chunk_offsets, chunks]))

    text_starts = np.cumsum([0, *(len(folded) + 1 for folded in folded_texts)])
    words_per_text = np.diff(np.searchsorted(word_starts, text_starts))
    return TextHashes(hashes, words_per_text)


def _concatenated_ranges(counts: np.ndarray) -> np.ndarray:
    """Returns 0, 1, ..., count - 1, for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _window_columns(hashes: TextHashes, length: int) -> list[np.ndarray]:
    """Returns `length` columns whose rows are all the windows of consecutive values, even those across two texts."""
    window_count = max(len(hashes.values) - length + 1, 0)
    return [hashes.values[shift : shift + window_count] for shift in range(length)]


def _drop_windows_across_texts(hashes: TextHashes, length: int, window_values: np.ndarray) -> TextHashes:
    """Returns the values of the windows that lie within one text, given a value for each row of `_window_columns`."""
    windows_per_text = np.maximum(hashes.counts - length + 1, 0)
    # Of the windows that start in a text, the first ones also end in it, and the others run past its end.
    inside_then_outside = np.column_stack([windows_per_text, hashes.counts - windows_per_text]).ravel()
    is_inside = np.repeat(np.tile([True, False], len(windows_per_text)), inside_then_outside)
    return TextHashes(window_values[is_inside[: len(window_values)]], windows_per_text)


def hash_runs(words: TextHashes, length: int) -> TextHashes:
    """Returns a hash for each run of `length` consecutive words in each text, in order."""
    run_hashes = combine_hashes(_window_columns(words, length))
    return _drop_windows_across_texts(words, length, run_hashes)


def window_minima(hashes: TextHashes, length: int) -> TextHashes:
    """Returns the minimum of each window of `length` consecutive hashes in each text, in order."""
    minima = functools.reduce(np.minimum, _window_columns(hashes, length))
    return _drop_windows_across_texts(hashes, length, minima)


def pad_short_texts(words: TextHashes, length: int) -> TextHashes:
    """Pads each text of fewer than `length` words with zeros, so that it has one run of that length."""
    missing = np.maximum(length - words.counts, 0)
    if not missing.any():
        return words
    text_ends = words.offsets[1:]
    return TextHashes(np.insert(words.values, np.repeat(text_ends, missing), 0), words.counts + missing)
