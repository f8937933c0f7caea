"""The look that all charts share."""

import base64
import collections
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The colour, name and marker of each `privacy.method`. The colours differ with any kind of colour blindness.
COLOURS = {"uls": "#0072b2", "els": "#d55e00", "none": "#404040"}
NAMES = {"uls": "ULS", "els": "ELS", "none": "Without privacy"}
MARKERS = {"uls": "o", "els": "s", "none": "^"}
# The style of a line that is there for comparison, such as chance.
REFERENCE_LINE: dict[str, Any] = {"color": "#8a8f98", "linewidth": 1, "linestyle": ":"}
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
_WIDTH_INCHES = 9.0


def panels(count: int = 1, height: float = 3.3, across: int = 3, same_scale: bool = True) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its `count` panels, in rows of at most `across` that are `height` inches high."""
    columns = min(count, across)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH_INCHES, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, sharey=same_scale, squeeze=False).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def line_styles(methods: Iterable[str]) -> list[dict[str, Any]]:
    """Returns a style for each line: its method's colour, with other dashes each time that a method recurs."""
    seen = collections.Counter[str]()
    styles = []
    for method in methods:
        styles.append({"color": COLOURS[method], "linestyle": _DASHES[seen[method] % len(_DASHES)]})
        seen[method] += 1
    return styles


def add_legend(figure: Figure) -> Figure:
    """Adds one legend for all the panels, in which each label appears once, and returns the figure."""
    line_by_label: dict[str, Artist] = {}
    for axes in figure.axes:
        lines, labels = axes.get_legend_handles_labels()
        line_by_label.update(zip(labels, lines, strict=True))
    figure.legend(line_by_label.values(), line_by_label.keys(), loc="outside right upper")
    return figure


def log_ticks(axes: Axes, values: Sequence[float]) -> None:
    """Makes the horizontal axis logarithmic, with ticks at these values alone."""
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.minorticks_off()


def as_data_url(figure: Figure) -> str:
    """Returns the figure as an SVG `data:` URL for an <img> element, where a browser runs no script in it."""
    svg = io.BytesIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
    with matplotlib.rc_context(STYLE):
        figure.savefig(svg, format="svg", metadata=no_metadata)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
