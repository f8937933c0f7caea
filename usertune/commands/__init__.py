"""The commands' flags and printed output, with related commands in one module.

Each module has a function `register(add_command)`. A command is a pair of functions: one runs it and returns the result
that --json prints, and the other shows that result as text. Heavy packages are imported only when a command runs.
"""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

Result = dict[str, Any]
RunCommand = Callable[[argparse.Namespace], Result]
ShowResult = Callable[[Result], str]
# Takes a command's name, its summary and its two functions, and returns the parser to which its flags are added.
AddCommand = Callable[[str, str, RunCommand, ShowResult], argparse.ArgumentParser]


def add_experiment_flag(parser: argparse.ArgumentParser) -> None:
    """Adds the flag with which a command that spends passes a ledger's cap without a guarantee."""
    parser.add_argument(
        "--experiment",
        action="store_true",
        help="you will not publish what has no guarantee, so a ledger's cap may let it run",
    )


def given_options(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns those of the named options that have a value. The others are left to the defaults of the Python API."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
