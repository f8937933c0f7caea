"""`usertune report` and `describe`: the page about some runs or a sweep, and the owner's own words in a release."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, given_options
from usertune.commands.phrases import escape_control_characters

_PARTS = ("data", "purpose", "licence", "contact")


def register(add_command: AddCommand) -> None:
    report = add_command("report", "write one HTML page about some runs or a sweep", _report, _show_report)
    report.add_argument("paths", nargs="+", metavar="RUN|SWEEP")
    report.add_argument("--out", metavar="FILE", help="default private/report.html, or report.html with --public")
    report.add_argument("--public", action="store_true", help="use nothing but release/, and the runs' names")

    describe = add_command(
        "describe", "put your own words in a release's card and report", _describe, _show_description
    )
    describe.add_argument("path", metavar="RUN")
    describe.add_argument("--data", metavar="TEXT", help="what the model was trained on")
    describe.add_argument("--purpose", metavar="TEXT", help="what it is for")
    describe.add_argument("--licence", "--license", metavar="TEXT", help="the terms of its use, such as apache-2.0")
    describe.add_argument("--contact", metavar="TEXT", help="whom to ask")


def _report(args: argparse.Namespace) -> Result:
    return api.report(*args.paths, *args.passthrough, out=args.out, public=args.public)


def _describe(args: argparse.Namespace) -> Result:
    return api.describe(args.path, **given_options(args, _PARTS))


def _show_report(result: Result) -> str:
    status = "It holds only what release/ does." if result["public"] else "It is as sensitive as the data."
    names = f" It names the runs: {', '.join(result['names'])}." if result["public"] and result["names"] else ""
    return f"Wrote {result['report']}. {status}{escape_control_characters(names)}"


def _show_description(result: Result) -> str:
    lines = [f"{name.capitalize()}: {result[name] or '(not given)'}" for name in _PARTS]
    lines.append(f"These words are public, and are kept in {result['file']}.")
    if result["card"]:
        lines.append("The model card has them now. A report has them once you write it again.")
    else:
        lines.append("A new report shows them. This release's model card is older, and has no place for them.")
    return "\n".join(lines)
