"""`usertune report` and `describe`: the page about runs, a sweep or synthetic data, and the owner's own words."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, given_options
from usertune.commands.phrases import escape_control_characters

_PARTS = ("data", "purpose", "licence", "contact")


def register(add_command: AddCommand) -> None:
    report = add_command("report", "write one HTML page about runs, a sweep or synthetic data", _report, _show_report)
    report.add_argument("paths", nargs="+", metavar="RUN|SWEEP|SYNTHETIC")
    report.add_argument("--out", metavar="FILE", help="default private/report.html, or report.html with --public")
    report.add_argument("--public", action="store_true", help="use nothing but release/, and the runs' names")
    scoring = report.add_argument_group("the private scores of synthetic data")
    scoring.add_argument("--data", metavar="DIR", help="the real dataset, if it is not where the run left it")
    scoring.add_argument("--max-examples", type=int, metavar="N", help="texts of each source; default 1,000")
    scoring.add_argument("--embedder", metavar="NAME", help="a BERT-family model; default the job's own, or MiniLM")

    describe = add_command(
        "describe", "put your own words in a release's card and report", _describe, _show_description
    )
    describe.add_argument("path", metavar="RUN")
    describe.add_argument("--data", metavar="TEXT", help="what the model was trained on")
    describe.add_argument("--purpose", metavar="TEXT", help="what it is for")
    describe.add_argument("--licence", "--license", metavar="TEXT", help="the terms of its use, such as apache-2.0")
    describe.add_argument("--contact", metavar="TEXT", help="whom to ask")


def _report(args: argparse.Namespace) -> Result:
    scoring = given_options(args, ("data", "max_examples", "embedder"))
    return api.report(*args.paths, *args.passthrough, out=args.out, public=args.public, **scoring)


def _describe(args: argparse.Namespace) -> Result:
    return api.describe(args.path, **given_options(args, _PARTS))


def _show_report(result: Result) -> str:
    status = "It holds only what release/ does." if result["public"] else "It is as sensitive as the data."
    names = f" It names the runs: {', '.join(result['names'])}." if result["public"] and result["names"] else ""
    scores = result.get("scores")
    verdict = [scores["headline"], *(f"Warning: {warning}" for warning in scores["warnings"])] if scores else []
    return escape_control_characters("\n".join([*verdict, f"Wrote {result['report']}. {status}{names}"]))


def _show_description(result: Result) -> str:
    lines = [f"{name.capitalize()}: {result[name] or '(not given)'}" for name in _PARTS]
    lines.append(f"These words are public, and are kept in {result['file']}.")
    if result["card"]:
        lines.append("The model card has them now. A report has them once you write it again.")
    else:
        lines.append("A new report shows them. This release's model card is older, and has no place for them.")
    return "\n".join(lines)
