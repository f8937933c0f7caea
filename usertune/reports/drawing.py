"""The look that all charts share."""

import base64
import collections
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Told apart with any kind of colour blindness.
COLOURS = {"uls": "#0072b2", "els": "#d55e00", "none": "#404040"}
NAMES = {"uls": "ULS", "els": "ELS", "none": "Without privacy"}
GUIDE: dict[str, Any] = {"color": "#8a8f98", "linewidth": 1, "linestyle": ":"}
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a8f98",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "svg.hashsalt": "usertune",
    "text.parse_math": False,
}

_DASHES = ("-", "--", "-.", ":")
_WIDTH = 9.0


def panels(count: int = 1, height: float = 3.3, across: int = 3, same_scale: bool = True) -> tuple[Figure, list[Axes]]:
    columns = min(count, across)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, sharey=same_scale, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def line_styles(methods: Iterable[str]) -> list[dict[str, Any]]:
    """A colour for each method, and other dashes each time that it comes again."""
    seen, styles = collections.Counter[str](), []
    for method in methods:
        styles.append({"color": COLOURS[method], "linestyle": _DASHES[seen[method] % len(_DASHES)]})
        seen[method] += 1
    return styles


def add_legend(figure: Figure) -> Figure:
    lines = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    return figure


def log_ticks(axes: Axes, values: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.minorticks_off()


def as_image(figure: Figure) -> str:
    """As an image's address, in which nothing can run."""
    with matplotlib.rc_context(STYLE):
        figure.savefig(
            file := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
