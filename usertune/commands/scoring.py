"""`usertune evaluate`, `score`, `personalize` and `generate`: the commands that use a finished run."""

import argparse
from collections.abc import Callable, Iterable

from usertune import api
from usertune.commands import AddCommand, Result, RunCommand, given_options
from usertune.commands.phrases import escape_control_characters
from usertune.reports import quality_tables

_NOT_PRIVATE = "Scores are outside the guarantee: keep them as private as the data."
_METRIC_TITLES = {
    "accuracy": "accuracy",
    "bleu": "BLEU",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeLsum": "ROUGE-L",
}
# The rows of `evaluate`'s table: each score's title and decimals.
_SCORE_ROWS = {
    "accuracy": ("accuracy, %", 1),
    "user_mean_accuracy": ("accuracy, mean over users", 1),
    "macro_f1": ("macro-F1", 1),
    "loss": ("loss", 4),
    "user_mean_loss": ("loss, mean over users", 4),
    "perplexity": ("perplexity", 2),
}
# A result has each score twice, and the prefix of the field says whose it is.
_MODEL_BY_PREFIX = {"base_": "starting model", "": "release"}


def register(add_command: AddCommand) -> None:
    evaluate = add_command(
        "evaluate", "say whether a run improved on its starting model", _command_for(api.evaluate), show_evaluation
    )
    score = add_command(
        "score", "find the accuracy, or BLEU and ROUGE, of a run and its start", _command_for(api.score), _show_scores
    )
    personalize = add_command(
        "personalize",
        "tune a run on half of each held-out user's examples",
        _command_for(api.personalize),
        _show_personalization,
    )
    for parser in (evaluate, score, personalize):
        parser.add_argument("path", metavar="RUN")
        parser.add_argument("--split", choices=("train", "validation", "test"), help="default validation")
        parser.add_argument("--data", metavar="DIR", help="another dataset than the run's own")
    for parser in (evaluate, score):
        parser.add_argument("--max-examples", type=int, metavar="N", help="default 2,000; 0 scores them all")
    evaluate.add_argument("--embedder", metavar="NAME", help="for synthetic data; default the job's own, or MiniLM")
    evaluate.epilog = "RUN may be the --out of `synthesize`. The defaults are then the test split, and 1,000 texts."
    score.add_argument("--max-new-tokens", type=int, metavar="N", help="default 96")
    personalize.add_argument("--users", type=int, metavar="N", help="default 100; 0 takes them all")
    personalize.add_argument("--examples-per-user", type=int, metavar="N", help="in both halves; default at most 32")
    personalize.add_argument("--steps", type=int, metavar="N", help="of Adam, each on the whole half; default 4")
    personalize.add_argument("--tuning", choices=("lora", "full"), help="default lora")
    personalize.add_argument("--learning-rate", type=float, metavar="RATE", help="default 2e-3, or 2e-5 for full")

    generate = add_command("generate", "continue, answer or classify prompts", _command_for(api.generate), _show_texts)
    generate.add_argument("path", metavar="RUN", help="a run, a release or a hub name")
    generate.add_argument("--prompt")
    generate.add_argument(
        "--prompts", metavar="FILE", help='one on each line, or a .jsonl file of {"prompt": ...}; skips blank lines'
    )
    generate.add_argument("--label", help="for a model that was trained to write to a label")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="default 64")
    generate.add_argument("--temperature", type=float, help="default 0: the likeliest tokens")
    generate.add_argument(
        "--top-p", type=float, metavar="P", help="sample among the likeliest tokens that add up to P; default 1: all"
    )
    generate.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens; default 0: all")
    generate.add_argument(
        "--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens seen so far; default 1"
    )
    generate.add_argument("--samples", type=int, metavar="N", help="for each prompt; default 1")
    generate.add_argument("--seed", type=int)
    generate.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="take the prompt as a user's turn; default as trained"
    )
    for parser in (score, generate):
        parser.add_argument("--beams", type=int, metavar="N", help="default 1: greedy")


def _command_for(function: Callable[..., Result]) -> RunCommand:
    """Returns a command that calls an API function, with each flag that was given as the keyword of the same name."""

    def run(args: argparse.Namespace) -> Result:
        flags = vars(args).keys() - {"path", "json", "run", "show", "passthrough"}
        return function(args.path, **given_options(args, flags))

    return run


def _metric_cells(result: Result, prefix: str) -> str:
    """Returns those of one model's metrics that the result has."""
    present = {name: title for name, title in _METRIC_TITLES.items() if name in result}
    return "".join(f"  {title} {result[prefix + name]:.1f}" for name, title in present.items())


def show_evaluation(result: Result) -> str:
    """Returns the scores as a table, and the verdict."""
    if result.get("kind") == "synthetic":
        return escape_control_characters(f"{quality_tables.as_text(result)}\n{_NOT_PRIVATE}")
    is_classifier = "accuracy" in result
    tokens = "" if is_classifier else f" ({result['tokens']:,} tokens)"
    lines = [
        f"On {result['examples']:,} of {result['examples_in_split']:,} {result['split']} examples{tokens}, by "
        f"{result['users']:,} users. ± is the standard error over users.",
        f"  {'':<26}" + "".join(f"{model:>20}" for model in _MODEL_BY_PREFIX.values()),
    ]
    for name, (title, decimals) in _SCORE_ROWS.items():
        if name in result and not (is_classifier and name == "perplexity"):
            cells = [_with_error(result, prefix + name, decimals) for prefix in _MODEL_BY_PREFIX]
            lines.append(f"  {title:<26}" + "".join(f"{cell:>20}" for cell in cells))
    if is_classifier:
        lines += ["", *_confusion_table(result)]
    else:
        lines.append(f"  {'gain in loss':<26}{_with_error(result, 'loss_gain', 4):>40}")
    lines += ["", f"Verdict: {result['verdict'].replace('_', ' ')}. {result['reason']}", result["advice"]]
    return escape_control_characters("\n".join([*lines, _NOT_PRIVATE]))


def _with_error(result: Result, name: str, decimals: int) -> str:
    error = result["standard_errors"][name]
    return f"{result[name]:.{decimals}f}" + ("" if error is None else f" ± {error:.{decimals}f}")


def _confusion_table(result: Result) -> list[str]:
    """Returns a row for each true label, with how often the release gave each label, and the label's recall."""
    labels = result["labels"]
    width = max(8, *map(len, labels)) + 2
    lines = [f"  {'true label':<{width + 2}}" + "".join(f"{title:>{width}}" for title in [*labels, "recall"])]
    for label, counts in zip(labels, result["confusion"], strict=True):
        recall = result["recall"][label]
        cells = [*(f"{count:,}" for count in counts), "" if recall is None else f"{recall:.0f}%"]
        lines.append(f"  {label:<{width + 2}}" + "".join(f"{cell:>{width}}" for cell in cells))
    return lines


def _show_scores(result: Result) -> str:
    lines = [f"On {result['inputs']:,} of {result['inputs_in_split']:,} {result['split']} inputs:"]
    lines += [f"  {model:<14}{_metric_cells(result, prefix)}" for prefix, model in _MODEL_BY_PREFIX.items()]
    return "\n".join([*lines, f"The predictions are in {result['predictions']}.", _NOT_PRIVATE])


def _show_personalization(result: Result) -> str:
    column_titles = {"mean": "mean", "deviation": "deviation", "p10": "10%", "median": "median", "p90": "90%"}
    lines = [
        f"The loss of {result['users']:,} of the {result['eligible_users']:,} {result['split']} users who have "
        "two examples or more:",
        _table_row("", column_titles.values()),
    ]
    for row in ("before", "after", "change"):
        values = [result[row][column] for column in column_titles]
        lines.append(_table_row(row, ["" if value is None else f"{value:.4f}" for value in values]))
    lines.append(f"It fell for {result['share_improved']:.0%} of them. {_NOT_PRIVATE}")
    return "\n".join(lines)


def _table_row(title: str, cells: Iterable[str]) -> str:
    return f"  {title:<8}" + "".join(f"{cell:>11}" for cell in cells)


def _show_texts(result: Result) -> str:
    """Returns the texts with a rule between them. If there are several prompts, each stands above its texts."""
    texts_by_prompt: list[list[str]] = [[] for _ in result["prompts"]]
    for index, text in zip(result["prompt_indices"], result["texts"], strict=True):
        texts_by_prompt[index].append(text)
    blocks = ["\n---\n".join(texts) for texts in texts_by_prompt]
    if len(blocks) > 1:
        titled = enumerate(zip(result["prompts"], blocks, strict=True), start=1)
        blocks = [f"=== Prompt {number}: {' '.join(prompt.split())}\n{block}" for number, (prompt, block) in titled]
    return escape_control_characters("\n\n".join(blocks))
