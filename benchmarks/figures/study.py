"""Saves a sweep's chart of loss against ε for the docs, and prints its table."""

import argparse

import matplotlib.image
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg

from usertune.reports import drawing, sweep_charts
from usertune.sweeps import table
from usertune.sweeps.state import SweepFolder


def pixels_of(panel: Axes) -> np.ndarray:
    canvas = FigureCanvasAgg(panel.figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", default="runs/study/sweep")
    parser.add_argument("--out", default="docs/figures/study.png")
    args = parser.parse_args()
    if not (state := SweepFolder(args.sweep).read()):
        parser.error(f"{args.sweep} is not a sweep")
    summary = table.summary_of(state)
    with matplotlib.rc_context(drawing.STYLE):
        if not (panels := sweep_charts.loss_against_epsilon(summary)):
            parser.error(f"{args.sweep} has no finished private run")
        panels[0].legend(fontsize="small")
        matplotlib.image.imsave(args.out, np.hstack(list(map(pixels_of, panels))), metadata={"Software": None})
    for one in summary["chosen"]:
        setting = (one[key] for key in ("budget", "target_epsilon", "method", "group_size", "learning_rate", "tokens"))
        print(*setting, f"{one['test_loss']:.4f} ± {one['test_deviation'] or 0:.4f}")


if __name__ == "__main__":
    main()
