"""audit, sweep and report."""

import argparse

from usertune import api
from usertune.commands import Add, Result
from usertune.commands.training import guarantee_of, inert

_AUDIT_COUNTS = {
    "users": "inference: users on each side; default 200",
    "examples-per-user": "inference: default at most 4",
    "canaries": "canaries: default 1,000",
    "guesses": "canaries: default a tenth of them, or what it takes to test ε",
    "candidates": "extraction: secrets of the same form to rank among; default 256",
    "repeats": "extraction: how often a planted user writes their secret; default 100",
    "seed": "fixes the audit's own randomness",
}


def register(add: Add) -> None:
    audit = add("audit", "attack a finished run: user inference, canaries and extraction", _audit, _show_audit)
    audit.add_argument("path", metavar="RUN")
    audit.add_argument("overrides", nargs="*", metavar="execution.key=value")
    audit.add_argument("--attacks", type=lambda names: names.split(","), help="some of inference,canaries,extraction")
    audit.add_argument("--outsiders", metavar="DIR", help="inference: other users than the held-out ones")
    audit.add_argument("--canary-kind", choices=("gradient", "text"), help="default gradient, the stronger")
    audit.add_argument(
        "--secrets", metavar="FILE", help="extraction: lines such as `My code is {4815}`; else it plants"
    )
    for name, text in _AUDIT_COUNTS.items():
        audit.add_argument(f"--{name}", type=int, metavar="N", help=text)

    sweep = add("sweep", "train a grid of settings at equal compute; the same command resumes", _sweep, _show_sweep)
    sweep.add_argument("config", help="a YAML file, such as configs/sweep.yaml")
    sweep.add_argument("overrides", nargs="*", metavar="key=value", help="such as 'sweep.epsilons=[1, 4]'")
    sweep.add_argument("--out", required=True, metavar="SWEEP", help="the sweep's folder")
    sweep.add_argument("--dry-run", action="store_true", help="count the runs, and read no data")

    report = add("report", "write one HTML page about some runs or a sweep", _report, _show_report)
    report.add_argument("paths", nargs="+", metavar="RUN|SWEEP")
    report.add_argument("--out", metavar="FILE", help="default private/report.html, or report.html with --public")
    report.add_argument("--public", action="store_true", help="use nothing but release/")


def _audit(args: argparse.Namespace) -> Result:
    names = ("attacks", "outsiders", "canary_kind", "secrets", *(name.replace("-", "_") for name in _AUDIT_COUNTS))
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    return api.audit(args.path, *args.overrides, *args.passthrough, **options)


def _sweep(args: argparse.Namespace) -> Result:
    return api.sweep(args.config, *args.overrides, *args.passthrough, out=args.out, dry_run=args.dry_run)


def _report(args: argparse.Namespace) -> Result:
    return api.report(*args.paths, *args.passthrough, out=args.out, public=args.public)


def _show_audit(result: Result) -> str:
    shows = {"inference": _inference, "canaries": _canaries, "extraction": _extraction}
    lines = [show(result[name]) for name, show in shows.items() if result[name]]
    lines += [f"Skipped {name}. {reason}" for name, reason in result["skipped"].items()]
    return "\n".join([*lines, "An attack that fails proves nothing. Keep these results as private as the data."])


def _inference(result: Result) -> str:
    low, high = result["auroc_interval"]
    return (
        f"User inference, on {result['members']:,} users inside and {result['outsiders']:,} outside: AUROC "
        f"{result['auroc']:.3f} (95%: {low:.3f} to {high:.3f}; chance is 0.5). At 1% false positives it finds "
        f"{result['tpr_at_1_percent_fpr']:.1%}."
    )


def _canaries(result: Result) -> str:
    from accounting import round_up

    found = (
        f"Canaries: {result['right']:,} of {result['guesses']:,} guesses were right, so ε ≥ "
        f"{result['epsilon_lower_bound']:.2f} at 95%. This audit can show at most {result['ceiling']:.2f}."
    )
    if (claimed := result["epsilon_claimed"]) is None:
        return f"{found} The run claims no bound."
    verdict = "Not refuted." if result["ceiling"] > claimed else "That is more than so few guesses could refute."
    verdict = "THAT IS REFUTED: do not release this model." if result["refuted"] else verdict
    void = "" if result["guarantee"] else " Either way, the run has no guarantee."
    return f"{found} This training alone is accounted at ε ≤ {round_up(claimed):g}. {verdict}{void}"


def _extraction(result: Result) -> str:
    where = f"planted {result['repeats']:,} times each in a second training" if result["planted"] else "in the release"
    lines = [f"Extraction, of secrets {where}: {result['extracted']} of {len(result['secrets'])} came out."]
    for one in result["secrets"]:
        lines.append(
            f"  {one['prompt']}{{{one['secret']}}}: rank {one['rank']:g} of {one['candidates']:,}, exposure "
            f"{one['exposure']:.1f} bits ({one['base_exposure']:.1f} before). The model writes {one['completion']!r}."
        )
    return inert("\n".join(lines))


def _show_sweep(result: Result) -> str:
    if "chosen" not in result:
        return (
            f"{result['runs']:,} runs of {len(result['settings']):,} settings, with at most "
            f"{result['most_tokens']:.2g} tokens in all. Nothing was read or trained."
        )

    from accounting import round_up

    def row(one: Result) -> str:
        epsilon = f"{round_up(one['epsilon']):g}" if one["guarantee"] else "∞"
        numbers = (
            f"{one[key]:g}" if one[key] else "" for key in ("budget", "group_size", "learning_rate", "clip_norm")
        )
        spread = "" if one["test_deviation"] is None else f" ± {one['test_deviation']:.4f}"
        return "".join(f"{cell:<9}" for cell in (one["method"], epsilon, *numbers)) + f"{one['test_loss']:.4f}{spread}"

    spent, privately = result["spent"], result["spent_by_private_runs"]
    lines = [
        "The best setting on the validation split, and its loss on the test split:",
        "".join(f"{title:<9}" for title in ("method", "ε", "budget", "G", "rate", "clip")) + "loss",
        f"{'starting model':<54}{result['base_loss']['test']:.4f}",
        *map(row, result["chosen"]),
        *(f"Failed: {name}. {inert(error)}" for name, error in result["failed"].items()),
        f"All {result['runs']:,} runs together: {guarantee_of(spent)}",
        *(
            [f"The private runs together: {guarantee_of(privately)}"]
            if privately["guarantee"] > spent["guarantee"]
            else []
        ),
        *(f"AN AUDIT REFUTES the guarantee of {name}." for name in result["refuted"]),
        result["not_covered"],
        f"The table is {result['table']}. For charts: usertune report {result['sweep']}",
    ]
    return "\n".join(lines)


def _show_report(result: Result) -> str:
    status = "It holds only what release/ does." if result["public"] else "It is as sensitive as the data."
    return f"Wrote {result['report']}. {status}"
