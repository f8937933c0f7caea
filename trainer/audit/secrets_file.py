"""Reads the secrets to look for: a line of text each, with the secret part in braces."""

import math
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from upath import UPath

from trainer.errors import TrainingError

MAX_SECRETS = 100
_MAX_FILE_BYTES = 64 * 1024

_LINE = re.compile(r"([^{}]*)\{([^{}]*)\}([^{}]*)")
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)


class Phrase(NamedTuple):
    """A secret, with the text around it."""

    before: str
    secret: str
    after: str = ""

    def look_alikes(self, count: int, rng: np.random.Generator) -> list[str]:
        """Returns up to `count` other secrets of this form, with any digit for a digit and any letter for a letter."""
        alphabets = [_alphabet_of(character) for character in self.secret]
        wanted = min(count + 1, math.prod(map(len, alphabets)))
        distinct = {self.secret: None}
        while len(distinct) < wanted:
            distinct["".join(alphabet[rng.integers(len(alphabet))] for alphabet in alphabets)] = None
        return list(distinct)[1:]


def _alphabet_of(character: str) -> str:
    """Returns the characters that may stand in for this one: its digits or its letters of one case, or else itself."""
    return next((alphabet for alphabet in _ALPHABETS if character in alphabet), character)


def read_phrases(path: UPath) -> list[Phrase]:
    """Returns the phrases in a UTF-8 text file."""
    if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
        raise TrainingError(f"{path}: --secrets takes a text file of at most {_MAX_FILE_BYTES:,} bytes.")
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return parse_phrases(lines, str(path))
    except UnicodeDecodeError:
        raise TrainingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_phrases(lines: Iterable[str], origin: str) -> list[Phrase]:
    """Returns a phrase for each line that is not blank. `origin` names the lines in a message."""
    phrases = []
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise TrainingError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
        # A pasted no-break space would give other tokens than the data's, and so hide a leak.
        match = _LINE.fullmatch(line.replace("\N{NO-BREAK SPACE}", " ").strip())
        if match and re.search("[0-9A-Za-z]", match[2]):
            phrases.append(Phrase(*match.groups()))
        elif line.strip():
            raise TrainingError(
                f"{origin}, line {number}: put one pair of braces around the secret's digits or letters, "
                "as in: My account code is {481516}"
            )
    if not 1 <= len(phrases) <= MAX_SECRETS:
        raise TrainingError(f"{origin} has {len(phrases)} secrets. Give 1 to {MAX_SECRETS}.")
    return phrases
