"""Stores the owner's description in a release, in a plain file that is outside its hashes and may be edited by hand."""

import configparser
import textwrap

from pydantic import ValidationError
from upath import UPath

from pipelines.dataset.errors import quoted
from pipelines.dataset.file_operations import is_file
from trainer.description import Description
from trainer.errors import TrainingError
from trainer.files import write_atomically
from trainer.run_paths import CARD_FILE, DESCRIPTION_FILE
from trainer.runs.card_layout import with_description
from trainer.runs.statement import Statement

_MAX_BYTES = 64 * 1024
_FORM = "Begin a line with Data:, Purpose:, Licence: or Contact:, each once, and indent the lines that continue it."
# configparser needs a section, which the file does without.
_SECTION = "description"


def description_path(release: UPath, statement: Statement) -> UPath:
    """Returns the place of a release's description.

    In an older release the file is hidden, since the version that made it accepts no other new file.
    """
    return release / (DESCRIPTION_FILE if statement.has_owners_part else f".{DESCRIPTION_FILE}")


def read_description(release: UPath, statement: Statement) -> Description:
    """Returns a release's description, which is empty if it has none."""
    path = description_path(release, statement)
    if not is_file(path):
        return Description()
    if path.stat().st_size > _MAX_BYTES:
        raise TrainingError(f"{path} is too long for a description. Shorten it, or delete it.")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise TrainingError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    return check_description(_parse(text, path), f"{path}: ")


def check_description(parts: dict[str, str], origin: str = "") -> Description:
    """Returns the parts as a description, or raises an error that names the one at fault."""
    try:
        return Description.model_validate(parts)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise TrainingError(f"{origin}{quoted(name)} is not a part of a description. {_FORM}") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise TrainingError(f"{origin}The {name} cannot be shown: {reason[0].lower()}{reason[1:]}.") from None


def write_description(release: UPath, statement: Statement, description: Description) -> None:
    """Writes a release's description, and copies it into its card. An older release's card has no place for it."""
    lines = []
    for name, text in description:
        first, _, rest = text.partition("\n")
        lines += [f"{name.capitalize()}: {first}".rstrip(), *textwrap.indent(rest, "    ").splitlines()]
    write_atomically(description_path(release, statement), ("\n".join(lines) + "\n").encode())
    if statement.has_owners_part:
        card = release / CARD_FILE
        write_atomically(card, with_description(card.read_bytes(), description))


def _parse(text: str, path: UPath) -> dict[str, str]:
    """Returns the text after each title. Unlike in YAML, a colon, a # or a quote in it means nothing."""

    class Parser(configparser.RawConfigParser):
        def optionxform(self, optionstr: str) -> str:
            return optionstr.lower().replace("license", "licence")

    parser = Parser(delimiters=(":",), comment_prefixes=(), default_section="")
    try:
        parser.read_file([f"[{_SECTION}]", *text.splitlines()])
    except configparser.Error as error:
        line = error.errors[0][0] if isinstance(error, configparser.ParsingError) else getattr(error, "lineno", 2)
        raise TrainingError(f"{path}, line {line - 1}, cannot be read. {_FORM}") from None
    if others := parser.sections()[1:]:
        raise TrainingError(f"{path}: {quoted(f'[{others[0]}]')} is not a part of a description. {_FORM}")
    return dict(parser[_SECTION])
