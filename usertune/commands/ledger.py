"""`usertune ledger`: its flags, and the list that it prints."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, given_options
from usertune.commands.phrases import risk_lines

_OPTIONS = ("cap_epsilon", "cap_delta", "remove_cap", "reason", "import_from", "tie", "mark_experiments")


def register(add_command: AddCommand) -> None:
    parser = add_command("ledger", "show all that has been spent on one population, and cap it", _ledger, _show)
    parser.add_argument("path", metavar="PATH", help="a ledger's folder, a dataset that has one, or a run on it")
    parser.add_argument("--cap-epsilon", type=float, metavar="E", help="the most ε that all jobs may spend together")
    parser.add_argument("--cap-delta", type=float, metavar="D", help="the most δ")
    parser.add_argument("--remove-cap", action="store_true", help="go on recording, and refuse nothing")
    parser.add_argument("--reason", metavar="TEXT", help="why the cap changes, for the record")
    many = {"action": "extend", "nargs": "+"}
    for flag, details in {
        "--import": {"dest": "import_from", "metavar": "RUN", "help": "add earlier runs, sweeps, plans or ledgers"},
        "--tie": {"metavar": "DATASET", "help": "record here all that is spent on these datasets from now on"},
        "--mark-experiment": {
            "dest": "mark_experiments",
            "type": int,
            "metavar": "ENTRY",
            "help": "declare that entries without a guarantee will not be published",
        },
    }.items():
        parser.add_argument(flag, **many, **details)  # type: ignore[arg-type]


def _ledger(args: argparse.Namespace) -> Result:
    return api.ledger(args.path, **given_options(args, _OPTIONS))


def _show(result: Result) -> str:
    from pipelines.dataset.errors import printable
    from trainer.ledger.summary import describe_summary

    lines = []
    if result["entries"]:
        lines += [_row("", "date", "job", "adds ε", "adds δ", "output"), *map(_entry_row, result["entries"]), ""]
    if result["cap_changes"]:
        lines += [*map(_cap_line, result["cap_changes"]), ""]
    lines += [describe_summary(result), *risk_lines(result)]
    if any(entry["experiment"] for entry in result["entries"]):
        lines.append("That leaves out the experiments, which have no guarantee and must not be published.")
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join(map(printable, lines))


def _entry_row(entry: Result) -> str:
    from accounting import round_up

    amounts = [f"{round_up(entry[name]):g}" for name in ("epsilon", "delta")]
    remarks = {
        "NO GUARANTEE": not entry["guarantee"] and not entry["experiment"],
        "an experiment, with no guarantee": entry["experiment"],
        "paid for by its sweep": entry["paid_by_sweep"],
        "imported": entry["imported"],
    }
    notes = "; ".join(remark for remark, applies in remarks.items() if applies)
    if not entry["guarantee"] and not entry["epsilon"]:
        amounts = ["", ""]
    output = f"{entry['path']} ({notes})" if notes else entry["path"]
    return _row(str(entry["number"]), entry["time"][:10], entry["job"], amounts[0], amounts[1], output)


def _row(number: str, date: str, job: str, epsilon: str, delta: str, output: str) -> str:
    return f"{number:>3}  {date:<10}  {job:<10} {epsilon:>8} {delta:>10}  {output}"


def _cap_line(change: Result) -> str:
    from pipelines.dataset.ledger.events import Cap
    from trainer.ledger.balance import describe_limits

    what = f"set to {describe_limits(Cap(**change['cap']))}" if change["cap"] else "removed"
    reason = f" The reason given: {change['reason']}" if change["reason"] else ""
    return f"On {change['time'][:10]} the cap was {what}.{reason}"
