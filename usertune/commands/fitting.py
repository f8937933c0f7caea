"""`usertune fit`: its flags, and the summary that it prints."""

import argparse
import os
import re

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag, given_options
from usertune.commands.phrases import describe_guarantee, describe_ledger, risk_lines
from usertune.commands.preparing.data import JOB_OPTIONS
from usertune.commands.preparing.source_options import SOURCE_OPTIONS
from usertune.commands.scoring import show_evaluation

_OWN_OPTIONS = (
    "epsilon",
    "risk",
    "false_accusations",
    "delta",
    "minutes",
    "gradients",
    "model",
    "labels",
    "dry_run",
    "experiment",
    "out",
)
_OVERRIDE = re.compile(r"[a-z_.0-9]+=")


def register(add_command: AddCommand) -> None:
    parser = add_command("fit", "prepare, plan, train and score in one go; the same command resumes", _fit, _show)
    parser.add_argument(
        "words", nargs="+", metavar="INPUT [key=value]", help="tables or a dataset, and config overrides"
    )
    parser.add_argument("--epsilon", type=float, metavar="E", help="smaller is more private; 8 is usual")
    parser.add_argument("--risk", metavar="R", help="in place of ε: the most users that an attack may detect, as 5%%")
    parser.add_argument("--false-accusations", metavar="RATE", help="what the attack in --risk may make; default 1%%")
    parser.add_argument("--minutes", type=float, metavar="M", help="about how long the whole command may take")
    parser.add_argument("--gradients", type=int, metavar="N", help="the examples to train on, in place of --minutes")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--labels", metavar="A,B,C", help="the classes in --label-field, to train a classifier")
    parser.add_argument("--model", metavar="NAME", help="a hub name or a folder; default by task and device")
    parser.add_argument("--delta", type=float, metavar="D", help="default 1e-6")
    parser.add_argument("--dry-run", action="store_true", help="prepare, estimate the time and warn, but spend nothing")
    add_experiment_flag(parser)

    table = parser.add_argument_group("for tables, as in `prepare table`")
    source_options = [option for sources, options in SOURCE_OPTIONS.items() if "table" in sources for option in options]
    options = [
        (flag, details) for flag, details in [*source_options, *JOB_OPTIONS] if flag not in ("--public", "--overwrite")
    ]
    parser.set_defaults(keywords=[table.add_argument(flag, **details).dest for flag, details in options])


def _fit(args: argparse.Namespace) -> Result:
    words = [*args.words, *args.passthrough]
    # A file may have an equals sign in its name, as in day=1/.
    overrides = [word for word in words if _OVERRIDE.match(word) and not os.path.exists(word)]
    inputs = [word for word in words if word not in overrides]
    return api.fit(inputs, *overrides, **given_options(args, [*_OWN_OPTIONS, *args.keywords]))


def _show(result: Result) -> str:
    if result.get("dry_run"):
        estimate = [f"An estimate of the risk: {line}" for line in risk_lines(result, "estimated_risk")]
        return "\n".join(
            [f"The run would take about {result['estimated_minutes']:.1f} minutes. Nothing was spent.", *estimate]
        )
    lines = [
        show_evaluation(result["scores"]),
        "",
        describe_guarantee(result),
        *risk_lines(result),
        *describe_ledger(result),
    ]
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    publishing = " Only that folder is safe to publish." if result["guarantee"] else ""
    return "\n".join([*lines, f"The model is in {result['release']}.{publishing}", f"The report is {result['report']}"])
