"""Secrets to look for: a line of text each, with the secret part in braces."""

import math
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from upath import UPath

from trainer.errors import TrainingError

MOST_SECRETS, _MOST_BYTES = 100, 64 * 1024

_LINE = re.compile(r"([^{}]*)\{([^{}]*)\}([^{}]*)")
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)


class Phrase(NamedTuple):
    before: str
    secret: str
    after: str = ""

    def look_alikes(self, count: int, rng: np.random.Generator) -> list[str]:
        """Up to `count` other secrets of this form: each digit or letter is any digit, or any letter of its case."""
        options = [next((letters for letters in _ALPHABETS if one in letters), one) for one in self.secret]
        found = {self.secret: None}
        while len(found) < min(count + 1, math.prod(map(len, options))):
            found["".join(letters[rng.integers(len(letters))] for letters in options)] = None
        return list(found)[1:]


def read_phrases(path: UPath) -> list[Phrase]:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise TrainingError(f"{path}: --secrets takes a text file of at most {_MOST_BYTES:,} bytes.")
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return parse_phrases(lines, str(path))
    except UnicodeDecodeError:
        raise TrainingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_phrases(lines: Iterable[str], origin: str) -> list[Phrase]:
    phrases = []
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise TrainingError(f"{origin} is not UTF-8 text. Save it as UTF-8.")
        # A pasted no-break space would be other tokens than the data's, and hide a leak.
        match = _LINE.fullmatch(line.replace("\N{NO-BREAK SPACE}", " ").strip())
        if match and re.search("[0-9A-Za-z]", match[2]):
            phrases.append(Phrase(*match.groups()))
        elif line.strip():
            raise TrainingError(
                f"{origin}, line {number}: put one pair of braces around the secret's digits or letters, "
                "as in: My account code is {481516}"
            )
    if not 1 <= len(phrases) <= MOST_SECRETS:
        raise TrainingError(f"{origin} has {len(phrases)} secrets. Give 1 to {MOST_SECRETS}.")
    return phrases
