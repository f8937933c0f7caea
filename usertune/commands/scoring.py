"""evaluate, score, personalize and generate."""

import argparse
from collections.abc import Callable

from usertune import api
from usertune.commands import Add, Result, Run
from usertune.commands.training import inert

_NOT_PRIVATE = "Scores are outside the guarantee: keep them as private as the data."
_METRICS = {"accuracy": "accuracy", "bleu": "BLEU", "rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeLsum": "ROUGE-L"}
_MODELS = {"base_": "starting model", "": "release"}


def register(add: Add) -> None:
    evaluate = add(
        "evaluate", "find the held-out loss of a run and its starting model", _call(api.evaluate), _show_loss
    )
    score = add("score", "find the accuracy, or BLEU and ROUGE, of a run and its start", _call(api.score), _show_scores)
    personalize = add(
        "personalize", "tune a run on half of each held-out user's examples", _call(api.personalize), _show_users
    )
    for parser in (evaluate, score, personalize):
        parser.add_argument("path", metavar="RUN")
        parser.add_argument("--split", choices=("train", "validation", "test"), help="default validation")
        parser.add_argument("--data", metavar="DIR", help="another dataset than the run's own")
    for parser in (evaluate, score):
        parser.add_argument("--max-examples", type=int, metavar="N", help="default 2,000; 0 scores them all")
    score.add_argument("--max-new-tokens", type=int, metavar="N", help="default 96")
    personalize.add_argument("--users", type=int, metavar="N", help="default 100; 0 takes them all")
    personalize.add_argument("--examples-per-user", type=int, metavar="N", help="in both halves; default at most 32")
    personalize.add_argument("--steps", type=int, metavar="N", help="of Adam, each on the whole half; default 4")
    personalize.add_argument("--tuning", choices=("lora", "full"), help="default lora")
    personalize.add_argument("--learning-rate", type=float, metavar="RATE", help="default 2e-3, or 2e-5 for full")

    generate = add("generate", "continue, answer or classify a prompt", _call(api.generate), _show_texts)
    generate.add_argument("path", metavar="RUN", help="a run, a release or a hub name")
    generate.add_argument("--prompt")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="default 64")
    generate.add_argument("--temperature", type=float, help="default 0: the likeliest tokens")
    generate.add_argument("--samples", type=int, metavar="N")
    generate.add_argument("--seed", type=int)
    generate.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="take the prompt as a user's turn; default as trained"
    )
    for parser in (score, generate):
        parser.add_argument("--beams", type=int, metavar="N", help="default 1: greedy")


def _call(function: Callable[..., Result]) -> Run:
    """Each flag is a keyword of the function, which holds the defaults."""

    def run(args: argparse.Namespace) -> Result:
        common = ("path", "json", "run", "show", "passthrough")
        options = {name: value for name, value in vars(args).items() if name not in common and value is not None}
        return function(args.path, **options)

    return run


def _metrics(result: Result, prefix: str) -> str:
    return "".join(f"  {title} {result[prefix + name]:.1f}" for name, title in _METRICS.items() if name in result)


def _show_loss(result: Result) -> str:
    counts = f"{result['examples']:,} of {result['examples_in_split']:,} {result['split']} examples"
    if "accuracy" in result:
        head, more = f"On {counts}:", {prefix: _metrics(result, prefix) for prefix in _MODELS}
    else:
        head = f"On {counts} ({result['tokens']:,} tokens):"
        more = {prefix: f"  perplexity {result[prefix + 'perplexity']:.2f}" for prefix in _MODELS}
    lines = (f"  {name:<14}  loss {result[prefix + 'loss']:.4f}{more[prefix]}" for prefix, name in _MODELS.items())
    return "\n".join([head, *lines, _NOT_PRIVATE])


def _show_scores(result: Result) -> str:
    head = f"On {result['inputs']:,} of {result['inputs_in_split']:,} {result['split']} inputs:"
    lines = (f"  {name:<14}{_metrics(result, prefix)}" for prefix, name in _MODELS.items())
    return "\n".join([head, *lines, f"The predictions are in {result['predictions']}.", _NOT_PRIVATE])


def _show_users(result: Result) -> str:
    columns = {"mean": "mean", "deviation": "deviation", "p10": "10%", "median": "median", "p90": "90%"}

    def row(name: str) -> str:
        cells = (result[name][column] for column in columns)
        return f"  {name:<8}" + "".join(f"{'':>11}" if cell is None else f"{cell:>11.4f}" for cell in cells)

    return "\n".join(
        [
            f"The loss of {result['users']:,} of the {result['eligible_users']:,} {result['split']} users who have "
            "two examples or more:",
            " " * 10 + "".join(f"{title:>11}" for title in columns.values()),
            *map(row, ("before", "after", "change")),
            f"It fell for {result['share_improved']:.0%} of them. {_NOT_PRIVATE}",
        ]
    )


def _show_texts(result: Result) -> str:
    return "\n---\n".join(map(inert, result["texts"]))
