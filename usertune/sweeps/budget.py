"""What a sweep will cost before it starts, and the ε that each run may have when the sweep is given a total."""

import contextlib
import logging
from collections.abc import Iterable
from decimal import ROUND_FLOOR, Context

from accounting import AccountingError, round_up
from accounting.search import find_threshold
from pipelines.dataset import Dataset
from trainer.config import TaskConfig
from trainer.errors import TrainingError
from trainer.privacy.charges import Charge, Cost, total_cost
from trainer.runs.spec import own_charges, planning_charges
from trainer.training.scoring import users_needed
from usertune.sweeps.grid import SweepGrid
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.stages import charges_of_stage
from usertune.sweeps.state import SweepState

log = logging.getLogger("usertune")

_RUN_EPSILON_DIGITS = 3
# The least that a run may have for its training and its score.
_MIN_RUN_EPSILON = 0.01


def cost_before_choice(grid: SweepGrid, dataset: Dataset) -> Cost:
    """Returns the cost of the sweep's planning, and of its private runs up to the choice among them.

    It leaves out the starting model's cost, and runs that cannot start.
    """
    charges_by_mechanism: dict[GridPoint, list[Charge]] = {}
    stage: list[Charge] = []
    for point in grid.points:
        # Neither of these changes the noise.
        alike = point._replace(learning_rate=0, clip_norm=None)
        if point.sampling and alike not in charges_by_mechanism:
            with contextlib.suppress(TrainingError, AccountingError):
                charges_by_mechanism[alike] = own_charges(grid.config_for(point, repeat=1), dataset)
        stage += charges_by_mechanism.get(alike, []) * grid.repeats_before_choice
    return total_cost([*planning_charges(grid.planning), *charges_of_stage(stage)])


def fitted_to_total(grid: SweepGrid, dataset: Dataset) -> SweepGrid:
    """Returns the grid with the largest ε for each run, to about 1%, at which the sweep stays within its total."""
    total, planned = grid.sweep_config.total_epsilon, grid.planning.epsilon
    if total is None:
        return grid
    left = grid.planning.epsilon_left(total)
    log.info("Finding the ε for each run that keeps all %s within %g.", f"{grid.run_count:,}", total)

    # The search needs a function that falls, so it is over 1 / the ε that a run has beyond its planning.
    def grid_at(reciprocal: float) -> SweepGrid:
        own = Context(prec=_RUN_EPSILON_DIGITS, rounding=ROUND_FLOOR).create_decimal(1 / reciprocal)
        return grid.with_run_epsilon(float(f"{planned + float(own):.12g}"))

    def cost_at(reciprocal: float) -> float:
        return cost_before_choice(grid_at(reciprocal), dataset).epsilon or 0.0

    low, high = 1 / left, max(1 / left, 1 / _MIN_RUN_EPSILON)
    start = min(high, low * grid.run_count**0.4)
    reciprocal = find_threshold(cost_at, total, start=start, low=low, high=high, tolerance=0.005)
    if reciprocal is None:
        raise TrainingError(
            f"`sweep.total_epsilon` is {total:g}, which leaves less than ε = {_MIN_RUN_EPSILON} for each of "
            f"{grid.run_count:,} runs. Raise it, or shorten the lists under `sweep`."
        )
    return grid_at(reciprocal)


def describe_cost(state: SweepState, grid: SweepGrid) -> str:
    """Returns what the runs that are booked by now cost together, in words."""
    cost, sweep = state.cost(private_runs_only=True), grid.sweep_config
    runs = sum(charge.kind == "training" for stage in state.stages for charge in stage)
    if cost.epsilon is None or cost.delta is None or not runs:
        return "This sweep has no privacy guarantee."
    sentences = [
        f"The sweep's {runs:,} private {'run costs' if runs == 1 else 'runs together cost'} "
        f"ε = {round_up(cost.epsilon):g}, δ = {round_up(cost.delta):g}, with any planning and private starting model."
    ]
    if len(state.entries) < grid.run_count and grid.repeats_before_choice < sweep.repeats:
        sentences.append("The repeats of the chosen settings will add to that.")
    return " ".join([*sentences, *state.cost().why_no_guarantee])


def check_scores_can_tell(charges: Iterable[Charge], task: TaskConfig, dataset: Dataset) -> None:
    """Refuses a sweep in which any private score would be lost in its noise.

    It must not just leave those runs out: each release lists the runs, which would then show the exact number of users.
    """
    label_count = len(task.labels) if task.labels and task.kind == "classification" else None
    scores = [charge.mechanism for charge in charges if charge.kind == "score" and charge.mechanism]
    needed = max((users_needed(score, label_count) for score in scores), default=0)
    if dataset.split("validation").users < needed:
        raise TrainingError(
            f"A private score at this ε needs at least {needed:,} validation users. Raise `privacy.score.epsilon`, "
            "or prepare the data with a larger --validation-share."
        )
