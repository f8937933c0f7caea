"""`usertune prepare`, `inspect` and `rebuild`: making and checking a dataset."""

import argparse
import json

from usertune.commands import AddCommand, Result, given_options
from usertune.commands.preparing.source_options import SOURCE_OPTIONS, switch, value

_MALFORMED_SHOWN = 10
_NAMES_SHOWN = 10  # of labels, and of roles
_CHARACTERS_SHOWN = 2000  # of one text or turn
# The options of `prepare` that all sources take.
JOB_OPTIONS = [
    switch("--overwrite", "replace a dataset already in --out"),
    value("--split-by", "RULE", "hold out whole users (user, the default), by date, or within each user (example)"),
    value("--validation-share", "SHARE", "held out for validation (default: 0.05, or 0.02 if public)", float),
    value("--test-share", "SHARE", "held out for test (default: 0.05, or 0.02 if public)", float),
    value("--validation-from", "DATE", "with --split-by date: the first day of validation"),
    value("--test-from", "DATE", "with --split-by date: the first day of test"),
    value("--exclude-users", "FILE", "leave out the users whose ids this file lists, one a line"),
    value(
        "--ledger", "PATH", "record what is spent on these people here, with their other datasets (default: DIR.ledger)"
    ),
    value("--max-bad-share", "SHARE", "fail above this share of malformed records (default: 0.01)", float),
    value("--max-examples-per-user", "N", "keep at most this many of a user's examples (default: 1000000)", int),
    value("--max-bytes-per-user", "N", "keep at most this much of a user's text (default: 256 MiB)", int),
    value("--shard-bytes", "N", "the text to put in one shard (default: 64 MiB)", int),
]


def register(add_command: AddCommand) -> None:
    prepare = add_command("prepare", "Partition raw text by user. Beam options follow `--`.", _prepare, show_dataset)
    prepare.add_argument(
        "source", metavar="SOURCE", help="table, stackexchange, tff, news, email, tfds, grouper or task"
    )
    prepare.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs")
    prepare.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    keywords = [prepare.add_argument(flag, **details).dest for flag, details in JOB_OPTIONS]
    for sources, options in SOURCE_OPTIONS.items():
        group = prepare.add_argument_group(f"for {', '.join(sources)}")
        keywords += [group.add_argument(flag, **details).dest for flag, details in options]
    prepare.set_defaults(keywords=keywords)

    inspect = add_command("inspect", "Check a dataset and describe it.", _inspect, show_dataset)
    inspect.add_argument("dataset", metavar="DIR", help="a folder that `prepare` wrote")
    inspect.add_argument(
        "--show",
        dest="show_examples",
        metavar="N",
        type=int,
        default=0,
        help="also print N stored examples: private text",
    )

    rebuild = add_command(
        "rebuild", "Run a dataset's job again and compare. Beam options follow `--`.", _rebuild, _show_rebuilt
    )
    rebuild.add_argument("dataset", metavar="DIR", help="a dataset, or a folder with only its manifest")
    rebuild.add_argument("--out", metavar="DIR", help="keep the new dataset here (default: compare, then delete it)")
    rebuild.add_argument("--moved", metavar="OLD=NEW", action="append", help="inputs once under OLD are now under NEW")


def _prepare(args: argparse.Namespace) -> Result:
    from pipelines.prepare import prepare

    options = given_options(args, args.keywords)
    return prepare(args.source, args.inputs, args.out, beam_options=args.passthrough, **options)


def _inspect(args: argparse.Namespace) -> Result:
    from pipelines.partitioning.inspection import inspect

    return inspect(args.dataset, show=args.show_examples)


def _rebuild(args: argparse.Namespace) -> Result:
    from pipelines.rebuild import rebuild

    return rebuild(args.dataset, args.out, moved=args.moved or (), beam_options=args.passthrough)


def _show_rebuilt(result: Result) -> str:
    return f"{show_dataset(result)}\nThe rebuilt dataset is identical."


def show_dataset(result: Result) -> str:
    """Returns a dataset's description as text: what was read and dropped, the splits, and any caveats."""
    from pipelines.dataset.errors import printable

    kind_by_level = {
        "user": f"one user is one {result['unit']}",
        "example": "example-level data: it has no users, and the unit of privacy is one example",
        None: "a public corpus",
    }
    lines = [f"{result['path']}: {kind_by_level[result['level']]}", ""]
    lines += [*_record_counts(result), "", *_split_table(result), ""]
    lines += [*_user_sizes(result), *_labels_and_roles(result), *_tool_use(result), *_malformed_rows(result)]
    lines += [f"not covered: {sentence}" for sentence in result["not_covered"]]
    lines.append(f"fingerprint: {result['fingerprint']}")
    lines += _ledger_lines(result)
    for number, example in enumerate(result.get("shown", ()), 1):
        lines += ["", f"example {number}, from {example['split']}", *_example_lines(example)]
    return "\n".join(map(printable, lines))


def _ledger_lines(result: Result) -> list[str]:
    """Returns the ledger's place and, after an erasure, the releases that it does not reach."""
    lines = [f"ledger: {result['ledger']}"] if result["ledger"] else []
    releases = result.get("earlier_releases")
    if releases:
        lines += ["", "Leaving users out changes no earlier model. These were trained on earlier versions of the data:"]
        lines += [f"  {release['date']}  {release['release']}" for release in releases]
    elif releases is not None:
        lines += ["", "Leaving users out changes no earlier model. This ledger lists none, but another ledger may."]
    return lines


def _record_counts(result: Result) -> list[str]:
    counts = {"read": result["read"], "kept": result["kept"]}
    counts |= {f"dropped: {reason}": count for reason, count in result["dropped"].items()}
    return [f"{name:<24}{count:>12,}" for name, count in counts.items()]


def _split_table(result: Result) -> list[str]:
    columns = ["examples", "users"] if result["level"] == "user" else ["examples"]
    lines = [f"{'split':<24}" + "".join(f"{column:>12}" for column in columns)]
    for name, split in (result["splits"] | {"all": result}).items():
        lines.append(f"{name:<24}" + "".join(f"{split[column]:>12,}" for column in columns))
    return lines


def _user_sizes(result: Result) -> list[str]:
    """Returns the lines on how many examples users have, and on those who had more than the limit."""
    lines = []
    quantiles = result["examples_per_user"]
    if result["level"] == "user" and quantiles:
        lines.append("examples per user: " + ", ".join(f"{name} {size:,}" for name, size in quantiles.items()))
    capped = result["capped"]
    if capped:
        examples_cut = capped.get("examples_cut_from_kept_records", 0)
        detail = f", {examples_cut:,} examples cut from kept records" if examples_cut else ""
        lines.append(f"capped: {capped['users']:,} users{detail}")
    return lines


def _labels_and_roles(result: Result) -> list[str]:
    """Returns a line with the commonest labels and one with the commonest roles, where there are any."""
    from pipelines.dataset.errors import quoted

    lines = []
    for field, heading in (("labels", "examples by label"), ("roles", "turns by role")):
        counts = list((result[field] or {}).items())
        if not counts:
            continue
        cells = [f"{quoted(name)} {count:,}" for name, count in counts[:_NAMES_SHOWN]]
        if others := sum(count for _, count in counts[_NAMES_SHOWN:]) + result[f"unlisted_{field}"]:
            cells.append(f"others {others:,}")
        lines.append(f"{heading}: {', '.join(cells)}")
    return lines


def _example_lines(example: Result) -> list[str]:
    """Returns a stored example under headings: what is known of it, and then its text or each of its turns."""
    from pipelines.dataset.errors import quoted

    parts = [(name, example[name]) for name in ("date", "url", "label") if example[name]]
    parts += [(f"field {quoted(name)}", text) for name, text in (example["fields"] or {}).items()]
    parts += [(name, json.dumps(example[name], ensure_ascii=False)) for name in ("tools", "documents") if example[name]]
    if not example["messages"]:
        parts.append(("text", example["text"]))
    for turn in example["messages"] or ():
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        if turn["content"] or not calls:
            parts.append((f"role {quoted(turn['role'])}", turn["content"]))
        for call in calls:
            heading = f"role {quoted(turn['role'])} calls {quoted(call['name'])}"
            parts.append((heading, json.dumps(call["arguments"], ensure_ascii=False)))
    return [line for heading, text in parts for line in _text_under(heading, text)]


def _text_under(heading: str, text: str) -> list[str]:
    """Returns the heading and the start of the text. A bar opens each line, so that no text can pose as a heading."""
    lines = [f"  {heading}", *(f"  | {line}" for line in text[:_CHARACTERS_SHOWN].split("\n"))]
    if len(text) > _CHARACTERS_SHOWN:
        lines.append(f"  and {len(text) - _CHARACTERS_SHOWN:,} more characters, which --json gives")
    return lines


def _tool_use(result: Result) -> list[str]:
    calls, with_tools = result["tool_calls"], result["examples_with_tools"]
    if not calls and not with_tools:
        return []
    return [f"tool calls kept: {calls:,}; examples with tool definitions: {with_tools:,}"]


def _malformed_rows(result: Result) -> list[str]:
    rows = result["malformed"]
    lines = [f"malformed: {row['file']}, line {row['line']}: {row['problem']}" for row in rows[:_MALFORMED_SHOWN]]
    if len(rows) > _MALFORMED_SHOWN:
        lines.append(f"malformed: `usertune inspect --json` lists {len(rows):,} of them")
    return lines
