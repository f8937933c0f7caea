"""Saves a sweep's chart of loss against ε for the docs, and prints its table."""

import argparse

import matplotlib

from usertune.reports import drawing, sweep_charts
from usertune.sweeps import table
from usertune.sweeps.state import SweepFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", default="runs/study/sweep")
    parser.add_argument("--out", default="docs/figures/study.png")
    args = parser.parse_args()
    if not (state := SweepFolder(args.sweep).read()):
        parser.error(f"{args.sweep} is not a sweep")
    summary = table.summary_of(state)
    with matplotlib.rc_context(drawing.STYLE):
        sweep_charts.loss_against_epsilon(summary).savefig(args.out, dpi=110, metadata={"Software": None})
    for one in summary["chosen"]:
        setting = (one[key] for key in ("budget", "target_epsilon", "method", "group_size", "learning_rate", "tokens"))
        print(*setting, f"{one['test_loss']:.4f} ± {one['test_deviation'] or 0:.4f}")


if __name__ == "__main__":
    main()
