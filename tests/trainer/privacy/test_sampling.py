from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from accounting import Mechanism
from pipelines.dataset import open_dataset
from tests import tiny
from trainer.data.shuffling import shuffled
from trainer.privacy import sampling
from trainer.privacy.secret import Secret

STEPS = 2000


def draws_over_steps(split, method, rate, group_size, seed=0, steps=STEPS):
    sample = sampling.private_sampler(split, Mechanism(method, rate, 1, group_size, 1.0, steps), Secret.from_seed(seed))
    return [sample(step) for step in range(steps)]


def assert_binomial(observations, trials, rate):
    edges = np.unique(stats.binom.ppf(np.linspace(0.05, 0.95, 10), trials, rate))
    expected = np.diff([0, *stats.binom.cdf(edges, trials, rate), 1]) * len(observations)
    observed = np.bincount(np.searchsorted(edges, observations), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > 0.001


@pytest.fixture(scope="module")
def split(data):
    return open_dataset(data).split("train")


@pytest.mark.parametrize("method", ["uls", "els"])
def test_the_hosts_shares_partition_the_draw(split, method):
    mechanism, secret = Mechanism(method, 0.4, 1, 2, 1.0, 1), Secret.from_seed(0)
    whole = sampling.private_sampler(split, mechanism, secret)(0)
    shares = [sampling.private_sampler(split, mechanism, secret, slice(host, None, 3))(0) for host in range(3)]
    assert all(shares)
    assert sorted(draw for share in shares for draw in share) == sorted(whole)


@pytest.mark.parametrize("rate", [0.1, 1 / 3, 1e-9, 3e-20, 1 - 2**-53, 1.0])
def test_the_threshold_rounds_down(rate):
    assert 0 <= Fraction(rate) * 2**64 - sampling.threshold(rate) < 1


def test_a_coin_is_compared_in_all_64_bits():
    class Coins:
        def words(self, count):
            return np.array([2**62 - 1, 2**62, 2**62 + 1], np.uint64)

    assert sampling.poisson(Coins(), 3, 0.25).tolist() == [0]


def test_a_large_population_reads_one_coin_each():
    secret = Secret.from_seed(0)
    coins = secret.stream("test").words(200_000).tolist()
    expected = [member for member, coin in enumerate(coins) if coin < 2**58]
    assert sampling.poisson(secret.stream("test"), 200_000, 2**-6).tolist() == expected


def test_uls_takes_each_user_independently(split):
    taken = np.zeros((STEPS, split.users), bool)
    for step, draws in enumerate(draws_over_steps(split, "uls", 0.2, 2)):
        assert len({draw.user for draw in draws}) == len(draws)
        taken[step, [draw.user for draw in draws]] = True
    assert_binomial(taken.sum(axis=1), split.users, 0.2)
    assert_binomial(taken.reshape(-1, 20, split.users).sum(axis=1).ravel(), 20, 0.2)
    assert np.abs(np.corrcoef(taken.T) - np.eye(split.users)).max() < 5 / np.sqrt(STEPS)


def test_uls_draws_a_users_examples_afresh_and_evenly(split):
    user = int(np.argmax(split.examples_per_user))
    count, seen = int(split.examples_per_user[user]), Counter()
    for draws in draws_over_steps(split, "uls", 1.0, 2, steps=400):
        assert [len(set(draw.examples)) for draw in draws] == np.minimum(split.examples_per_user, 2).tolist()
        seen.update(draws[user].examples)
    assert stats.chisquare([seen[example] for example in range(count)]).pvalue > 0.001


def test_els_samples_a_fixed_pool_of_at_most_g_examples_a_user(split):
    steps = draws_over_steps(split, "els", 0.1, 3)
    assert all(len(draw.examples) == 1 for draws in steps for draw in draws)
    assert all(len(set(draws)) == len(draws) for draws in steps)
    pool = Counter(draw.user for draw in {draw for draws in steps for draw in draws})
    assert [pool[user] for user in range(split.users)] == np.minimum(split.examples_per_user, 3).tolist()
    assert_binomial([len(draws) for draws in steps], pool.total(), 0.1)
    full = [user for user, count in pool.items() if count == 3]
    per_step = [Counter(draw.user for draw in draws) for draws in steps]
    assert_binomial([counts[user] for counts in per_step for user in full], 3, 0.1)


@pytest.mark.parametrize("method", ["uls", "els"])
def test_a_users_chosen_examples_do_not_depend_on_other_users(tmp_path, method):
    def chosen(name, users):
        split = open_dataset(tiny.write_users(tmp_path / name, users)).split("train")
        draws = draws_over_steps(split, method, 1.0, 2, steps=1)[0]
        return {(split.user_id(draw.user), draw.examples) for draw in draws}

    assert chosen("few", tiny.people(20)) < chosen("more", tiny.people(20) | tiny.people(30, 5, "other"))


def test_draws_follow_the_secret(split):
    first, again, other = (draws_over_steps(split, "uls", 0.3, 2, seed, steps=3) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_each_shuffled_epoch_holds_every_item_once(size):
    first, second = ([shuffled(epoch * size + place, size, 0) for place in range(size)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 16 or sorted(first) != first != second
