"""`usertune sweep`: training a grid of runs."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag
from usertune.commands.phrases import describe_guarantee, describe_ledger, escape_control_characters, risk_lines


def register(add_command: AddCommand) -> None:
    sweep = add_command(
        "sweep", "train a grid of settings at equal compute; the same command resumes", _sweep, _show_sweep
    )
    sweep.add_argument("config", help="a YAML file, such as configs/sweep.yaml")
    sweep.add_argument("overrides", nargs="*", metavar="key=value", help="such as 'sweep.epsilons=[1, 4]'")
    sweep.add_argument("--out", required=True, metavar="SWEEP", help="the sweep's folder")
    sweep.add_argument("--dry-run", action="store_true", help="count the runs and state their cost, but spend nothing")
    sweep.add_argument("--only-copy", action="store_true", help="resume a copied sweep: no other copy will finish")
    add_experiment_flag(sweep)


def _sweep(args: argparse.Namespace) -> Result:
    overrides = [*args.overrides, *args.passthrough]
    return api.sweep(
        args.config,
        *overrides,
        out=args.out,
        dry_run=args.dry_run,
        experiment=args.experiment,
        only_copy=args.only_copy,
    )


def _show_sweep(result: Result) -> str:
    is_dry_run = "chosen" not in result
    if is_dry_run:
        return _show_dry_run(result)
    criterion = "by private scores" if result["choice"] == "private" else "on the validation split"
    lines = [
        f"The best setting {criterion}, and its loss on the test split:",
        _table_row(["method", "ε", "budget", "G", "rate", "clip"], "loss"),
        _table_row(["starting model".ljust(54)], f"{result['base_loss']['test']:.4f}"),
    ]
    lines += [_show_chosen_point(point) for point in result["chosen"]]
    lines += [f"Failed: {name}. {escape_control_characters(error)}" for name, error in result["failed"].items()]
    lines.append(f"All {result['runs']:,} runs together: {describe_guarantee(result['spent'])}")
    lines += risk_lines(result | {"level": result["spent"]["level"]})
    if result["spent_by_private_runs"]["guarantee"] and not result["spent"]["guarantee"]:
        lines.append(f"The private runs together: {describe_guarantee(result['spent_by_private_runs'])}")
    lines += [f"AN AUDIT REFUTES the guarantee of {name}." for name in result["refuted"]]
    lines += [result["not_covered"], *describe_ledger(result)]
    if result["choice"] == "private":
        lines += [f"The chosen model is in {point['release']}." for point in result["chosen"]]
    lines.append(f"The table is {result['table']}. For charts: usertune report {result['sweep']}")
    return "\n".join(lines)


def _show_dry_run(result: Result) -> str:
    lines = [
        f"{result['runs']:,} runs of {len(result['settings']):,} settings, with at most "
        f"{result['most_tokens']:.2g} tokens in all. Nothing was trained or spent."
    ]
    if result["cost"]:
        lines.append(f"The private runs together, up to the choice among them: {describe_guarantee(result['cost'])}")
        lines.append("The cost of a private starting model adds to that.")
    return "\n".join(lines)


def _show_chosen_point(point: Result) -> str:
    from accounting import round_up

    cells = [point["method"], f"{round_up(point['epsilon']):g}" if point["guarantee"] else "∞"]
    for key in ("budget", "group_size", "learning_rate", "clip_norm"):
        cells.append(f"{point[key]:g}" if point[key] else "")
    deviation = "" if point["test_deviation"] is None else f" ± {point['test_deviation']:.4f}"
    return _table_row(cells, f"{point['test_loss']:.4f}{deviation}")


def _table_row(cells: list[str], loss: str) -> str:
    return "".join(f"{cell:<9}" for cell in cells) + loss
