"""Trains what each planner chooses for every ε and budget of a finished sweep, and prints the losses side by side.

A planned run pays for its plan out of the same ε. The same command resumes.
"""

import argparse
import json
import logging
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import usertune
from trainer.evaluation.loss import loss_of
from trainer.runs.run_folder import RunFolder
from usertune.sweeps import table
from usertune.sweeps.state import SweepFolder

PLANNERS = ("survey", "recipe")


class Comparison(NamedTuple):
    """One ε and one compute budget, with the sweep's best setting for them."""

    # A row of the sweep's `chosen`.
    best: dict[str, Any]
    # The config of that setting's first run.
    config: dict[str, Any]
    # The most test examples that the sweep scored.
    max_examples: int


def comparisons_in(sweep: SweepFolder) -> list[Comparison]:
    """Returns a comparison for each ε and budget, with the method that had the lower validation loss."""
    state = sweep.read()
    if state is None:
        raise ValueError(f"{sweep.root} is not a sweep.")
    private = [row for row in table.summary_of(state)["chosen"] if row["target_epsilon"]]
    comparisons = []
    for budget, epsilon in sorted({(row["budget"], row["target_epsilon"]) for row in private}):
        rivals = [row for row in private if (row["budget"], row["target_epsilon"]) == (budget, epsilon)]
        best = min(rivals, key=lambda row: row["validation_loss"])
        config = _config_of(sweep.run(best["runs"][0]))
        comparisons.append(Comparison(best, config, state.constants["sweep"]["max_examples"]))
    return comparisons


def planned_runs(comparison: Comparison, planner: str, out: Path) -> list[dict[str, Any]]:
    """Plans and trains anew for each of the sweep's repeats. Returns every run's choices and its test loss."""
    best, results = comparison.best, []
    for repeat in range(1, len(best["runs"]) + 1):
        folder = out / f"{planner}-eps{best['target_epsilon']:g}-budget{best['budget']}-repeat{repeat}"
        stored = folder / "result.json"
        if not stored.is_file():
            plan_file = folder / "plan.yaml"
            _plan(comparison, planner, plan_file)
            usertune.train(plan_file, f"training.init_seed={repeat - 1}", out=folder / "run")
            config = _config_of(RunFolder(folder / "run"))
            result = {key: config["privacy"][key] for key in ("method", "group_size")}
            result["test_loss"] = loss_of(folder / "run", "test", comparison.max_examples)
            stored.write_text(json.dumps(result))
        results.append(json.loads(stored.read_text()))
    return results


def table_row(comparison: Comparison, runs_by_planner: list[list[dict[str, Any]]]) -> str:
    """Returns the sweep's best test loss, and each planner's mean and deviation, with the choices that gave them."""
    best = comparison.best
    cells = [f"{best['budget']:,}", f"{best['target_epsilon']:g}", f"{best['test_loss']:.3f}, {_choice(best)}"]
    for runs in runs_by_planner:
        losses = [run["test_loss"] for run in runs]
        deviation = f" ± {statistics.stdev(losses):.3f}" if len(losses) > 1 else ""
        choices = " or ".join(sorted(set(map(_choice, runs))))
        cells.append(f"{statistics.fmean(losses):.3f}{deviation}, {choices}")
    return f"| {' | '.join(cells)} |"


def _plan(comparison: Comparison, planner: str, plan_file: Path) -> None:
    best, config = comparison.best, comparison.config
    steps = config["training"]["steps"]
    kept = {key: config[key] for key in ("model", "execution")}
    guarantee = {"epsilon": best["target_epsilon"], "delta": best["delta"]}
    if planner == "survey":  # It does not choose a learning rate, so it is given the sweep's best.
        kept |= {key: config[key] for key in ("tuning", "training")}
        usertune.plan(config["data"], **guarantee, steps=steps, budget=best["budget"], config=kept, out=plan_file)
    else:
        usertune.plan(config["data"], **guarantee, gradients=steps * best["budget"], config=kept, out=plan_file)


def _config_of(run: RunFolder) -> dict[str, Any]:
    spec = run.read_spec()
    if spec is None:
        raise ValueError(f"The run {run.root} is gone.")
    return spec.config.model_dump(mode="json")


def _choice(run: dict[str, Any]) -> str:
    return f"{run['method'].upper()} at G = {run['group_size']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", default="runs/study/sweep")
    parser.add_argument("--out", type=Path, default=Path("runs/study/planners"))
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("usertune").setLevel(logging.INFO)
    rows = []
    for comparison in comparisons_in(SweepFolder(args.sweep)):
        rows.append(table_row(comparison, [planned_runs(comparison, planner, args.out) for planner in PLANNERS]))
    print("| Gradients in a step | ε | The sweep's best | The survey's plan | The recipe's plan |")
    print("|---" * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
