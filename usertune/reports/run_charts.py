"""Charts of single runs, side by side. Each is None where there is nothing to draw."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from usertune.reports.drawing import COLOURS, GUIDE, add_legend, line_styles, panels
from usertune.reports.facts import Model

_MOST_POINTS = 50
_MOST_CURVES = 8


def epsilon_over_steps(models: Sequence[Model]) -> Figure | None:
    """A sweep's runs of one method and ε spend much alike, so one stands for them."""
    private = [model for model in models if model.statement.guarantee and model.mechanism]
    if len(private) > _MOST_CURVES:
        private = list({(model.method, f"{model.statement.epsilon:.2g}"): model for model in private}.values())
    if not private:
        return None
    figure, (axes,) = panels()
    for model, style in zip(private, line_styles(model.method for model in private), strict=True):
        curve = model.epsilon_by_step()
        axes.plot(list(curve), list(curve.values()), label=model.label, drawstyle="steps-pre", **style)
    axes.set(xlabel="step", ylabel="ε spent", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return add_legend(figure)


def loss_curves(groups: dict[str, list[Model]]) -> Figure | None:
    figure, grid = panels(len(groups))
    for axes, (title, models) in zip(grid, groups.items(), strict=True):
        for model, style in zip(models, line_styles(model.method for model in models), strict=True):
            points = np.array([(one["step"], one["loss"]) for one in model.records if one["loss"] is not None])
            if len(points):
                means = [part.mean(axis=0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]
                label = model.label.removesuffix(f", {title}")
                axes.plot(*np.transpose(means), label=label, linewidth=1.3, marker="o" * (len(means) == 1), **style)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    grid[0].set_ylabel("training loss")
    return add_legend(figure) if any(axes.lines for axes in grid) else None


def examples_per_user(counts: np.ndarray) -> Figure:
    doublings = np.ceil(np.log2(counts)).astype(int)
    ends = 2 ** np.arange(doublings.max() + 1)
    labels = [f"{end}" if end <= 2 else f"{end // 2 + 1:,}–\n{end:,}" for end in ends]
    figure, grid = panels(2, height=3, same_scale=False)
    for axes, weights, what in zip(grid, (None, counts), ("users", "examples"), strict=True):
        totals = np.bincount(doublings, weights)
        axes.bar(labels, totals / totals.sum(), color=COLOURS["uls"], width=0.8)
        axes.set(title=f"Share of the {what}", xlabel="examples of one user")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(axis="x", labelsize=8 if len(ends) < 11 else 6.5)
        axes.grid(False, axis="x")
    return figure


def roc_curves(models: Sequence[Model]) -> Figure | None:
    if not (attacked := [model for model in models if "inference" in model.audits]):
        return None
    figure, (whole, corner) = panels(2, same_scale=False)
    for axes, limit, title in ((whole, 1.0, "All thresholds"), (corner, 0.1, "Few false positives")):
        axes.plot([0, limit], [0, limit], label="Chance", **GUIDE)
        for model, style in zip(attacked, line_styles(model.method for model in attacked), strict=True):
            curve = model.audits["inference"]["roc"]
            false, true = (np.array(curve[f"{kind}_positive_rates"]) for kind in ("false", "true"))
            shown = np.searchsorted(false, limit, side="right") + 1
            axes.plot(false[:shown], true[:shown], label=model.label, linewidth=1.3, **style)
        axes.set(title=title, xlabel="outsiders accused", xlim=(0, limit), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    whole.set_ylabel("members found")
    return add_legend(figure)
