"""`usertune synthesize`: its flags, and the summary that it prints."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag, given_options
from usertune.commands.phrases import describe_guarantee, describe_ledger, escape_control_characters, risk_lines

_OPTIONS = (
    "count out format shares epsilon delta oversample embedder data temperature top_p top_k repetition_penalty "
    "max_new_tokens seed experiment only_copy"
)
_CHARACTERS_SHOWN = 200


def register(add_command: AddCommand) -> None:
    parser = add_command(
        "synthesize", "write synthetic texts that are safe to share; the same command resumes", _run, _show
    )
    parser.add_argument("path", metavar="RUN", help="a run of task.kind=text, its release, or the --out of `fit`")
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many texts to write")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=("jsonl", "csv", "parquet"), help="default jsonl")
    parser.add_argument("--shares", metavar="A=2,B=1", help="each label's share; default equal, or by the users' votes")

    votes = parser.add_argument_group("the users' noisy votes, which make the texts more like the real ones")
    votes.add_argument("--epsilon", type=float, metavar="E", help="what they cost on top of the run; 0.5 is plenty")
    votes.add_argument("--delta", type=float, metavar="D", help="default a tenth of the run's")
    votes.add_argument("--oversample", type=int, metavar="K", help="texts sampled for each one kept; default 4")
    votes.add_argument("--embedder", metavar="NAME", help="a public BERT-family model; default MiniLM")
    votes.add_argument("--data", metavar="DIR", help="the dataset whose users vote; default the run's")
    votes.add_argument("--only-copy", action="store_true", help="resume a copied job: no other copy will finish")
    add_experiment_flag(parser)

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--temperature", type=float, metavar="T", help="default 1")
    sampling.add_argument("--top-p", type=float, metavar="P", help="default 0.95")
    sampling.add_argument("--top-k", type=int, metavar="K", help="default 0, which is off")
    sampling.add_argument("--repetition-penalty", type=float, metavar="R", help="default 1, which is off")
    sampling.add_argument("--max-new-tokens", type=int, metavar="N", help="default the length that the run trained on")
    sampling.add_argument("--seed", type=int, metavar="S", help="fixes the samples, and never the privacy noise")


def _run(args: argparse.Namespace) -> Result:
    return api.synthesize(args.path, **given_options(args, _OPTIONS.split()))


def _show(result: Result) -> str:
    lines = [*map(_show_row, result["first_rows"]), "", f"Wrote {result['count']:,} texts to {result['data']}."]
    if result["labels"]:
        lines.append("By label: " + ", ".join(f"{label} {count:,}" for label, count in result["labels"].items()) + ".")
    lines += [describe_guarantee(result), *risk_lines(result), *describe_ledger(result)]
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    if result["guarantee"]:
        lines.append(f"Only {result['release']} is safe to publish.")
    lines.append(f"To see how like the real texts they are: usertune report {result['out']}")
    return escape_control_characters("\n".join(lines))


def _show_row(row: Result) -> str:
    text = row.get("text") or " / ".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])
    label = f"[{row['label']}] " if "label" in row else ""
    return f"  {label}{' '.join(text.split())[:_CHARACTERS_SHOWN]}"
