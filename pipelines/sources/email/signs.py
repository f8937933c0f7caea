"""The addresses, dates and times by which a mail program's own lines can be told in any language."""

import re

ADDRESS = re.compile(r"[\w.+-]@[\w-]+\.\w|<[^\s<>]{1,64} at [^\s<>]{1,200}>")  # list archives write " at "
# As programs write an address after a name: <ann@example.com> or [mailto:ann@example.com].
BRACKETED_ADDRESS = re.compile(r"[<\[] ?[^\s<>@]{1,80}(?:@| at )[^\s<>@]{1,200} ?[<>\]]")
# A date is known by its year, which may be Thai or in another script's digits, or by its three numbers.
DATE = re.compile(
    r"(?<![\d-])(?<!\d\.)(?:(?:19|20|25)\d\d|[^\D0-9]{4})(?![\d@])"
    r"|(?<![\d/.-])\d\d?([/.-])\d\d?\1\d\d(?:\d\d)?(?![/.-]?\d)"
)
TIME = re.compile(r"(?<![\d.])\d\d?[:.h：]\d\d(?!\.?\d)|\d[時时]\d\d?分")


def has_date_and_time(text: str) -> bool:
    """Returns whether the text holds both a date and a time of day."""
    return bool(DATE.search(text) and TIME.search(text))
