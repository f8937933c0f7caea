"""Charts of a sweep, from its table and its summary."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from usertune.reports.drawing import COLOURS, GUIDE, NAMES, add_legend, log_ticks, panels

Row = dict[str, Any]


def loss_against_epsilon(summary: dict[str, Any]) -> Figure | None:
    chosen = _tested(summary)
    if not (epsilons := _values(chosen, "target_epsilon")):
        return None
    figure, grid = panels(len(budgets := _values(chosen, "budget")))
    for axes, budget in zip(grid, budgets, strict=True):
        rows = [row for row in chosen if row["budget"] == budget]
        for method in ("uls", "els"):
            _line(axes, [row for row in rows if row["method"] == method], "target_epsilon")
        for row in (row for row in rows if row["method"] == "none"):
            axes.axhline(row["test_loss"], color=COLOURS["none"], linestyle="--", linewidth=1.2, label=NAMES["none"])
        axes.set(title=f"{budget:,} gradients a step", xlabel=_name_of_epsilon(chosen))
        log_ticks(axes, epsilons)
    return _finished(figure, summary)


def loss_against_compute(summary: dict[str, Any]) -> Figure | None:
    if not (chosen := _tested(summary)):
        return None
    figure, grid = panels(len(epsilons := _values(chosen, "target_epsilon") or [None]), across=4)
    for axes, epsilon in zip(grid, epsilons, strict=True):
        for method in NAMES:
            rows = [row for row in chosen if row["method"] == method and row["target_epsilon"] in (epsilon, None)]
            _line(axes, rows, "budget")
        axes.set(
            title="" if epsilon is None else f"{_name_of_epsilon(chosen)} = {epsilon:g}", xlabel="gradients a step"
        )
        log_ticks(axes, _values(chosen, "budget"))
    return _finished(figure, summary)


def group_by_cohort(table: Sequence[Row]) -> Figure | None:
    """ULS's validation loss, each cell at its best learning rate and clip norm."""
    losses = collections.defaultdict(list)
    for row in (rows := [row for row in table if row["method"] == "uls" and row["validation_loss"] is not None]):
        setting = row["target_epsilon"], row["group_size"], row["size"], row["learning_rate"], row["clip_norm"]
        losses[setting].append(row["validation_loss"])
    if not rows:
        return None
    epsilons, groups, cohorts = (_values(rows, key) for key in ("target_epsilon", "group_size", "size"))
    cells = np.full((len(epsilons), len(groups), len(cohorts)), np.nan)
    for (epsilon, group, cohort, *_), repeats in losses.items():
        place = epsilons.index(epsilon), groups.index(group), cohorts.index(cohort)
        cells[place] = np.fmin(cells[place], statistics.fmean(repeats))
    figure, grid = panels(len(epsilons), height=1.1 + 0.42 * len(groups), across=max(1, 15 // len(cohorts)))
    for axes, epsilon, plane in zip(grid, epsilons, cells, strict=True):
        mesh = axes.pcolormesh(np.ma.masked_invalid(plane), cmap="Blues_r", edgecolors="white", linewidth=1)
        least, span = np.nanmin(plane), 1.2 * (np.nanmax(plane) - np.nanmin(plane)) + 1e-9
        mesh.set_clim(least, least + span)
        for (row_number, column), loss in np.ndenumerate(plane):
            if not np.isnan(loss):
                colour = "white" if loss < least + 0.45 * span else "black"
                axes.text(column + 0.5, row_number + 0.5, f"{loss:.3f}", ha="center", va="center", c=colour, size=8.5)
        axes.set(title=f"{_name_of_epsilon(rows)} = {epsilon:g}", xlabel="cohort size M")
        for axis, values in ((axes.xaxis, cohorts), (axes.yaxis, groups)):
            axis.set_ticks(np.arange(len(values)) + 0.5, [f"{value:,}" for value in values])
        axes.grid(False)
    grid[0].set_ylabel("group size G")
    return figure


def _name_of_epsilon(rows: Sequence[Row]) -> str:
    private = [row for row in rows if row["target_epsilon"]]
    return "ε" if all(row["guarantee"] and row["epsilon"] <= row["target_epsilon"] for row in private) else "nominal ε"


def _tested(summary: dict[str, Any]) -> list[Row]:
    return [row for row in summary["chosen"] if row["test_loss"] is not None]


def _values(rows: Sequence[Row], key: str) -> list[Any]:
    return sorted({row[key] for row in rows} - {None})


def _line(axes: Axes, rows: Sequence[Row], key: str) -> None:
    if rows := sorted(rows, key=lambda row: row[key]):
        places, losses, spreads = ([row[name] or 0 for row in rows] for name in (key, "test_loss", "test_deviation"))
        method = rows[0]["method"]
        marker = {"uls": "o", "els": "s", "none": "^"}[method]
        axes.errorbar(
            places, losses, spreads, color=COLOURS[method], marker=marker, ms=4, capsize=3, label=NAMES[method]
        )


def _finished(figure: Figure, summary: dict[str, Any]) -> Figure:
    for axes in figure.axes:
        axes.axhline(summary["base_loss"]["test"], label="Starting model", **GUIDE)
        axes.margins(x=0.12)
    figure.axes[0].set_ylabel("test loss")
    return add_legend(figure)
