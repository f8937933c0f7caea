"""The `usertune` command: results on stdout, progress on stderr, and exit 2 for bad input."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from usertune.commands import (
    RunCommand,
    ShowResult,
    accounting,
    audit,
    corpus,
    data,
    demo,
    fetch,
    planning,
    scaling,
    scoring,
    sweeps,
    training,
)

# The exit codes other than 0.
REFUTED = 1
BAD_INPUT = 2
INTERRUPTED = 130

# In the order in which --help lists their commands.
_COMMAND_MODULES = (data, corpus, fetch, accounting, planning, training, scoring, audit, sweeps, scaling, demo)


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    """Returns the parser of `usertune` itself, and that of each command by its name."""
    root = _Parser(prog="usertune", description="Fine-tune language models with user-level privacy.")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, run: RunCommand, show: ShowResult) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.set_defaults(run=run, show=show)
        return parser

    for module in _COMMAND_MODULES:
        module.register(add_command)
    return root, commands.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    """Returns the parsed arguments. Whatever follows `--`, such as Beam's options, is left in `passthrough`."""
    separator = argv.index("--") if "--" in argv else len(argv)
    own_arguments = argv[:separator]
    root, commands = _parsers()
    if own_arguments and own_arguments[0] in commands:
        # Intermixed, so that `key=value` may stand before or after `--out`.
        args = commands[own_arguments[0]].parse_intermixed_args(own_arguments[1:])
    else:
        args = root.parse_args(own_arguments if own_arguments else ["--help"])
    args.passthrough = argv[separator + 1 :]
    return args


def _is_bad_input(error: Exception) -> bool:
    """Returns whether the error is one that the user can mend. Any other is a bug, and keeps its traceback."""
    from accounting import AccountingError
    from pipelines.dataset import DataError
    from trainer.errors import TrainingError

    return isinstance(error, AccountingError | DataError | TrainingError | OSError)


@contextlib.contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Sends whatever is written to stdout to stderr instead.

    Native libraries print to stdout, as Gloo does when hosts connect, and would spoil the JSON.
    """
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, prints its result, and returns the exit code."""
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    log = logging.getLogger("usertune")
    handler = logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        with _stdout_reserved():
            result = args.run(args)
    except KeyboardInterrupt:
        print("usertune: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if not _is_bad_input(error):
            raise
        print(f"usertune: {error}", file=sys.stderr)
        return BAD_INPUT
    finally:
        log.removeHandler(handler)
        log.propagate = True
    try:
        print(json.dumps(result) if args.json else args.show(result), flush=True)
    except BrokenPipeError:
        # As in `usertune inspect DIR | head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return REFUTED if result.get("refuted") else 0
