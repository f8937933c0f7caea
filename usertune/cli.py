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
    Run,
    Show,
    accounting,
    corpus,
    data,
    demo,
    evidence,
    fetch,
    planning,
    scaling,
    scoring,
    training,
)

REFUTED = 1
BAD_INPUT = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    root = _Parser(prog="usertune", description="Fine-tune language models with user-level privacy.")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, help: str, run: Run, show: Show) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.set_defaults(run=run, show=show)
        return parser

    for family in (data, corpus, fetch, accounting, planning, training, scoring, evidence, scaling, demo):
        family.register(add)
    return root, commands.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    cut = argv.index("--") if "--" in argv else len(argv)
    own, passthrough = argv[:cut], argv[cut + 1 :]
    root, commands = _parsers()
    if own and own[0] in commands:
        # Intermixed, so that `key=value` may stand before or after `--out`.
        args = commands[own[0]].parse_intermixed_args(own[1:])
    else:
        args = root.parse_args(own or ["--help"])
    args.passthrough = passthrough
    return args


def _is_bad_input(error: Exception) -> bool:
    from accounting import AccountingError
    from pipelines.dataset import DataError
    from trainer.errors import TrainingError

    return isinstance(error, AccountingError | DataError | TrainingError | OSError)


@contextlib.contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Native libraries print there, as Gloo does when hosts connect, and would spoil the JSON."""
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    log, handler = logging.getLogger("usertune"), logging.StreamHandler(sys.stderr)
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
