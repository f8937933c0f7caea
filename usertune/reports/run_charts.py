"""Charts of single runs, side by side. A function returns None where there is nothing to draw."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from usertune.reports.drawing import COLOURS, REFERENCE_LINE, add_legend, line_styles, panels
from usertune.reports.facts import ReportedModel

_MAX_POINTS = 50
_MAX_CURVES = 8


def epsilon_over_steps(models: Sequence[ReportedModel]) -> Figure | None:
    """Draws the ε that each private run had spent at each step."""
    private = [model for model in models if model.statement.guarantee and model.mechanism]
    if len(private) > _MAX_CURVES:
        # Runs of one method and ε have nearly the same curve, so one stands for them all.
        model_by_kind = {(model.method, f"{model.statement.epsilon:.2g}"): model for model in private}
        private = list(model_by_kind.values())
    if not private:
        return None
    figure, (axes,) = panels()
    for model, style in zip(private, line_styles(model.method for model in private), strict=True):
        curve = model.epsilon_by_step()
        axes.plot(list(curve), list(curve.values()), label=model.label, drawstyle="steps-pre", **style)
    axes.set(xlabel="step", ylabel="ε spent", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return add_legend(figure)


def loss_curves(models_by_panel: dict[str, list[ReportedModel]]) -> Figure | None:
    """Draws each run's training loss, averaged over nearby steps. The keys are the panels' titles."""
    figure, grid = panels(len(models_by_panel))
    for axes, (title, models) in zip(grid, models_by_panel.items(), strict=True):
        for model, style in zip(models, line_styles(model.method for model in models), strict=True):
            points = np.array([(row["step"], row["loss"]) for row in model.metrics if row["loss"] is not None])
            if len(points) == 0:
                continue
            means = [part.mean(axis=0) for part in np.array_split(points, min(len(points), _MAX_POINTS))]
            steps, losses = np.transpose(means)
            label = model.label.removesuffix(f", {title}")
            axes.plot(steps, losses, label=label, linewidth=1.3, marker="o" if len(means) == 1 else "", **style)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    grid[0].set_ylabel("training loss")
    return add_legend(figure) if any(axes.lines for axes in grid) else None


def examples_per_user(counts: np.ndarray) -> Figure:
    """Draws the shares of the users and of the examples, in bins of a user's size that double in width."""
    bin_of_user = np.ceil(np.log2(counts)).astype(int)
    bin_ends = 2 ** np.arange(bin_of_user.max() + 1)
    labels = [f"{end}" if end <= 2 else f"{end // 2 + 1:,}–\n{end:,}" for end in bin_ends]
    figure, grid = panels(2, height=3, same_scale=False)
    for axes, weights, what in zip(grid, (None, counts), ("users", "examples"), strict=True):
        totals = np.bincount(bin_of_user, weights)
        axes.bar(labels, totals / totals.sum(), color=COLOURS["uls"], width=0.8)
        axes.set(title=f"Share of the {what}", xlabel="examples of one user")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(axis="x", labelsize=8 if len(bin_ends) < 11 else 6.5)
        axes.grid(False, axis="x")
    return figure


def roc_curves(models: Sequence[ReportedModel]) -> Figure | None:
    """Draws how the user inference attack fared on each audited run: whole, and at few false positives."""
    attacked = [model for model in models if "inference" in model.audits]
    if not attacked:
        return None
    figure, (whole, corner) = panels(2, same_scale=False)
    for axes, limit, title in ((whole, 1.0, "All thresholds"), (corner, 0.1, "Few false positives")):
        axes.plot([0, limit], [0, limit], label="Chance", **REFERENCE_LINE)
        for model, style in zip(attacked, line_styles(model.method for model in attacked), strict=True):
            curve = model.audits["inference"]["roc"]
            false_positives = np.array(curve["false_positive_rates"])
            true_positives = np.array(curve["true_positive_rates"])
            # One point past the limit, so that the line reaches the panel's edge.
            shown = np.searchsorted(false_positives, limit, side="right") + 1
            axes.plot(false_positives[:shown], true_positives[:shown], label=model.label, linewidth=1.3, **style)
        axes.set(title=title, xlabel="outsiders accused", xlim=(0, limit), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    whole.set_ylabel("members found")
    return add_legend(figure)
