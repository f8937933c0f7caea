"""Makes the tables of (key, id) that bring texts together: two texts are compared only if they share a key.

Keys come from MinHash bands, passages and URLs. They all go into one table, since a pair is compared in every way,
whichever kind of key proposed it.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from pipelines.decontamination.buckets import make_table
from pipelines.decontamination.examples import is_post
from pipelines.decontamination.matching import (
    BANDS,
    QueryText,
    band_keys,
    hash_in_batches,
    passage_keys,
    sentence_keys,
)
from pipelines.decontamination.urls import normalise_url


def compute_keys(
    ids: np.ndarray, texts: Sequence[str], urls: Sequence[str], *, with_table: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a row of band keys for each text, and a table of (key, id) with their band, passage and URL keys.

    The table is what pairs documents with examples. It is empty unless `with_table` is set.
    """
    band_batches = []
    tables = [make_table(ids[:0], ids[:0])]
    for first_text, words in hash_in_batches(texts):
        band_batches.append(band_keys(words))
        if with_table:
            keys, text_numbers = passage_keys(words)
            tables.append(make_table(keys, ids[first_text + text_numbers]))
    bands = np.concatenate(band_batches)
    if with_table:
        tables.append(_make_url_table(ids, urls))
        tables.append(make_table(bands.ravel(), ids.repeat(BANDS)))
    return bands, np.concatenate(tables)


def _make_url_table(ids: np.ndarray, urls: Sequence[str]) -> np.ndarray:
    """Returns a table of (hash of the normalised URL, id), for the texts that have a URL."""
    url_hashes = b"".join(hashlib.sha256(normalise_url(url).encode()).digest()[:8] for url in urls if url)
    has_url = [bool(url) for url in urls]
    return make_table(np.frombuffer(url_hashes, "<u8"), ids[has_url])


def compute_example_keys(examples: Sequence[QueryText]) -> np.ndarray:
    """Returns a table of (key, id) for these examples and posts. A post has sentence keys as well as the usual ones."""
    query_ids, texts, urls = zip(*examples, strict=True)
    ids = np.array(query_ids, np.uint64)
    _, usual_keys = compute_keys(ids, texts, urls, with_table=True)
    tables = [usual_keys]
    post_positions = np.flatnonzero(is_post(ids))
    post_ids = ids[post_positions]
    for first_post, words in hash_in_batches([texts[position] for position in post_positions]):
        keys, text_numbers = sentence_keys(words)
        tables.append(make_table(keys, post_ids[first_post + text_numbers]))
    return np.concatenate(tables)
