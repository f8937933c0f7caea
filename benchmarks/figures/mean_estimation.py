"""The paper's synthetic task, through the trainer's own sampler, clipping and noise."""

import functools
import itertools
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accounting import Mechanism, SamplingMethod
from accounting.planner import Budget, Choice, Facts, choice_for, choose_uls
from pipelines.dataset import open_dataset
from pipelines.dataset.writer import write_dataset
from trainer.privacy.clipping import ClipRule, clip_and_sum
from trainer.privacy.noise import add_noise
from trainer.privacy.sampling import private_sampler
from trainer.privacy.secret import Secret

USERS, EXAMPLES, DIMENSIONS, STEPS, TRIALS, DELTA = 256, 16, 32, 256, 128, 1e-6
GROUP_SIZES = (1, 2, 4, 8, 16)
CLIP_NORMS = (2.0, 8.0, 32.0)
LEARNING_RATES = tuple(2 ** np.arange(-7, 2.1, 0.75))
_NOBODY = -1


class Setting(NamedTuple):
    epsilon: float = 1.0
    gradients: int = 64
    within_user_deviation: float = 1.0


class Outcome(NamedTuple):
    """At the best learning rate and clip norm."""

    errors: np.ndarray
    learning_rate: float
    clip_norm: float


def sweep(setting: Setting) -> tuple[dict[tuple[SamplingMethod, int], Outcome], Choice]:
    """ELS and every split of the budget under ULS, and what Estimate-and-Double picks from the first gradients."""
    rng = np.random.default_rng(0)
    truth_TxD = rng.standard_normal((TRIALS, DIMENSIONS), np.float32)
    users = truth_TxD[:, None, None] + rng.standard_normal((TRIALS, USERS, 1, DIMENSIONS), np.float32)
    shape = TRIALS, USERS, EXAMPLES, DIMENSIONS
    examples = users + setting.within_user_deviation * rng.standard_normal(shape, np.float32)
    # The estimate starts at 0, where an example's gradient is minus the example.
    norms = {size: float(np.median(np.linalg.norm(examples[0, :, :size].mean(1), axis=-1))) for size in GROUP_SIZES}
    facts = Facts(USERS, EXAMPLES, USERS * EXAMPLES, norms)
    budget = Budget(setting.epsilon, DELTA, STEPS, setting.gradients)
    choices = [choice_for(SamplingMethod.ELS, EXAMPLES, setting.gradients, facts, budget)]
    choices += [choice_for(SamplingMethod.ULS, size, setting.gradients // size, facts, budget) for size in GROUP_SIZES]
    pool = examples.reshape(TRIALS, -1, DIMENSIONS)
    return {(one.method, one.group_size): _train(one, pool, truth_TxD) for one in choices}, choose_uls(facts, budget)


def _train(choice: Choice, examples_TxExD: np.ndarray, truth_TxD: np.ndarray) -> Outcome:
    draws = _draws(choice.method, choice.group_size, choice.size, choice.population)
    secret = Secret.from_seed(TRIALS)
    noise = [
        add_noise({"mean": jnp.zeros((TRIALS, DIMENSIONS))}, choice.noise_multiplier, secret, step)["mean"]
        for step in range(STEPS)
    ]
    tuning = np.array(list(itertools.product(LEARNING_RATES, CLIP_NORMS)), np.float32)
    estimates_TxHxD = _descend(examples_TxExD, draws, np.stack(noise, 1), tuning, choice.size)
    errors_TxH = np.sum((np.asarray(estimates_TxHxD) - truth_TxD[:, None]) ** 2, axis=-1)
    best = errors_TxH.mean(0).argmin()
    return Outcome(errors_TxH[:, best], *tuning[best].tolist())


@jax.jit
def _descend(examples: jax.Array, draws: jax.Array, noise: jax.Array, tuning_Hx2: jax.Array, divisor: int) -> jax.Array:
    def trial(own: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        examples_ExD, *steps = own

        def step(estimates_HxD: jax.Array, this: list[jax.Array]) -> tuple[jax.Array, None]:
            drawn_UxG, noise_D = this
            means_UxD, real_Ux1 = examples_ExD[drawn_UxG].mean(1), drawn_UxG[:, :1] != _NOBODY

            def update(estimate_D: jax.Array, rate: jax.Array, clip_norm: float) -> jax.Array:
                gradients = {"mean": jnp.where(real_Ux1, estimate_D - means_UxD, 0)}
                total = clip_and_sum(gradients, {"mean": (DIMENSIONS,)}, ClipRule(clip_norm)).total["mean"]
                return estimate_D - rate * (total + noise_D) / divisor

            return jax.vmap(update)(estimates_HxD, *tuning_Hx2.T), None

        return jax.lax.scan(step, jnp.zeros((len(tuning_Hx2), DIMENSIONS)), steps)[0]

    return jax.lax.map(trial, (examples, draws, noise))


@functools.cache
def _draws(method: SamplingMethod, group_size: int, size: int, population: int) -> np.ndarray:
    """[trials, steps, units, examples of a unit], as numbers in the pool. No draw depends on σ."""
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(folder, {"train": {str(user): ["x"] * EXAMPLES for user in range(USERS)}}, "user")
        split = open_dataset(folder).split("train")
    mechanism = Mechanism(method, size / population, size, group_size, 1, STEPS)
    samplers = (private_sampler(split, mechanism, Secret.from_seed(trial)) for trial in range(TRIALS))
    drawn = [
        np.array([[draw.user * EXAMPLES + one for one in draw.examples] for draw in sampler(step)], np.int16)
        for sampler in samplers
        for step in range(STEPS)
    ]
    padded = np.full((len(drawn), max(map(len, drawn)), mechanism.examples_per_unit), _NOBODY, np.int16)
    for row, units in zip(padded, drawn, strict=True):
        row[: len(units)] = units.reshape(-1, padded.shape[-1])
    return padded.reshape(TRIALS, STEPS, *padded.shape[1:])
