"""The measures that only count words: the texts' lengths, and their diversity."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.stats import wasserstein_distance

from trainer.synthesis.quality.texts import ComparedText, ngrams_of, wording_of, words_of

_MAX_NGRAMS = 200_000


def length_scores(texts: Sequence[ComparedText], held_out: Sequence[ComparedText]) -> dict[str, float]:
    """Returns the lengths in words, and the mean change that would give them the held-out texts' distribution."""
    lengths = [text.length for text in texts]
    low, median, high = np.percentile(lengths, [10, 50, 90]).tolist()
    gap = float(wasserstein_distance(lengths, [text.length for text in held_out]))
    return {"length_p10": low, "length_median": median, "length_p90": high, "length_gap": gap}


def distinct_shares(sources: Mapping[str, Sequence[ComparedText]], size: int) -> dict[str, float | None]:
    """Returns the share of each source's n-grams that are distinct.

    The share falls as text is added, so it is taken over the same number of n-grams in each source. If one has none,
    all the shares are None.
    """

    def ngrams(name: str, limit: int) -> Iterator[tuple[str, ...]]:
        by_text = (ngrams_of(words_of(text.text), size) for text in sources[name])
        return itertools.islice(itertools.chain.from_iterable(by_text), limit)

    count = min(sum(1 for _ in ngrams(name, _MAX_NGRAMS)) for name in sources)
    return {name: len(set(ngrams(name, count))) / count if count else None for name in sources}


def repeated_share(texts: Sequence[ComparedText]) -> float:
    """Returns the share of the texts that repeat an earlier one, but for case, spacing and punctuation."""
    return 1 - len({wording_of(text.text) for text in texts}) / len(texts)
