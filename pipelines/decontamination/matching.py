"""Decides when two texts match: keys propose a pair cheaply, and exact measures then confirm it.

Two texts are near-duplicates if their sets of shingles, which are runs of a few consecutive words, mostly overlap. They
share a passage if they have many words in common, in long runs.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rensa import RMinHash

from pipelines.decontamination.words import (
    TextHashes,
    combine_hashes,
    hash_runs,
    hash_words,
    pad_short_texts,
    window_minima,
)

# Near-duplicates, as in Lee et al. 2022.
SHINGLE_WORDS = 5
SIMILARITY_THRESHOLD = 0.8
# A text's MinHash signature is cut into bands, and each band is hashed into a key. A pair of similarity s shares a band
# with probability 1 - (1 - s^6)^20, which is 99.8% at the threshold.
BANDS = 20
BAND_SIZE = 6
BAND_BYTES = 16 * BANDS  # what a text's band keys take in a shuffle, each with the text's id

# A passage is this many shared words. They may be in several runs, so that a changed word does not hide the passage.
MIN_PASSAGE_WORDS = 50
RUN_WORDS = 13  # the shortest run that counts
# Winnowing (Schleimer et al. 2003) guarantees that texts which share a run this long share a key.
GUARANTEED_RUN_WORDS = 25

_BATCH_CHARACTERS = 1 << 18  # the arrays for this much text stay in the processor's cache
_SIGNATURE_BYTES = 8 * BANDS * BAND_SIZE


class QueryText(NamedTuple):
    """A text that documents are compared with, and removed for matching: an example, a post or another document."""

    id: int
    text: str
    url: str  # "" if it has none


def hash_in_batches(texts: Sequence[str]) -> Iterator[tuple[int, TextHashes]]:
    """Yields, for a few texts at a time, the number of the first text and the hashes of their words."""
    start = 0
    batch_size = 0
    for end, text in enumerate(texts, 1):
        batch_size += len(text) + _SIGNATURE_BYTES
        if batch_size >= _BATCH_CHARACTERS or end == len(texts):
            yield start, hash_words(texts[start:end])
            start = end
            batch_size = 0


def _hash_shingles(words: TextHashes) -> TextHashes:
    return hash_runs(pad_short_texts(words, SHINGLE_WORDS), SHINGLE_WORDS)


def band_keys(words: TextHashes) -> np.ndarray:
    """Returns a row of BANDS keys for each text. Near-duplicates almost always share one of them."""
    shingles = _hash_shingles(words)
    offsets = shingles.offsets.astype(np.uint64)
    signatures = RMinHash.digest_matrix_from_flat_token_hashes(shingles.values, offsets, BANDS * BAND_SIZE, 0)
    signature_values = np.fromiter(itertools.chain.from_iterable(signatures.to_rows()), np.uint64)
    bands = signature_values.reshape(-1, BANDS, BAND_SIZE)
    # A band's number is hashed with its values, so that only the same band of two texts can match.
    band_numbers = np.broadcast_to(np.arange(BANDS), bands.shape[:2])
    return combine_hashes([band_numbers, *np.moveaxis(bands, 2, 0)])


def passage_keys(words: TextHashes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys that find shared passages, and the number of each key's text.

    A key is the lowest hash in a window of consecutive runs, which gives about one key for every seven words. A text
    that is too short to hold a passage has none.
    """
    minima = window_minima(hash_runs(words, RUN_WORDS), GUARANTEED_RUN_WORDS - RUN_WORDS + 1)
    keys = minima.values
    text_numbers = minima.text_numbers
    keep = (words.counts >= MIN_PASSAGE_WORDS)[text_numbers]
    # Neighbouring windows often have the same minimum, and one key is enough.
    keep[1:] &= (keys[1:] != keys[:-1]) | (text_numbers[1:] != text_numbers[:-1])
    return keys[keep], text_numbers[keep]


def sentence_keys(words: TextHashes) -> tuple[np.ndarray, np.ndarray]:
    """Returns extra keys for posts whose sentences are out of order, and the number of each key's text.

    Most sentences are shorter than a window of `passage_keys`, so their minima need not be those of a page that quotes
    them. These keys are the runs' hashes in the lowest quarter of the range, where 98% of a page's passage keys lie.
    """
    runs = hash_runs(words, RUN_WORDS)
    text_numbers = runs.text_numbers
    keep = (words.counts >= MIN_PASSAGE_WORDS)[text_numbers] & (runs.values < 1 << 62)
    return runs.values[keep], text_numbers[keep]


class TextProfile:
    """The hashes of one text's shingles and runs, which the exact comparisons work on."""

    def __init__(self, shingles: np.ndarray, runs: np.ndarray) -> None:
        self._shingles = _sorted_unique(shingles)
        self._runs = runs  # in the order of the text

    @functools.cached_property
    def _unique_runs(self) -> np.ndarray:
        return _sorted_unique(self._runs)

    def similarity(self, other: "TextProfile") -> float:
        """Returns the Jaccard similarity of the two texts' sets of shingles."""
        smaller, larger = sorted([self._shingles, other._shingles], key=len)
        shared = int(np.count_nonzero(_is_in_sorted(smaller, larger)))
        return shared / (len(smaller) + len(larger) - shared)

    def count_passage_words(self, other: "TextProfile") -> int:
        """Returns how many words the two texts share in runs, or 0 if that is too few for a passage.

        The words are counted in each text, and the lower count is used. Otherwise a sentence that one text repeats
        would add up to a passage.
        """
        shorter, longer = sorted([self, other], key=lambda profile: len(profile._runs))
        shared_words = shorter._count_words_covered_by(longer)
        if shared_words >= MIN_PASSAGE_WORDS:
            shared_words = min(shared_words, longer._count_words_covered_by(shorter))
        return shared_words if shared_words >= MIN_PASSAGE_WORDS else 0

    def _count_words_covered_by(self, other: "TextProfile") -> int:
        """Returns how many of this text's words are in a run that the other text has too."""
        run_starts = np.flatnonzero(_is_in_sorted(self._runs, other._unique_runs))
        if not len(run_starts):
            return 0
        # Runs overlap, so each counts only up to the start of the next, and the last counts whole.
        return int(np.minimum(np.diff(run_starts), RUN_WORDS).sum()) + RUN_WORDS


def profile_texts(texts: Sequence[str]) -> Iterator[TextProfile]:
    """Yields the profile of each text."""
    for _, words in hash_in_batches(texts):
        shingles = _hash_shingles(words).split_by_text()
        runs = hash_runs(words, RUN_WORDS).split_by_text()
        yield from map(TextProfile, shingles, runs)


def _sorted_unique(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    differs_from_previous = ordered[1:] != ordered[:-1]
    return np.concatenate([ordered[:1], ordered[1:][differs_from_previous]])


def _is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Returns, for each of `values`, whether it is among `sorted_values`."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values
