"""Drives the real step, beside a plain loop in PyTorch."""

import dataclasses

import jax
import numpy as np

from tests import tiny
from tests.trainer import reference
from trainer.config_file import load_config
from trainer.data.selection import private_units
from trainer.models.encoded import EncodedExample
from trainer.privacy.secret import Secret
from trainer.step.averaging import averaging_for
from trainer.training.job import open_job


def text_unit(*examples):
    """A unit of plain text, from each example's tokens."""
    return tuple(EncodedExample.all_in_loss(np.asarray(tokens)) for tokens in examples)


class Harness:
    """With plain SGD, a step's change in the weights gives back the noised sum. RGP's is read on its way there."""

    def __init__(self, settings, *overrides, seed=0, **mechanism):
        config = load_config(settings, ["training.optimizer=sgd", "training.learning_rate=64", *overrides])
        self.job = job = open_job(config, None, fit_memory=False)
        self.secret, self.mechanism = Secret.from_seed(seed), job.spec.charge.mechanism
        if self.mechanism:
            self.mechanism = dataclasses.replace(self.mechanism, **mechanism)
        self.step = job.make_step(averaging_for(config.privacy, self.mechanism), fit_memory=False)
        rng = np.random.default_rng(0)
        # Added parameters leave their starting values, at which half of their gradients are zero.
        added = {n: 0.2 * rng.standard_normal(job.network.shapes[n], np.float32) for n in job.network.added_names}
        self.weights, self.carriers = job.base.weights | added, {}
        update = self.step.update

        def watched_update(state, gradient, step_weights):
            self._sums = {name: np.asarray(mean) * self.step.averaging.divisor for name, mean in gradient.items()}
            self.carriers = {name: np.asarray(one) for name, one in step_weights.items() if ".rgp." in name}
            return update(state, gradient, step_weights)

        if config.tuning.method == "rgp":
            self.step.update = watched_update

    def units_by_step(self, split):
        return private_units(split, self.mechanism, self.secret, self.job.config, self.job.base, self.job.task)

    def draw(self, number=0, dataset=None):
        return self.units_by_step((dataset or self.job.dataset).split("train"))(number)

    def take_step(self, units, number=0):
        """Takes one step from `weights`, and returns the state and the statistics, still on the devices."""
        state, frozen = self.step.first_state(self.weights), self.step.place_frozen(self.weights)
        noise_state = self.step.noise_state_before(number, self.secret)
        state, _, statistics = self.step(state, noise_state, frozen, units, number)
        return state, statistics

    def noised_sum(self, units, number=0):
        state, statistics = self.take_step(units, number)
        self.state, self.statistics = jax.device_get((state, statistics))
        if self.carriers:
            return self._sums
        after, scale = jax.device_get(state.weights), self.step.averaging.divisor / 64
        return {name: (self.weights[name].astype(np.float64) - after[name]) * scale for name in after}

    def total(self, units):
        """The sum without its noise, which is the same whatever the units."""
        nothing = tiny.flat(self.noised_sum([]))
        return tiny.flat(self.noised_sum(units)) - nothing

    def reference_gradients(self, units):
        return map(tiny.flat, self.named_reference_gradients(units))

    def named_reference_gradients(self, units):
        return reference.gradients(self.job, self.weights | self.carriers, units)
