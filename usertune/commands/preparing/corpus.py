"""`decontaminate` and `vocab`: the commands that work on a public corpus."""

import argparse
import os

from usertune.commands import AddCommand, Result, given_options
from usertune.commands.preparing.data import show_dataset

# Each is a flag, the type and the placeholder of its value, and its help.
_DECONTAMINATE_OPTIONS = [
    ("--record", str, "DIR", "where to write, privately, why each document went (default: --out with .private added)"),
    ("--text-field", str, "NAME", "the field that holds the text (default: text)"),
    ("--url-field", str, "NAME", "the field that holds the URL (default: url)"),
    ("--encoding", str, "NAME", "the text encoding of JSON lines and CSV (default: utf-8)"),
    ("--tsv-quotes", str, "HOW", "text or syntax: whether a TSV's quotes are part of the text or enclose fields"),
    ("--validation-share", float, "SHARE", "held out for validation (default: 0.02)"),
    ("--test-share", float, "SHARE", "held out for test (default: 0.02)"),
    ("--max-bad-share", float, "SHARE", "fail above this share of malformed records (default: 0.01)"),
    ("--shard-bytes", int, "N", "the text to put in one shard (default: 64 MiB)"),
]


def register(add_command: AddCommand) -> None:
    summary = "Remove duplicates and the fine-tuning data from a public corpus. Beam options follow `--`."
    decontaminate = add_command("decontaminate", summary, _decontaminate, _show_corpus)
    decontaminate.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="JSON lines, Parquet or TFDS shards; folders; globs"
    )
    decontaminate.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    options = [
        decontaminate.add_argument(
            "--against", metavar="DIR", action="append", help="a prepared dataset; repeat for more"
        ),
        decontaminate.add_argument(
            "--exclude-domain",
            dest="exclude_domains",
            metavar="DOMAIN",
            action="append",
            help="remove this domain and its subdomains; repeat for more",
        ),
        decontaminate.add_argument("--overwrite", action="store_true", help="replace a corpus already in --out"),
    ]
    for flag, kind, metavar, help in _DECONTAMINATE_OPTIONS:
        options.append(decontaminate.add_argument(flag, type=kind, metavar=metavar, help=help))
    decontaminate.set_defaults(keywords=[option.dest for option in options])

    vocab = add_command("vocab", "Fit a WordPiece vocabulary on a public corpus.", _vocab, _show_vocabulary)
    vocab.add_argument("corpus", metavar="CORPUS", help="a folder from `decontaminate` or `prepare table --public`")
    vocab.add_argument("--size", metavar="N", type=int, default=32_000, help="most tokens (default: 32000)")
    vocab.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")


def _decontaminate(args: argparse.Namespace) -> Result:
    from pipelines.decontamination import decontaminate
    from trainer.hardware import allocator

    # A local run passes the whole corpus between its processes several times, in buffers of the same sizes.
    allocator.keep_freed_memory()
    for name, value in (allocator.ENVIRONMENT | {"ARROW_DEFAULT_MEMORY_POOL": "system"}).items():
        os.environ.setdefault(name, value)
    options = given_options(args, args.keywords)
    return decontaminate(args.inputs, args.out, beam_options=args.passthrough, **options)


def _show_corpus(result: Result) -> str:
    from pipelines.dataset.errors import printable

    return f"{show_dataset(result)}\nwhy each document went (keep it private): {printable(result['record'])}"


def _vocab(args: argparse.Namespace) -> Result:
    from pipelines.vocabulary import fit_vocabulary

    return fit_vocabulary(args.corpus, args.out, args.size)


def _show_vocabulary(result: Result) -> str:
    from pipelines.dataset.errors import printable

    lines = [f"{result['path']}: {result['size']:,} tokens, fitted on {result['documents']:,} documents"]
    lines += [f"not covered: {sentence}" for sentence in result["not_covered"]]
    return "\n".join(map(printable, lines))
