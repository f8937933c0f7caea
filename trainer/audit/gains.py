"""Turns how much likelier training made each token into a score for each person who wrote some.

A token's *gain* is log p_tuned − log p_starting. Most of it says nothing about its writer: training makes the corpus's
usual words likelier for everyone. No score here knows who was trained on.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats


class TokenGains(NamedTuple):
    """One entry for each token that a loss is taken on. A classifier has one for each example: its label."""

    gains: np.ndarray
    tokens: np.ndarray
    # Numbered from 0.
    writers: np.ndarray


def total_gains(found: TokenGains, people: int) -> np.ndarray:
    """Returns the sum of each person's gains, in nats."""
    return np.bincount(found.writers, found.gains, people)


def calibrated_scores(found: TokenGains, people: int) -> np.ndarray:
    """Returns how far each person's tokens gained more than the same tokens did in the other people's texts.

    Each token counts by its rank, so a few huge changes cannot drown many small ones. A person's sum is divided by the
    root of their number of tokens, which is about how its spread grows, so long and short texts share one threshold.
    """
    gains = found.gains - np.median(found.gains)
    excess = gains - _usual_gains(found._replace(gains=gains), people)
    centred_ranks = (stats.rankdata(excess) - 0.5) / len(excess) - 0.5
    token_counts = np.bincount(found.writers, minlength=people)
    return np.bincount(found.writers, centred_ranks, people) / np.sqrt(np.maximum(token_counts, 1))


def _usual_gains(found: TokenGains, people: int) -> np.ndarray:
    """Returns each token's mean gain in other people's texts, with one more 0 that steadies a rare token's mean."""

    def over_others(values: np.ndarray) -> np.ndarray:
        return np.bincount(by_token, values)[by_token] - np.bincount(by_token_and_writer, values)[by_token_and_writer]

    _, by_token = np.unique(found.tokens, return_inverse=True)
    _, by_token_and_writer = np.unique(by_token * people + found.writers, return_inverse=True)
    return over_others(found.gains) / (over_others(np.ones(len(found.gains))) + 1)
