"""Finds the texts that copy training text. That is read once, and memory does not grow with its size."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trainer.synthesis.quality.texts import ComparedText, ngrams_of, wording_of, words_of

# A passage is this many words in a row.
PASSAGE_WORDS = 8
_HASHES_AT_ONCE = 1 << 18


def copied_shares(
    sources: Mapping[str, Sequence[ComparedText]], training_texts: Iterable[str]
) -> dict[str, dict[str, float]]:
    """Returns the share of each source's texts that equal a training text, and that do so or hold a passage of one.

    Case, spacing and punctuation are ignored.
    """
    hashes = {name: [np.array(_hashes_of(text.text)) for text in texts] for name, texts in sources.items()}
    sought = np.unique(np.concatenate([of_text for of_source in hashes.values() for of_text in of_source]))
    is_found = _find(sought, training_texts)
    shares = {}
    for name, of_source in hashes.items():
        found = [is_found[np.searchsorted(sought, of_text)] for of_text in of_source]
        shares[name] = {
            "copied_whole": float(np.mean([of_text[0] for of_text in found])),
            "copied_passage": float(np.mean([of_text.any() for of_text in found])),
        }
    return shares


def _hashes_of(text: str) -> list[int]:
    """Returns a 64-bit hash of the whole text, and then one of each passage. They hold within this process only."""
    return [hash(wording_of(text)), *map(hash, ngrams_of(words_of(text), PASSAGE_WORDS))]


def _find(sought: np.ndarray, texts: Iterable[str]) -> np.ndarray:
    """Returns whether any of the texts has each of some sorted hashes."""
    is_found = np.zeros(len(sought), bool)
    waiting: list[int] = []

    def look_up() -> None:
        hashes = np.array(waiting, np.int64)
        places = np.minimum(np.searchsorted(sought, hashes), len(sought) - 1)
        is_found[places[sought[places] == hashes]] = True
        waiting.clear()

    for text in texts:
        waiting.extend(_hashes_of(text))
        if len(waiting) >= _HASHES_AT_ONCE:
            look_up()
    look_up()
    return is_found
