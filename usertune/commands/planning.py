"""`usertune plan`."""

import argparse
import re

from usertune import api
from usertune.commands import Add, Result

_OPTIONS = (
    "epsilon delta steps budget config out overwrite method share sample_users again uncharged proxy users examples "
    "median_examples"
)
_READINGS = {
    "private": "a private survey",
    "uncharged": "an uncharged read",
    "proxy": "a public proxy",
    "counts": "the counts given",
}


def register(add: Add) -> None:
    parser = add("plan", "choose ELS or ULS and their sizes for a budget, and write the config", _plan, _show)
    parser.add_argument("words", nargs="*", metavar="[DATASET] key=value", help="the dataset, and config overrides")
    parser.add_argument("--epsilon", type=float, required=True, metavar="E", help="for planning and training together")
    parser.add_argument("--delta", type=float, metavar="D", help="default 1e-6, or users^-1.1 without a private survey")
    parser.add_argument("--steps", type=int, required=True, metavar="T")
    parser.add_argument("--budget", type=int, required=True, metavar="N", help="the most example gradients in a step")
    parser.add_argument("--config", metavar="FILE", help="the model and optimizer; default distilgpt2 with LoRA")
    parser.add_argument("--out", default="plan.yaml", metavar="FILE", help="default plan.yaml")
    parser.add_argument("--overwrite", action="store_true", help="replace a config that was edited")
    parser.add_argument("--method", choices=("els", "uls"), help="write this one, whichever is recommended")

    survey = parser.add_argument_group("the survey, which is private by default")
    survey.add_argument("--share", type=float, default=0.1, metavar="S", help="of ε that it costs; default 0.1")
    survey.add_argument("--sample-users", type=int, default=128, metavar="N", help="whose gradients it takes")
    survey.add_argument("--again", action="store_true", help="take a new one, and add its cost")
    survey.add_argument("--uncharged", action="store_true", help="read the data for free, and disclose that")
    survey.add_argument("--proxy", metavar="DIR", help="survey this public dataset of users instead; needs --users")

    counts = parser.add_argument_group("counts, in place of reading the dataset")
    counts.add_argument("--users", type=int, metavar="N", help="training users")
    counts.add_argument("--examples", type=int, metavar="N", help="training examples")
    counts.add_argument("--median-examples", type=int, metavar="N", help="of one user; default the mean")


def _plan(args: argparse.Namespace) -> Result:
    words = [*args.words, *args.passthrough]
    data = words.pop(0) if words and not re.match(r"[a-z_.]+=", words[0]) else None
    return api.plan(data, *words, **{name: getattr(args, name) for name in _OPTIONS.split()})


def _show(result: Result) -> str:
    from accounting import round_up

    facts, cost = result["facts"], result["planning_epsilon"]
    norms = ", ".join(f"{size}: {norm:.3g}" for size, norm in facts["norms"].items())
    lines = [
        f"From {_READINGS[result['reading']]}: {facts['users']:,} "
        + (
            "examples, each protected alone. That is not a guarantee for users."
            if result["level"] == "example"
            else f"users, with a median of {facts['median_examples']:,} examples."
        ),
        *([] if result["reading"] == "counts" else [f"Gradient norm by group size: {norms}."]),
        f"ε = {result['epsilon']:g} at δ = {round_up(result['delta']):g}. Planning has spent {round_up(cost):g}.",
        "",
        f"{'':<24}{'ELS':>12}{'ULS':>12}",
        *(f"{title:<24}{els:>12}{uls:>12}" for (title, els), (_, uls) in zip(*_columns(result), strict=True)),
        "",
        f"Recommended: {result['recommended'].upper()}. {result['reason']}",
    ]
    noise = result[result["recommended"]]["expected_noise"]
    for name, other in result["what_if"].items():
        best = other[other["recommended"]]
        lines.append(
            f"With {name.replace('_', ' ').replace('user', result['level'])}: {other['recommended'].upper()}, "
            f"G = {best['group_size']}, {_size(best):,} a step, and {best['expected_noise'] / noise:.0%} of the noise."
        )
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join(
        [*lines, f"Wrote the {result['method'].upper()} config: usertune train {result['config']} --out RUN"]
    )


def _size(choice: Result) -> int:
    return choice.get("batch_size") or choice["cohort_size"]


def _columns(result: Result) -> list[list[tuple[str, str]]]:
    from accounting import round_up

    return [
        [
            ("group size G", f"{choice['group_size']:,}"),
            ("batch or cohort", f"{_size(choice):,}"),
            ("sampling rate", f"{choice['rate']:.3g}"),
            ("noise multiplier σ", f"{choice['noise_multiplier']:g}"),
            ("clip norm", f"{choice['clip_norm']:.3g}"),
            ("expected noise", f"{choice['expected_noise']:.3g}"),
            ("training's ε", f"{round_up(choice['training_epsilon']):g}"),
        ]
        for choice in (result["els"], result["uls"])
    ]
