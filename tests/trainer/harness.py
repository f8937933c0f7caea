"""Drives the real step, beside a plain loop in PyTorch."""

import dataclasses

import jax
import numpy as np

from tests import tiny
from tests.trainer import reference
from trainer.config_file import load_config
from trainer.data.selection import private_units
from trainer.privacy.secret import Secret
from trainer.step.step import Step
from trainer.training.job import open_job


class Harness:
    """With plain SGD, a step's change in the weights gives back the noised sum. RGP's is read on its way there."""

    def __init__(self, settings, *overrides, seed=0, **mechanism):
        config = load_config(settings, ["training.optimizer=sgd", "training.learning_rate=64", *overrides])
        self.job = job = open_job(config, None, fit_memory=False)
        self.secret, self.mechanism = Secret.from_seed(seed), job.plan.charge.mechanism
        if self.mechanism:
            self.mechanism = dataclasses.replace(self.mechanism, **mechanism)
        self.step = Step(job.network, job.mesh, config, self.mechanism)
        rng = np.random.default_rng(0)
        # Added parameters leave their starting values, at which half of their gradients are zero.
        added = {n: 0.2 * rng.standard_normal(job.network.shapes[n], np.float32) for n in job.network.added_names}
        self.weights, self.carriers = job.base.weights | added, {}
        update = self.step.update

        def watched_update(state, sums, of_step):
            self._sums = jax.device_get(sums)
            self.carriers = {name: np.asarray(one) for name, one in of_step.items() if ".rgp." in name}
            return update(state, sums, of_step)

        if config.tuning.method == "rgp":
            self.step.update = watched_update

    def draw(self, number=0, dataset=None):
        split = (dataset or self.job.dataset).split("train")
        return private_units(split, self.mechanism, self.secret, self.job.config, self.job.base)(number)

    def noised_sum(self, units, number=0):
        state, frozen = self.step.first_state(self.weights), self.step.frozen(self.weights)
        state, tally = self.step(state, frozen, units, self.secret, number)
        self.state, self.tally = jax.device_get((state, tally))
        if self.carriers:
            return self._sums
        after, scale = jax.device_get(state.weights), self.step.divisor / 64
        return {name: (self.weights[name].astype(np.float64) - after[name]) * scale for name in after}

    def total(self, units):
        """The sum without its noise, which is the same whatever the units."""
        nothing = tiny.flat(self.noised_sum([]))
        return tiny.flat(self.noised_sum(units)) - nothing

    def reference_gradients(self, units):
        return map(tiny.flat, self.named_reference_gradients(units))

    def named_reference_gradients(self, units):
        return reference.gradients(self.job, self.weights | self.carriers, units)
