"""Noisy histograms of the users' texts: how many have each label, and how many lie nearest to each cluster of samples.

Guarantee: each user is sampled independently at the mechanism's rate. Up to `group_size` of their texts vote for one
bin each, and their votes together are scaled to a norm of at most 1. Every bin of the sum gets the mechanism's Gaussian
noise. That is one step of the `Mechanism` that the accountant bounds. Each step has its own sample and its own noise,
and its bins may depend on the results of earlier steps.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

import accounting
from accounting import Mechanism, SamplingMethod
from pipelines.dataset import Example, Split
from trainer.privacy.queries.private_score import with_noise
from trainer.privacy.sampling import poisson, shuffled_examples
from trainer.privacy.secret import Secret

# A vote for no bin.
ABSTAINS = -1
# Examples -> the bin that each votes for, which must depend on that example alone.
ChooseBins = Callable[[Sequence[Example]], np.ndarray]

_VOTES_PER_USER = 8
_USERS_AT_ONCE = 512


def voting_mechanism(histograms: int, rate: float, epsilon: float, delta: float) -> Mechanism:
    """Returns the mechanism with which so many histograms together cost at most `epsilon` at `delta`."""
    method = SamplingMethod.ULS
    noise = accounting.calibrate(method=method, rate=rate, steps=histograms, epsilon=epsilon, delta=delta)
    mechanism = Mechanism(method, rate, 1, _VOTES_PER_USER, noise, steps=histograms)
    draws = min(accounting.noise_draws_needed(mechanism, delta), accounting.MAX_NOISE_DRAWS)
    return dataclasses.replace(mechanism, noise_draws=draws)


def noised_histogram(
    split: Split, bins_of: ChooseBins, size: int, mechanism: Mechanism, step: int, secret: Secret
) -> np.ndarray:
    """Returns the noised votes for each of `size` bins, as one of the mechanism's steps."""
    assert 0 <= step < mechanism.steps, "only these steps are paid for"
    secret = Secret(secret.subkey("votes", step))
    voters = poisson(secret.stream("voters"), split.users, mechanism.rate).tolist()
    total = np.zeros(size)
    for start in range(0, len(voters), _USERS_AT_ONCE):
        users = voters[start : start + _USERS_AT_ONCE]
        drawn = [shuffled_examples(split, user, secret, "voting examples")[: mechanism.group_size] for user in users]
        pairs = [(user, example) for user, examples in zip(users, drawn, strict=True) for example in examples.tolist()]
        bins = bins_of(list(split.stream(split.flat_numbers(pairs))))
        for own_bins in np.split(bins, np.cumsum([len(examples) for examples in drawn])[:-1]):
            votes = np.bincount(own_bins[own_bins != ABSTAINS], minlength=size)
            total += votes / max(float(np.linalg.norm(votes)), 1.0)
    return with_noise(total, mechanism, secret)
