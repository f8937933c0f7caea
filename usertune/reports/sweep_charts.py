"""Charts of a sweep, from its table and its summary. A function returns None where there is nothing to draw."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from accounting import SamplingMethod
from trainer.config import sampling_of
from usertune.reports.drawing import (
    COLOURS,
    MARKERS,
    NAMES,
    PANEL_WIDTH_INCHES,
    REFERENCE_LINE,
    Panels,
    log_ticks,
    panels,
)

# A run from the sweep's table, or a chosen point from its summary. `usertune.sweeps.table` makes both.
SweepRow = dict[str, Any]


def loss_against_epsilon(summary: dict[str, Any]) -> Panels | None:
    """Draws the test loss of the chosen points against ε, with a panel for each compute budget."""
    chosen = _points_with_test_loss(summary)
    epsilons = _distinct_values(chosen, "target_epsilon")
    if not epsilons:
        return None
    budgets = _distinct_values(chosen, "budget")
    grid = panels(len(budgets))
    for axes, budget in zip(grid, budgets, strict=True):
        rows = [row for row in chosen if row["budget"] == budget]
        for method in SamplingMethod:
            _draw_line(axes, [row for row in rows if row["method"] == method], "target_epsilon")
        for row in rows:
            if row["method"] == "none":
                style: dict[str, Any] = {"color": COLOURS["none"], "linestyle": "--", "linewidth": 1.2}
                axes.axhline(row["test_loss"], label=NAMES["none"], **style)
        axes.set(title=f"{budget:,} gradients a step", xlabel=_name_of_epsilon(chosen))
        log_ticks(axes, epsilons)
    return _with_starting_model(grid, summary)


def loss_against_compute(summary: dict[str, Any]) -> Panels | None:
    """Draws the test loss of the chosen points against the compute budget, with a panel for each ε."""
    chosen = _points_with_test_loss(summary)
    if not chosen:
        return None
    epsilons = _distinct_values(chosen, "target_epsilon")
    if not epsilons:  # No run was private.
        epsilons = [None]
    grid = panels(len(epsilons))
    for axes, epsilon in zip(grid, epsilons, strict=True):
        for method in NAMES:
            rows = [row for row in chosen if row["method"] == method and row["target_epsilon"] in (epsilon, None)]
            _draw_line(axes, rows, "budget")
        title = "" if epsilon is None else f"{_name_of_epsilon(chosen)} = {epsilon:g}"
        axes.set(title=title, xlabel="gradients a step")
        log_ticks(axes, _distinct_values(chosen, "budget"))
    return _with_starting_model(grid, summary)


def group_by_cohort(table: Sequence[SweepRow]) -> Panels | None:
    """Draws a heat map for each ε of ULS's validation loss, by group size and cohort size."""
    rows = [row for row in table if _samples_users(row) and row["validation_loss"] is not None]
    if not rows:
        return None
    epsilons = _distinct_values(rows, "target_epsilon")
    group_sizes = _distinct_values(rows, "group_size")
    cohort_sizes = _distinct_values(rows, "size")
    losses_ExGxC = np.full((len(epsilons), len(group_sizes), len(cohort_sizes)), np.nan)
    # Each cell shows the best of the learning rates and clip norms that were tried in it.
    for (epsilon, group_size, cohort_size, *_), loss in _mean_loss_by_point(rows).items():
        cell = epsilons.index(epsilon), group_sizes.index(group_size), cohort_sizes.index(cohort_size)
        losses_ExGxC[cell] = np.fmin(losses_ExGxC[cell], loss)

    width = max(PANEL_WIDTH_INCHES, 0.8 + 0.45 * len(cohort_sizes))
    grid = panels(len(epsilons), height=1.1 + 0.42 * len(group_sizes), width=width)
    for axes, epsilon, losses_GxC in zip(grid, epsilons, losses_ExGxC, strict=True):
        _draw_heat_map(axes, losses_GxC)
        axes.set(title=f"{_name_of_epsilon(rows)} = {epsilon:g}", xlabel="cohort size M", ylabel="group size G")
        for axis, sizes in ((axes.xaxis, cohort_sizes), (axes.yaxis, group_sizes)):
            axis.set_ticks(np.arange(len(sizes)) + 0.5, [f"{size:,}" for size in sizes])
        axes.grid(False)
    return grid


def _samples_users(row: SweepRow) -> bool:
    sampling = sampling_of(row["method"])
    return sampling is not None and sampling.unit_name == "user"


def _mean_loss_by_point(rows: Sequence[SweepRow]) -> dict[tuple[Any, ...], float]:
    """Returns the mean validation loss of the repeats, by ε, group size, cohort size, learning rate and clip norm."""
    losses = collections.defaultdict(list)
    for row in rows:
        point = row["target_epsilon"], row["group_size"], row["size"], row["learning_rate"], row["clip_norm"]
        losses[point].append(row["validation_loss"])
    return {point: statistics.fmean(repeats) for point, repeats in losses.items()}


def _draw_heat_map(axes: Axes, losses: np.ndarray) -> None:
    """Colours each cell by its loss, the lowest darkest, and writes the loss in it. A NaN stays blank."""
    mesh = axes.pcolormesh(np.ma.masked_invalid(losses), cmap="Blues_r", edgecolors="white", linewidth=1)
    lowest = np.nanmin(losses)
    # The scale goes past the highest loss, so that no cell is as white as a blank one.
    scale = 1.2 * (np.nanmax(losses) - lowest) + 1e-9
    mesh.set_clim(lowest, lowest + scale)
    for (row, column), loss in np.ndenumerate(losses):
        if not np.isnan(loss):
            colour = "white" if loss < lowest + 0.45 * scale else "black"
            axes.text(column + 0.5, row + 0.5, f"{loss:.3f}", ha="center", va="center", c=colour, size=8.5)


def _name_of_epsilon(rows: Sequence[SweepRow]) -> str:
    """Returns "ε" if every private run has the ε that the grid asked for, and "nominal ε" otherwise."""
    private = [row for row in rows if row["target_epsilon"]]
    return "ε" if all(row["guarantee"] and row["epsilon"] <= row["target_epsilon"] for row in private) else "nominal ε"


def _points_with_test_loss(summary: dict[str, Any]) -> list[SweepRow]:
    return [row for row in summary["chosen"] if row["test_loss"] is not None]


def _distinct_values(rows: Sequence[SweepRow], key: str) -> list[Any]:
    return sorted({row[key] for row in rows} - {None})


def _draw_line(axes: Axes, rows: Sequence[SweepRow], key: str) -> None:
    """Draws the test loss of one method's rows against their `key`, with a bar of one standard deviation."""
    if not rows:
        return
    rows = sorted(rows, key=lambda row: row[key])
    method = rows[0]["method"]
    axes.errorbar(
        x=[row[key] for row in rows],
        y=[row["test_loss"] for row in rows],
        yerr=[0 if row["test_deviation"] is None else row["test_deviation"] for row in rows],
        color=COLOURS[method],
        marker=MARKERS[method],
        markersize=4,
        capsize=3,
        label=NAMES[method],
    )


def _with_starting_model(grid: Panels, summary: dict[str, Any]) -> Panels:
    for axes in grid:
        axes.axhline(summary["base_loss"]["test"], label="Starting model", **REFERENCE_LINE)
        axes.margins(x=0.12)
        axes.set_ylabel("test loss")
    return grid
