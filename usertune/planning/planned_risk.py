"""The risk that a plan's release will state, and an estimate of it before anything is spent.

Both may use exact facts of the data. They are only shown to its owner, and decide nothing: where a run cannot be
accounted, they have no value, and planning goes on as it would have.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from accounting import (
    MAX_NOISE_DRAWS,
    AccountingError,
    Mechanism,
    Query,
    SamplingMethod,
    epsilon_of,
    epsilon_of_queries,
    noise_draws_needed,
    round_up,
)
from accounting.planner import Budget, Choice, Facts, choice_for
from pipelines.dataset import Dataset, open_dataset
from pipelines.dataset.file_operations import is_file
from pipelines.dataset.manifest import MANIFEST_FILE
from pipelines.dataset.paths import locate
from trainer.config import Config, Level, PlanningCharge, PlanningConfig, SurveyConfig
from trainer.config_file import check_settings
from trainer.errors import TrainingError
from trainer.models.locate import local_folder
from trainer.privacy.charges import Charge, total_cost
from trainer.privacy.risk import describe_risk, risk_of
from trainer.privacy.sampling import pooled_counts
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.spec import own_charges, planning_charges
from trainer.runs.starting_point import open_starting_point
from usertune.planning.recipes import Settings

log = logging.getLogger("usertune")

Risk = dict[str, float]


def inherited_charges(config: SurveyConfig, needs_model: bool) -> list[Charge]:
    """Returns what the starting model has cost.

    A plan that does not need its model reads it only if it is a release in a folder, and takes any other to be public.
    """
    if needs_model:
        return open_starting_point(config).charges
    with contextlib.suppress(TrainingError):  # It may be a run that is still training.
        folder = local_folder(config.model.name) if config.model.name else None
        if folder and is_file(folder / STATEMENT_FILE):
            return open_starting_point(config).charges
    return []


def existing_dataset(path: str) -> Dataset | None:
    """Returns the dataset at a path, or None if there is none yet."""
    return open_dataset(path) if (locate(path) / MANIFEST_FILE).is_file() else None


def charges_of_plan(config: Config, dataset: Dataset, inherited: Sequence[Charge]) -> list[Charge]:
    """Returns the charges that the release of a config will list, by the code that training uses."""
    return [*_before_training(config.privacy.planning, inherited), *own_charges(config, dataset)]


def charges_of_choice(
    choice: Choice, config: SurveyConfig | Config, delta: float, planning: PlanningConfig, inherited: Sequence[Charge]
) -> list[Charge]:
    """Returns the charges of a run with the planner's own sizes and noise."""
    steps, has_seed = config.training.steps, config.privacy.seed is not None
    earlier = _before_training(planning, inherited)
    unit = next((charge.unit for charge in earlier if charge.unit), "user")
    rate = choice.size / choice.population
    mechanism = Mechanism(choice.method, rate, choice.size, choice.group_size, choice.noise_multiplier, steps)
    mechanism = dataclasses.replace(mechanism, noise_draws=min(noise_draws_needed(mechanism, delta), MAX_NOISE_DRAWS))
    fields = {"mechanism": mechanism, "epsilon": epsilon_of(mechanism, delta), "delta": delta, "fixed_seed": has_seed}
    return [*earlier, Charge.model_validate({"id": "planned", "kind": "training", "unit": unit} | fields)]


def likely_choice(dataset: Dataset, method: SamplingMethod, budget: Budget, population_factor: float) -> Choice:
    """Returns the sizes that a survey usually leads to: the largest batch or cohort that the compute allows."""
    split = dataset.split("train")
    median = math.ceil(np.median(split.examples_per_user))
    facts = Facts(split.users, median, int(pooled_counts(split, median).sum()), norms={1: 1.0})
    group_size = 1 if method.unit_name == "user" else median
    population = facts.population(method)
    choice = choice_for(
        method, group_size, min(budget.gradients, population), facts.scaled_by(population_factor), budget
    )
    return dataclasses.replace(choice, population=population)


def after_spending(planning: PlanningConfig, epsilon: float, dataset: Dataset) -> PlanningConfig:
    """Returns what planning will have cost after one more survey, of this ε. It is for estimates, and never stored."""
    if not epsilon:
        return planning
    queries = (Query.with_cost("survey", epsilon),)
    charge = PlanningCharge(
        id="estimate", unit=str(dataset.unit), epsilon=epsilon_of_queries(queries), queries=queries, populations=()
    )
    return planning.merged_with(PlanningConfig(charges=(charge,)))


def stated_risk(find_charges: Callable[[], list[Charge]]) -> Risk | None:
    """Returns the risk of a written plan, or None if its run will have no guarantee or will be refused."""
    try:
        return risk_of(find_charges())
    except (AccountingError, TrainingError) as error:
        log.warning("Warning: `train` will refuse this plan. %s", error)
        return None


def risk_of_survey_plan(settings: Settings, choice: Choice, delta: float, inherited: Sequence[Charge]) -> Risk | None:
    """Returns `stated_risk` for a plan from a survey. If its dataset does not exist yet, the stated counts stand in."""

    def find_charges() -> list[Charge]:
        config = check_settings(settings, Config)
        if dataset := existing_dataset(config.data):
            return charges_of_plan(config, dataset, inherited)
        return charges_of_choice(choice, config, delta, config.privacy.planning, inherited)

    return stated_risk(find_charges)


def estimated_risk(find_charges: Callable[[], list[Charge]], level: Level) -> Risk | None:
    """Logs and returns the risk of the charges that a plan is likely to come to."""
    try:
        charges = find_charges()
        risk, epsilon = risk_of(charges), total_cost(charges).epsilon
    except (AccountingError, TrainingError):
        return None
    if risk and epsilon is not None:
        log.info(
            "An estimate before anything is spent, at ε = %g: %s", round_up(epsilon, 2), describe_risk(risk, level)
        )
    return risk


def _before_training(planning: PlanningConfig, inherited: Sequence[Charge]) -> list[Charge]:
    # One plan may serve both a run and its ancestor, and was paid for only once.
    return list(dict.fromkeys([*inherited, *planning_charges(planning)]))
