"""Charts of single runs, side by side. A function returns None where there is nothing to draw."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from accounting import round_up
from accounting.risk import FALSE_ACCUSATION_RATES, curve_of_point
from trainer.privacy.risk import as_percent
from trainer.runs.wording.opening import HEADLINE_RATE
from usertune.reports.drawing import COLOURS, REFERENCE_LINE, Panels, legend_label, line_styles, panels
from usertune.reports.facts import ReportedModel

_MAX_POINTS = 50
_MAX_CURVES = 8
_POINTER = {"arrowstyle": "-", "linewidth": 0.7, "relpos": (0, 0.5)}


def risk_curves(models: Sequence[ReportedModel]) -> Panels | None:
    """Draws the most that an attacker can detect, beside blind guessing and what the largest ε alone would allow."""
    protected = [(model, model.curve) for model in models if model.curve]
    if not protected:
        return None
    last_rate = FALSE_ACCUSATION_RATES[-1]
    # The points lie closer together at the start, where the curves bend most.
    rates = last_rate * np.linspace(0, 1, 4 * _MAX_POINTS) ** 3
    (axes,) = panels()
    if len(protected) > _MAX_CURVES:
        detections = [max(curve.detection(rate) for _, curve in protected) for rate in rates]
        axes.plot(rates, detections, label=f"The highest of the {len(protected):,} models", color=COLOURS["uls"])
    else:
        for (model, curve), style in zip(protected, line_styles(one.method for one, _ in protected), strict=True):
            label = legend_label(model.label) if len(models) > 1 else "The best attack on this model, at most"
            axes.plot(rates, [curve.detection(rate) for rate in rates], label=label, linewidth=2, **style)
    axes.plot([0, last_rate], [0, last_rate], label="Blind guessing", **REFERENCE_LINE)
    weakest = max((model.statement for model, _ in protected), key=lambda stated: stated.epsilon or 0.0)
    epsilon = weakest.epsilon or 0.0
    alone = curve_of_point(epsilon, weakest.delta or 0.0)
    label = f"What ε = {round_up(epsilon):g} alone would allow"
    axes.plot(rates, [alone.detection(rate) for rate in rates], "--", label=label, color=REFERENCE_LINE["color"])
    if len(protected) == 1:
        _point_out(axes, protected[0][1].detection(HEADLINE_RATE))
    axes.set(xlabel="false accusations", ylabel="detected", xlim=(0, last_rate), ylim=(0, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return [axes]


def _point_out(axes: Axes, detection: float) -> None:
    """Marks the point that the opening sentences quote, with its label clear of the curve."""
    axes.plot([HEADLINE_RATE], [detection], "o", color="black", markersize=4, clip_on=False)
    text = f"at most {as_percent(detection)} at {as_percent(HEADLINE_RATE)}"
    place = (2 * HEADLINE_RATE, detection + 0.45 if detection < 0.25 else detection - 0.12)
    axes.annotate(text, (HEADLINE_RATE, detection), place, arrowprops=_POINTER)


def epsilon_over_steps(models: Sequence[ReportedModel]) -> Panels | None:
    """Draws the ε that each private run had spent at each step. One that a sweep paid for spent nothing by steps."""
    private = [model for model in models if model.statement.guarantee and model.mechanism and not model.is_prepaid]
    if len(private) > _MAX_CURVES:
        # Runs of one method and ε have nearly the same curve, so one stands for them all.
        model_by_kind = {(model.method, f"{model.statement.epsilon:.2g}"): model for model in private}
        private = list(model_by_kind.values())
    if not private:
        return None
    (axes,) = panels()
    for model, style in zip(private, line_styles(model.method for model in private), strict=True):
        curve = model.epsilon_by_step()
        axes.plot(list(curve), list(curve.values()), label=legend_label(model.label), drawstyle="steps-pre", **style)
    axes.set(xlabel="step", ylabel="ε spent", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return [axes]


def loss_curves(models_by_panel: dict[str, list[ReportedModel]]) -> Panels | None:
    """Draws each run's training loss, averaged over nearby steps. The keys are the panels' titles."""
    grid = panels(len(models_by_panel))
    for axes, (title, models) in zip(grid, models_by_panel.items(), strict=True):
        for model, style in zip(models, line_styles(model.method for model in models), strict=True):
            points = np.array([(row["step"], row["loss"]) for row in model.metrics if row["loss"] is not None])
            if len(points) == 0:
                continue
            means = [part.mean(axis=0) for part in np.array_split(points, min(len(points), _MAX_POINTS))]
            steps, losses = np.transpose(means)
            label = model.label.removesuffix(f", {title}")
            axes.plot(
                steps, losses, label=legend_label(label), linewidth=1.3, marker="o" if len(means) == 1 else "", **style
            )
        axes.set(title=title, xlabel="step", ylabel="training loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return grid if any(axes.lines for axes in grid) else None


def examples_per_user(counts: np.ndarray) -> Panels:
    """Draws the shares of the users and of the examples, in bins of a user's size that double in width."""
    bin_of_user = np.ceil(np.log2(counts)).astype(int)
    bin_ends = 2 ** np.arange(bin_of_user.max() + 1)
    labels = [f"{end}" if end <= 2 else f"{end // 2 + 1:,}–{end:,}" for end in bin_ends]
    grid = panels(2, same_scale=False)
    for axes, weights, what in zip(grid, (None, counts), ("users", "examples"), strict=True):
        totals = np.bincount(bin_of_user, weights)
        axes.bar(labels, totals / totals.sum(), color=COLOURS["uls"], width=0.8)
        axes.set(title=f"Share of the {what}", xlabel="examples of one user")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(axis="x", labelsize=9, labelrotation=90 if len(bin_ends) > 6 else 0)
        axes.grid(False, axis="x")
    return grid


def roc_curves(models: Sequence[ReportedModel]) -> Panels | None:
    """Draws how the user inference attack fared on each audited run: whole, and at few false positives."""
    attacked = [model for model in models if "inference" in model.audits]
    if not attacked:
        return None
    whole, corner = panels(2, same_scale=False)
    for axes, limit, title in ((whole, 1.0, "All thresholds"), (corner, 0.1, "Few false positives")):
        axes.plot([0, limit], [0, limit], label="Chance", **REFERENCE_LINE)
        for model, style in zip(attacked, line_styles(model.method for model in attacked), strict=True):
            attack = model.audits["inference"]
            curve = attack.get("calibrated", attack)["roc"]
            false_positives = np.array(curve["false_positive_rates"])
            true_positives = np.array(curve["true_positive_rates"])
            # One point past the limit, so that the line reaches the panel's edge.
            shown = np.searchsorted(false_positives, limit, side="right") + 1
            axes.plot(
                false_positives[:shown], true_positives[:shown], label=legend_label(model.label), linewidth=1.3, **style
            )
        axes.set(title=title, xlabel="outsiders accused", ylabel="members found", xlim=(0, limit), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return [whole, corner]
