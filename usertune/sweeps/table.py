"""Presents a sweep's results: a table with one row for each run, and a summary of the chosen grid points."""

import csv
import io
import math
import statistics
from typing import Any

from accounting import Mechanism
from trainer.privacy.charges import Cost, total_cost
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.state import RunEntry, SweepState

_NOT_COVERED = (
    "The composed ε covers the private runs' releases, and not the scores, which have no noise. Publishing the chosen "
    "runs or their repeats shows what the validation text preferred, and that is outside every guarantee."
)
_NOT_COVERED_WITH_PRIVATE_CHOICE = (
    "The composed ε covers the releases, their private scores and the choice among them, and each release states it. "
    "It does not cover the losses, which have no noise: do not publish them, or choose another run by them."
)


def rows_of(state: SweepState) -> list[dict[str, Any]]:
    """Returns a row for each run, with its hyperparameters, its privacy cost, its scores and its status."""
    chosen, whole_cost = state.chosen_runs(), _cost_that_releases_state(state)
    return [_row_of(state, entry, entry.setting in chosen, whole_cost) for entry in state.entries.values()]


def as_csv(state: SweepState) -> bytes:
    """Returns the content of results.csv. The sweep must have at least one run."""
    rows = rows_of(state)
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def summary_of(state: SweepState) -> dict[str, Any]:
    """Returns the chosen grid points with their scores, the failed runs, and what the whole sweep has spent."""
    entries = state.entries.values()
    chosen = [_summarize_point(state, point, runs) for point, runs in state.chosen_runs().items()]
    return {
        "runs": len(entries),
        "failed": {entry.name: entry.error for entry in entries if entry.error},
        "chosen": sorted(chosen, key=_display_order),
        "base_loss": state.base_losses,
        "spent": state.cost().model_dump(),
        "spent_by_private_runs": state.cost(private_runs_only=True).model_dump(),
        "choice": "private" if state.chooses_privately else "exact",
        "not_covered": _NOT_COVERED_WITH_PRIVATE_CHOICE if state.chooses_privately else _NOT_COVERED,
    }


def _cost_that_releases_state(state: SweepState) -> Cost | None:
    """Returns the cost of the whole sweep, if that is what each of its releases states."""
    return state.cost() if state.chooses_privately else None


def _row_of(state: SweepState, entry: RunEntry, is_chosen: bool, whole_cost: Cost | None) -> dict[str, Any]:
    mechanism = _mechanism_of(entry)
    return {
        "run": entry.name,
        **_describe_run(state, entry, whole_cost),
        "repeat": entry.repeat,
        "noise_multiplier": mechanism.noise_multiplier if mechanism else None,
        **entry.model_dump(include={"tokens", "seconds", "validation_loss"}),
        "chosen": is_chosen,
        "test_loss": entry.test_loss,
        "status": _status_of(entry),
        **({"private_score": entry.private_score} if state.chooses_privately else {}),
    }


def _status_of(entry: RunEntry) -> str:
    if entry.error:
        # An error may begin with a path of any spelling. The prefix keeps a spreadsheet from taking it for a formula.
        return f"failed: {entry.error}"
    return "waiting" if entry.tokens is None else "done"


def _summarize_point(state: SweepState, point: GridPoint, runs: list[RunEntry]) -> dict[str, Any]:
    """Returns a chosen point's hyperparameters, and the mean results of its scored `runs`."""
    points_tried = {entry.setting for entry in state.entries.values() if entry.setting.category == point.category}
    validation_losses = [run.validation_loss for run in runs if run.validation_loss is not None]
    test_losses = [run.test_loss for run in runs if run.test_loss is not None]
    private_scores = [run.private_score for run in runs if run.private_score is not None]
    token_counts = [0 if run.tokens is None else run.tokens for run in runs]
    return {
        **_describe_run(state, runs[0], _cost_that_releases_state(state)),
        "settings_tried": len(points_tried),
        "private_score": statistics.fmean(private_scores) if private_scores else None,
        "validation_loss": statistics.fmean(validation_losses) if validation_losses else None,
        "test_loss": statistics.fmean(test_losses) if test_losses else None,
        "test_deviation": statistics.stdev(test_losses) if len(test_losses) > 1 else None,
        "tokens": round(statistics.fmean(token_counts)),
        "runs": [run.name for run in runs],
    }


def _display_order(summary: dict[str, Any]) -> tuple[int, float, str]:
    """Returns the key that sorts points by compute budget, ε and method. No privacy counts as an infinite ε."""
    epsilon = math.inf if summary["target_epsilon"] is None else summary["target_epsilon"]
    return summary["budget"], epsilon, summary["method"]


def _describe_run(state: SweepState, entry: RunEntry, whole_cost: Cost | None) -> dict[str, Any]:
    """Returns a run's hyperparameters and its privacy cost.

    `target_epsilon` is what the grid asked for, and `epsilon` is what the release states. A private starting model, a
    private choice or a `population_factor` puts the second above the first.
    """
    point = entry.setting
    mechanism = _mechanism_of(entry)
    cost = whole_cost or total_cost([*state.inherited, entry.charge] if entry.charge else [])
    return {
        "method": point.method,
        "target_epsilon": point.epsilon,
        **cost.model_dump(include={"guarantee", "epsilon", "delta"}),
        "budget": point.budget,
        # Where the point says "median", the mechanism has the number.
        "group_size": mechanism.group_size if mechanism else point.group_size,
        "size": point.expected_units,
        "learning_rate": point.learning_rate,
        "clip_norm": point.clip_norm,
    }


def _mechanism_of(entry: RunEntry) -> Mechanism | None:
    """Returns how a run samples and adds noise, or None if it has no privacy or could not start."""
    return entry.charge.mechanism if entry.charge else None
