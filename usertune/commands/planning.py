"""`usertune plan`: its flags, and the comparison of ELS and ULS that it prints."""

import argparse
import re

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag
from usertune.commands.phrases import risk_lines

# The flags that `api.plan` takes as keywords.
_OPTIONS = (
    "epsilon delta steps budget config out overwrite method share sample_users again uncharged proxy users examples "
    "median_examples minutes gradients risk false_accusations experiment"
)
_PHRASE_BY_READING = {
    "private": "a private survey",
    "uncharged": "an uncharged read",
    "proxy": "a public proxy",
    "counts": "the counts given",
}


def register(add_command: AddCommand) -> None:
    parser = add_command("plan", "choose the settings for an ε and some compute, and write the config", _plan, _show)
    parser.add_argument("words", nargs="*", metavar="[DATASET] key=value", help="the dataset, and config overrides")
    parser.add_argument("--epsilon", type=float, metavar="E", help="for planning and training together")
    parser.add_argument("--risk", metavar="R", help="in place of ε: the most users that an attack may detect, as 5%%")
    parser.add_argument("--false-accusations", metavar="RATE", help="what the attack in --risk may make; default 1%%")
    parser.add_argument("--delta", type=float, metavar="D", help="default 1e-6, or users^-1.1 without a private survey")
    parser.add_argument("--minutes", type=float, metavar="M", help="plan the whole run, to take about this long")
    parser.add_argument("--gradients", type=int, metavar="N", help="plan the whole run, to train on this many examples")
    parser.add_argument("--steps", type=int, metavar="T", help="with --budget: choose only the method and its sizes")
    parser.add_argument("--budget", type=int, metavar="N", help="the most example gradients in a step")
    parser.add_argument("--config", metavar="FILE", help="the model and optimizer; default distilgpt2 with LoRA")
    parser.add_argument("--out", default="plan.yaml", metavar="FILE", help="default plan.yaml")
    parser.add_argument("--overwrite", action="store_true", help="replace a config that was edited")
    parser.add_argument("--method", choices=("els", "uls"), help="write this one, whichever is recommended")
    add_experiment_flag(parser)

    survey = parser.add_argument_group("with --steps and --budget: the survey, which is private by default")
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
    begins_with_dataset = words and not re.match(r"[a-z_.0-9]+=", words[0])
    data = words.pop(0) if begins_with_dataset else None
    return api.plan(data, *words, **{name: getattr(args, name) for name in _OPTIONS.split()})


def _show(result: Result) -> str:
    from accounting import round_up

    is_whole_run = "settings" in result
    lines = _describe_whole_run(result) if is_whole_run else _describe_facts(result)
    lines.append(
        f"ε = {result['epsilon']:g} at δ = {round_up(result['delta']):g}. "
        f"Planning has spent {round_up(result['planning_epsilon']):g}."
    )
    lines += [*risk_lines(result), *_describe_target(result)]
    if not is_whole_run:
        lines += ["", *_comparison_table(result), ""]
        lines.append(f"Recommended: {result['recommended'].upper()}. {result['reason']}")
        lines += _describe_what_ifs(result)
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    lines.append(f"Wrote the {result['method'].upper()} config: usertune train {result['config']} --out RUN")
    return "\n".join(lines)


def _describe_target(result: Result) -> list[str]:
    """Returns the line on the target risk, if there was one."""
    from trainer.privacy.risk import as_percent

    if not (target := result["target"]):
        return []
    return [
        f"The target was {as_percent(target['risk'])} at {as_percent(target['false_accusations'])} false accusations, "
        f"with ε at most {target['max_epsilon']:g}."
    ]


def _describe_whole_run(result: Result) -> list[str]:
    """Returns the lines on what the recipe chose."""
    lines = [
        f"For about {result['users']:,} {result['level']}s: {result['gradients']:,} gradients, in about "
        f"{result['estimated_minutes']:.1f} minutes with scoring."
    ]
    for section in ("model", "tuning", "privacy", "training"):
        values = {
            key: value
            for key, value in result["settings"].get(section, {}).items()
            if key not in ("planning", "target")
        }
        lines.append(f"  {section:<10}" + ", ".join(f"{key} {value}" for key, value in values.items()))
    return lines


def _describe_facts(result: Result) -> list[str]:
    """Returns the lines on what the planner learnt about the data, and from where."""
    facts = result["facts"]
    if result["level"] == "example":
        counted = "examples, each protected alone. That is not a guarantee for users."
    else:
        counted = f"users, with a median of {facts['median_examples']:,} examples."
    lines = [f"From {_PHRASE_BY_READING[result['reading']]}: {facts['users']:,} {counted}"]
    if result["reading"] != "counts":
        norms = ", ".join(f"{group_size}: {norm:.3g}" for group_size, norm in facts["norms"].items())
        lines.append(f"Gradient norm by group size: {norms}.")
    return lines


def _comparison_table(result: Result) -> list[str]:
    els_cells = _table_column(result["els"])
    uls_cells = _table_column(result["uls"])
    rows = [("", "ELS", "ULS"), *((title, els_cells[title], uls_cells[title]) for title in els_cells)]
    return [f"{title:<24}{els:>12}{uls:>12}" for title, els, uls in rows]


def _table_column(choice: Result) -> dict[str, str]:
    """Returns one method's cells, by the title of their row."""
    from accounting import round_up

    return {
        "group size G": f"{choice['group_size']:,}",
        "batch or cohort": f"{_units_per_step(choice):,}",
        "sampling rate": f"{choice['rate']:.3g}",
        "noise multiplier σ": f"{choice['noise_multiplier']:g}",
        "clip norm": f"{choice['clip_norm']:.3g}",
        "expected noise": f"{choice['expected_noise']:.3g}",
        "training's ε": f"{round_up(choice['training_epsilon']):g}",
    }


def _describe_what_ifs(result: Result) -> list[str]:
    """Returns a line each on what the planner would choose with more users, and with more compute."""
    present_noise = result[result["recommended"]]["expected_noise"]
    lines = []
    for name, comparison in result["what_if"].items():
        condition = name.replace("_", " ").replace("user", result["level"])
        best = comparison[comparison["recommended"]]
        lines.append(
            f"With {condition}: {comparison['recommended'].upper()}, G = {best['group_size']}, "
            f"{_units_per_step(best):,} a step, and {best['expected_noise'] / present_noise:.0%} of the noise."
        )
    return lines


def _units_per_step(choice: Result) -> int:
    return choice["batch_size"] if "batch_size" in choice else choice["cohort_size"]
