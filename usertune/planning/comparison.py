"""Sizes an ELS run and a ULS run for the same data and budgets, and explains which of them is better."""

import dataclasses
from typing import Any, NamedTuple, assert_never

import accounting
from accounting import SamplingMethod
from accounting.planner import Budget, Choice, Facts, choose_els, choose_uls
from usertune.planning.options import PlanOptions

# If one method's noise is less than this many times the other's, they count as equally good.
_TIE_RATIO = 1.05


class MethodComparison(NamedTuple):
    """The planner's choice for each sampling method, and the steps and the δ that both were made for."""

    els: Choice
    uls: Choice
    steps: int
    delta: float

    @property
    def best(self) -> Choice:
        """The choice that leaves less noise in the update. ULS wins an exact tie."""
        return min(self.uls, self.els, key=lambda choice: choice.expected_noise)

    def choice_of(self, method: SamplingMethod) -> Choice:
        """Returns the choice for one method."""
        match method:
            case SamplingMethod.ULS:
                return self.uls
            case SamplingMethod.ELS:
                return self.els
            case _:
                assert_never(method)

    def explain(self) -> str:
        """Returns a sentence that says why the best choice is the best."""
        ratio = max(self.els.expected_noise, self.uls.expected_noise) / self.best.expected_noise
        if ratio < _TIE_RATIO:
            return "The two leave the same noise, to within 5%, so either will do."
        if self.best is self.els:
            return (
                f"ULS would leave {ratio:.2f} times the noise: averaging a user's examples does not shorten the "
                "gradient enough to make up for clipping fewer of them."
            )
        if self.uls.group_size == 1:
            return f"ELS would leave {ratio:.2f} times the noise, since it must hide several examples of each user."
        return (
            f"ELS would leave {ratio:.2f} times the noise: the mean of {self.uls.group_size} examples of a user has "
            f"{self.uls.clip_norm / self.els.clip_norm:.0%} of one example's norm, and needs that much less."
        )

    def describe(self) -> dict[str, Any]:
        """Returns the recommended method and both choices, as fields of the command's JSON result."""
        return {
            "recommended": self.best.method.value,
            "els": self.describe_choice(self.els),
            "uls": self.describe_choice(self.uls),
        }

    def recalibrated(self, choice: Choice, epsilon: float) -> Choice:
        """Returns the choice with the noise that training will calibrate for this ε."""
        noise_multiplier = accounting.calibrate(
            method=choice.method,
            rate=choice.size / choice.population,
            group_size=choice.group_size,
            steps=self.steps,
            epsilon=epsilon,
            delta=self.delta,
        )
        return dataclasses.replace(choice, noise_multiplier=noise_multiplier)

    def describe_choice(self, choice: Choice) -> dict[str, Any]:
        """Returns one choice as it is in the command's JSON result."""
        rate = choice.size / choice.population
        # This is above the ε that was asked for if the noise was calibrated for more users than there are.
        true_epsilon = accounting.epsilon(
            method=choice.method,
            rate=rate,
            group_size=choice.group_size,
            steps=self.steps,
            noise_multiplier=choice.noise_multiplier,
            delta=self.delta,
        )
        return {
            "group_size": choice.group_size,
            choice.method.size_key: choice.size,
            "population": choice.population,
            "rate": rate,
            "noise_multiplier": choice.noise_multiplier,
            "clip_norm": choice.clip_norm,
            "expected_noise": choice.expected_noise,
            "training_epsilon": true_epsilon,
        }


def compare_methods(
    facts: Facts, options: PlanOptions, training_epsilon: float, population_factor: float
) -> MethodComparison:
    """Returns each method's best settings for a run that may spend `training_epsilon`.

    The sizes and the noise are chosen as if there were `population_factor` times as many users. The run still samples
    from the real ones, so each choice states the real population, and no batch or cohort is larger than that.
    """
    assumed_facts = facts.scaled_by(population_factor)
    delta = accounting.default_delta(assumed_facts.users) if options.delta is None else options.delta
    budget = Budget(training_epsilon, delta, steps=options.steps, gradients=options.budget, room=options.room)
    els = choose_els(assumed_facts, budget, max_batch_size=facts.pooled)
    uls = choose_uls(assumed_facts, budget, max_cohort_size=facts.users)
    return MethodComparison(
        els=dataclasses.replace(els, population=facts.pooled),
        uls=dataclasses.replace(uls, population=facts.users),
        steps=options.steps,
        delta=delta,
    )
