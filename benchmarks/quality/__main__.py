"""Runs the quality benchmark of docs/results/quality.md, and prints its table. The same command resumes."""

import argparse
import json
import logging
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import usertune
from benchmarks.quality.tasks import TASKS, QualityTask

EPSILON = 8
# The validation examples on which the run without privacy chooses its learning rate.
_EXAMPLES_FOR_TUNING = 300

# What `usertune.evaluate` returns.
Scores = dict[str, Any]


class Results(NamedTuple):
    """One task's scores, all on the same validation examples."""

    fits: list[Scores]
    first_recipe: Scores
    without_privacy: Scores


def measure(task: QualityTask, data: Path, out: Path, repeats: int) -> Results:
    """Trains and scores the task's runs in the folder `out`, but for those that are already there."""
    out.mkdir(parents=True, exist_ok=True)
    fits = [_stored(out / f"fit-{number}", lambda run: _fit(task, data, run)) for number in range(1, repeats + 1)]
    first_recipe = _stored(out / "first-recipe", lambda run: _train_first_recipe(task, data, run))
    without_privacy = _stored(out / "no-privacy", lambda run: _tune_without_privacy(task, data, run))
    results = Results(fits, first_recipe, without_privacy)
    if len({(scores["examples"], scores["tokens"]) for scores in [*fits, first_recipe, without_privacy]}) > 1:
        raise ValueError(f"The runs in {out} were scored on different text. Give them all one model and one length.")
    return results


def table_row(name: str, task: QualityTask, results: Results) -> str:
    """Returns the gains with their standard errors over users, and `fit`'s mean gain against each of the others."""

    def with_error(scores: Scores) -> str:
        return f"{scores[task.gain]:.4g} ± {scores['standard_errors'][task.gain]:.2g}"

    mean_gain = statistics.fmean(scores[task.gain] for scores in results.fits)
    first_gain = results.first_recipe[task.gain]
    cells = [
        name,
        ", ".join(map(with_error, results.fits)),
        with_error(results.first_recipe),
        f"{with_error(results.without_privacy)}, at a rate of {results.without_privacy['learning_rate']:g}",
        f"{mean_gain / first_gain:.2f}" if first_gain > 0 else "it gains nothing",
        f"{mean_gain / results.without_privacy[task.gain]:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def _stored(run: Path, make: Callable[[Path], Scores]) -> Scores:
    """Returns the scores that are kept beside a run's folder, and first makes them if there are none."""
    path = run.with_suffix(".json")
    if not path.is_file():
        path.write_text(json.dumps(make(run)))
    return json.loads(path.read_text())


def _fit(task: QualityTask, data: Path, run: Path) -> Scores:
    return usertune.fit(data, *task.fit_overrides, epsilon=EPSILON, gradients=task.gradients, out=run)["scores"]


def _train_first_recipe(task: QualityTask, data: Path, run: Path) -> Scores:
    usertune.train(task.first_config, f"data={data}", *task.first_overrides, out=run)
    return usertune.evaluate(run)


def _tune_without_privacy(task: QualityTask, data: Path, folder: Path) -> Scores:
    """Sweeps the learning rate over shuffled examples of all the users, with no cap on any, and scores the best run."""
    steps = task.gradients // task.batch_size
    grid = {
        "methods": ["none"],
        "budgets": [task.batch_size],
        "learning_rates": list(task.learning_rates),
        "max_examples": _EXAMPLES_FOR_TUNING,
    }
    training = {"steps": steps, "warmup_steps": steps // 10, "decay": "linear"}
    config = task.without_privacy | {"data": str(data), "training": training, "sweep": grid}
    (best,) = usertune.sweep(config, out=folder)["chosen"]
    return usertune.evaluate(folder / "runs" / best["runs"][0]) | {"learning_rate": best["learning_rate"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a prepared dataset for each task, under its name")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=2, help="the runs of `fit` on each task")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("usertune").setLevel(logging.INFO)
    print(
        "| Task | `fit` | First recipe | No privacy | `fit` over the first recipe | Share kept |\n" + "|---" * 6 + "|"
    )
    for name in args.tasks:
        results = measure(TASKS[name], args.data / name, args.out / name, args.repeats)
        print(table_row(name, TASKS[name], results), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
