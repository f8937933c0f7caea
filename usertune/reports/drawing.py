"""The look that all charts share.

Each panel of a chart is a small image of its own, and the legend is part of the page. So a chart wraps to fit a phone,
and its text stays legible there.
"""

import base64
import collections
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

# The colour, name and marker of each `privacy.method`. The colours differ with any kind of colour blindness.
COLOURS = {"uls": "#0072b2", "els": "#d55e00", "none": "#404040"}
NAMES = {"uls": "ULS", "els": "ELS", "none": "Without privacy"}
MARKERS = {"uls": "o", "els": "s", "none": "^"}
# The style of a line that is there for comparison, such as chance.
REFERENCE_LINE: dict[str, Any] = {"color": "#6b717c", "linewidth": 1.2, "linestyle": ":"}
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
    "svg.hashsalt": "usertune",
    "text.parse_math": False,
}
PANEL_WIDTH_INCHES = 4.0

# Each style of line, with the SVG pattern that shows it in a legend.
_DASHES = {"-": "none", "--": "7 3", "-.": "8 3 2 3", ":": "2 3"}
# The colour of a method's lines once it has used every dash.
_SECOND_COLOURS = {"uls": "#009e73", "els": "#cc79a7", "none": "#e69f00"}

Panels = list[Axes]


@dataclass(frozen=True)
class LegendEntry:
    """A line's name, and how to draw a sample of it."""

    label: str
    colour: str
    dashes: str


@dataclass(frozen=True)
class Chart:
    """A chart as the page takes it. Its images are `data:` URLs for <img>, where a browser runs no script in them."""

    images: list[str]
    legend: list[LegendEntry]


def panels(count: int = 1, height: float = 3.0, width: float = PANEL_WIDTH_INCHES, same_scale: bool = True) -> Panels:
    """Returns `count` empty panels of this size in inches."""
    grid = [Figure(figsize=(width, height), layout="constrained").subplots() for _ in range(count)]
    if same_scale:
        for axes in grid[1:]:
            axes.sharey(grid[0])
    return grid


def line_styles(methods: Iterable[str]) -> list[dict[str, Any]]:
    """Returns a style for each line: its method's colour, with other dashes each time that a method recurs."""
    seen = collections.Counter[str]()
    styles = []
    for method in methods:
        lap, dash = divmod(seen[method], len(_DASHES))
        styles.append({"color": (_SECOND_COLOURS if lap % 2 else COLOURS)[method], "linestyle": list(_DASHES)[dash]})
        seen[method] += 1
    return styles


def legend_label(name: str) -> str:
    """Returns a run's name as a line's label. Matplotlib leaves out of a legend any that begins with an underscore."""
    return f" {name}"


def log_ticks(axes: Axes, values: Sequence[float]) -> None:
    """Makes the horizontal axis logarithmic, with ticks at these values alone."""
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.minorticks_off()


def as_chart(grid: Panels) -> Chart:
    """Returns the panels' images, and one legend for them all, in which each label appears once."""
    legend = {}
    for axes in grid:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            line: Any = handle.lines[0] if isinstance(handle, ErrorbarContainer) else handle
            legend[label] = LegendEntry(label.strip(), to_hex(line.get_color()), _DASHES[line.get_linestyle()])
    return Chart([_as_data_url(axes) for axes in grid], list(legend.values()))


def _as_data_url(axes: Axes) -> str:
    svg = io.BytesIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context(STYLE):
        axes.figure.savefig(svg, format="svg", metadata=no_metadata)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
