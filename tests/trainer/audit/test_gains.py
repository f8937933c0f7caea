"""The calibrated score, and when user inference admits that it shows nothing."""

import numpy as np
import pytest
from scipy import stats

from trainer.audit import gains, statistics
from trainer.audit.user_inference import is_too_short

PEOPLE = 600


def corpus(memorised, seed=0):
    """Each token has a gain that everyone shares, and the first half of the people gain `memorised` more."""
    rng = np.random.default_rng(seed)
    writers = np.repeat(np.arange(PEOPLE), rng.integers(5, 100, PEOPLE))
    tokens = rng.integers(300, size=len(writers))
    own = rng.normal(0, 0.5, len(writers)) + memorised * (writers < PEOPLE / 2)
    return gains.TokenGains(rng.exponential(2, 300)[tokens] + own, tokens, writers)


def auroc(scores):
    return statistics.roc(*np.split(scores, 2)).area


def test_the_score_is_what_a_plain_loop_gives():
    found = gains.TokenGains(
        np.array([3.0, 1, 0.5, 2, -1, 4, 0]), np.array([7, 7, 7, 2, 7, 9, 2]), np.r_[0, 0, 1, 1, 2, 2, 2]
    )
    centred, excess = found.gains - 1, []
    for gain, token, writer in zip(centred, found.tokens, found.writers, strict=True):
        others = centred[(found.tokens == token) & (found.writers != writer)]
        excess.append(gain - np.mean([*others, 0]))
    ranks = (stats.rankdata(excess) - 4) / 7
    expected = [ranks[:2].sum() / 2**0.5, ranks[2:4].sum() / 2**0.5, ranks[4:].sum() / 3**0.5, 0]
    assert gains.calibrated_scores(found, 4) == pytest.approx(expected)


def test_it_finds_members_whom_the_gains_that_everyone_shares_would_hide():
    found = corpus(memorised=0.15)
    assert auroc(gains.total_gains(found, PEOPLE)) < 0.6 and auroc(gains.calibrated_scores(found, PEOPLE)) > 0.85


def test_it_is_at_chance_where_training_favours_nobody():
    areas = [auroc(gains.calibrated_scores(corpus(0, seed), PEOPLE)) for seed in range(20)]
    intervals = [statistics.area_interval(area, 300, 300) for area in areas]
    assert sum(not low < 0.5 < high for low, high in intervals) <= 3


@pytest.mark.parametrize(
    ("passes", "examples_each", "users", "expected"),
    [(0.04, 2, 200, True), (0.04, 2, 5000, False), (0.04, 20, 200, False), (0.5, 1, 200, False), (3, 1, 5, False)],
)
def test_a_run_is_too_short_if_it_reads_too_few_members_to_stand_out(passes, examples_each, users, expected):
    assert is_too_short(passes, [examples_each] * users, users) == expected
