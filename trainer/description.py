"""The owner's own words about a release. usertune shows them as text, and never checks what they say."""

import re

from pydantic import BaseModel, ConfigDict, field_validator

MAX_CHARACTERS = 2000
# Control characters, halves of a character, line separators, and the marks that reorder the text after them.
_UNSHOWABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


class Description(BaseModel):
    """What the model was trained on, what for, on which terms it may be used, and whom to ask. Any may be empty."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    data: str = ""
    purpose: str = ""
    licence: str = ""
    contact: str = ""

    @field_validator("*")
    @classmethod
    def _tidy_and_check(cls, text: str) -> str:
        text = "\n".join(" ".join(line.split()) for line in text.strip().splitlines())
        if found := first_unshowable(text):
            raise ValueError(f"remove its invisible control character, U+{ord(found):04X}")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"shorten it to {MAX_CHARACTERS:,} characters")
        return text

    @property
    def by_title(self) -> dict[str, str]:
        """The parts that were given, under the titles that a reader sees."""
        return {name.capitalize(): text for name, text in self if text}


def first_unshowable(text: str) -> str | None:
    """Returns the first character that could steer a terminal or reorder a page, if there is one."""
    found = _UNSHOWABLE.search(text)
    return found[0] if found else None
