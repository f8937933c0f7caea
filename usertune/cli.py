"""The `usertune` command: results on stdout, progress on stderr, and exit 2 for bad input."""

import argparse
import json
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from trainer.version import installed_version
from usertune import terminal
from usertune.commands import (
    RunCommand,
    ShowResult,
    accounting,
    audit,
    demo,
    fitting,
    ledger,
    planning,
    reports,
    scaling,
    scoring,
    sweeps,
    synthesis,
    training,
)
from usertune.commands.phrases import escape_control_characters
from usertune.commands.preparing import corpus, data, fetch
from usertune.commands.preparing.source_options import StoreOnce

# The exit codes other than 0.
REFUTED = 1
BAD_INPUT = 2
INTERRUPTED = 130

_INTRODUCTION = """\
Fine-tune language models with user-level differential privacy.

To see it work on generated data:  usertune demo
To go from your table to a model:  usertune fit chats.csv --user-field customer --text-field message \\
                                       --epsilon 8 --minutes 20 --out runs/chats"""
# The modules whose commands --help lists under each title.
_MODULES_BY_GROUP = {
    "Start here": (fitting, demo),
    "Prepare data": (data, corpus, fetch),
    "Choose a budget": (planning, accounting),
    "Train": (training, sweeps, scaling),
    "Use a model": (scoring, synthesis),
    "Pass a review": (reports, ledger, audit),
}


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message}. See `{self.prog} --help`.\n")

    def print_help(self, file: object = None) -> None:
        if not terminal.print_result(self.format_help().rstrip("\n")):
            self.exit(BAD_INPUT)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    """Returns the parser of `usertune` itself, and that of each command by its name."""
    root = _Parser(prog="usertune", description=_INTRODUCTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    root.add_argument("--version", action="version", version=f"usertune {installed_version() or 'from a checkout'}")
    commands = root.add_subparsers(metavar="COMMAND", required=True, help="one of those below")

    def add_command(name: str, summary: str, run: RunCommand, show: ShowResult) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, description=summary, allow_abbrev=False)
        if name == "prepare":
            parser.register("action", None, StoreOnce)  # the default for all its flags, --out included
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.set_defaults(run=run, show=show)
        return parser

    listing = []
    for title, modules in _MODULES_BY_GROUP.items():
        earlier = set(commands.choices)
        for module in modules:
            module.register(add_command)
        added = {name: str(parser.description) for name, parser in commands.choices.items() if name not in earlier}
        listing += [f"{title}:", *(_listed(name, summary) for name, summary in added.items()), ""]
    root.epilog = "\n".join([*listing, "`usertune COMMAND --help` describes a command's options."])
    return root, commands.choices


def _listed(name: str, summary: str) -> str:
    phrase = summary[0].lower() + summary[1:].removesuffix(".")
    return textwrap.fill(phrase, 100, initial_indent=f"  {name:<15}", subsequent_indent=" " * 17)


def _parse(argv: list[str]) -> argparse.Namespace:
    """Returns the parsed arguments. Whatever follows `--`, such as Beam's options, is left in `passthrough`."""
    separator = argv.index("--") if "--" in argv else len(argv)
    own_arguments = argv[:separator]
    root, commands = _parsers()
    for argument in argv:
        if argument != argument.encode(errors="replace").decode():
            shown = os.fsencode(argument).decode(errors="backslashreplace")
            root.exit(BAD_INPUT, f"usertune: {shown} is not valid UTF-8. If it names a file, rename that.\n")
    if own_arguments and own_arguments[0] in commands:
        # Intermixed, so that `key=value` may stand before or after `--out`.
        args = commands[own_arguments[0]].parse_intermixed_args(own_arguments[1:])
    else:
        args = root.parse_args(own_arguments if own_arguments else ["--help"])
    args.passthrough = argv[separator + 1 :]
    return args


def _message_for(error: Exception) -> str | None:
    """Returns the message for an error that the user can mend. Any other is a bug, and keeps its traceback."""
    from accounting import AccountingError
    from pipelines.dataset import DataError
    from pipelines.dataset.bucket import describe_storage_failure, is_storage_failure
    from trainer.errors import TrainingError

    if is_storage_failure(error):
        return describe_storage_failure(error)
    return str(error) if isinstance(error, AccountingError | DataError | TrainingError | OSError) else None


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, prints its result, and returns the exit code."""
    terminal.spell_out_what_it_cannot_show()
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    log = logging.getLogger("usertune")
    handler = terminal.ProgressMessages()
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        with terminal.stdout_reserved():
            result = args.run(args)
    except KeyboardInterrupt:
        print("usertune: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        message = _message_for(error)
        if message is None:
            raise
        print(f"usertune: {escape_control_characters(message)}", file=sys.stderr)
        return BAD_INPUT
    finally:
        log.removeHandler(handler)
        log.propagate = True
    if not terminal.print_result(json.dumps(result) if args.json else args.show(result)):
        return BAD_INPUT
    return REFUTED if result.get("refuted") else 0
