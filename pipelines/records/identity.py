"""Reduces every spelling of a user's id to one.

Taking one person for two breaks their guarantee. Taking two people for one protects them together, and
not each alone: one's text can push the other's out. That is the lesser harm, so a doubt about a spelling
is settled by merging, and a spelling that has lost digits is refused.
"""

import contextlib
import functools
import re
import unicodedata
from decimal import Decimal

from pipelines.dataset.errors import quoted

_PLACEHOLDERS = frozenset(
    {"", "-", "--", "?", "null", "nil", "none", "nan", "na", "n/a", "\\n", "undefined"}
    | {"blank", "unknown", "anonymous", "guest", "deleted", "removed", "deleted user"}
    | {"#n/a", "#ref!", "#value!", "#name?", "#null!", "#num!", "#div/0!"}
)
_LOOKALIKES = str.maketrans("‘’“”‐–—−ı", "''\"\"----i")
# Marks that a change of case adds or removes: the dot of the Turkish İ, and the accents of Greek.
_CASE_MARKS = re.compile("(?<=i)\u0307|(?<=[α-ω])[\u0300-\u036f]+")
_SPREADSHEET_TEXT = re.compile(r"""=?"(.*)"|'(.*?)'?""")
_IN_ADDRESS = r"""[^ <>()\[\],;:"@]"""
_ADDRESS = re.compile(f"(< ?(?:mailto:)?)?(?<!{_IN_ADDRESS})({_IN_ADDRESS}+@{_IN_ADDRESS}+)")
_GMAIL = ("gmail.com", "googlemail.com")  # one mailbox, whatever dots its name has
# Other digits with hyphens or dots may be two ids joined, a date or an IP address.
_PHONE = re.compile(
    r"\+\d(?:[ ().-]{0,2}\d){6,14}"  # international
    r"|(?:1[ .-]?)?\(?\d{3}\)?[ .-]?\d{3}[ .-]\d{4}"  # North American
    r"|\(?00?[1-9](?:[ ()./-]{0,3}\d){7,13}"  # after a trunk or an international prefix
    r"|(?=(?:\D*\d){8})(?:\(\d{1,5}\) ?\d{2,5}[ -]?|\d{1,5} )\d{2,8}(?: \d{2,5}){0,3}",  # in groups
    re.ASCII,
)
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
# Grouped digits are tried first, so 1,000 is a thousand and not one.
_WHOLE_NUMBER = re.compile(r"([+-]?)(\d{1,3}(?:[,. ']\d{3})+|\d\d?(?:,\d\d)+,\d{3}|\d+)([.,]0*)?", re.ASCII)
# A point or a sign is required, since 12e45 may well be a hexadecimal id.
_SCIENTIFIC = re.compile(r"[+-]?\d+(?:[.,]\d*e\+?|e\+)\d{1,3}", re.ASCII)
_THOUSANDS_OR_ZEROS = re.compile(r"\d{1,3}\.000")
_EXACT_IN_A_FLOAT = 2**53
# How R writes a round number. Programs that round to six digits write one so small in full.
_ROUND_IN_R = re.compile(r"-?\de\+05")


class AmbiguousId(ValueError):
    """The id could be one of several, and a wrong guess might split a user."""


@functools.lru_cache(maxsize=1 << 16)
def normalise_id(spelling: str) -> str | None:
    """The id's one spelling, or None for a placeholder that names nobody."""
    if not spelling.isascii():
        spelling = _folded(spelling)
    name = " ".join(spelling.replace("\0", "").lower().split())
    if match := _SPREADSHEET_TEXT.fullmatch(name):
        name = (match[1] or match[2] or "").strip()
    name = name.removeprefix("@")  # a handle
    if name.strip("[]<>()") in _PLACEHOLDERS:
        return None
    if "@" in name and (address := _address(name)):
        return address
    if match := _UUID.fullmatch(name):
        name = match[1].replace("-", "")
    if number := _number(name):
        return number
    return _digits(name) if _PHONE.fullmatch(name) else name


def _folded(text: str) -> str:
    kept = (char for char in text if unicodedata.category(char) != "Cf")
    text = "".join(str(int(char)) if char.isdecimal() else char for char in kept)
    text = unicodedata.normalize("NFKD", text).casefold().translate(_LOOKALIKES)
    return unicodedata.normalize("NFKC", _CASE_MARKS.sub("", text))


def mailbox(name: str, host: str) -> str:
    """The address without what does not change where its mail goes. Both parts are in lower case."""
    name = name.partition("+")[0] or name
    return f"{name.replace('.', '')}@{_GMAIL[0]}" if host in _GMAIL else f"{name}@{host}"


def addresses_in(text: str) -> list[str]:
    return [address for _, address in _ADDRESS.findall(text)]


def _address(name: str) -> str | None:
    """The mail address, whatever name or comment stands around it. Of several, the first in angle brackets."""
    if not (found := _ADDRESS.findall(name)):
        return None
    name, _, host = min(found, key=lambda match: not match[0])[1].strip("'.").partition("@")
    return mailbox(name, ".".join(map(_from_punycode, host.split("."))) if "xn--" in host else host)


def _from_punycode(label: str) -> str:
    with contextlib.suppress(UnicodeError):
        if label.startswith("xn--"):
            # Encoding refuses the lone surrogates that a made-up label can stand for.
            return _folded(label[4:].encode().decode("punycode").encode().decode())
    return label


def _number(name: str) -> str | None:
    if _THOUSANDS_OR_ZEROS.fullmatch(name):
        raise AmbiguousId(f"the user id {quoted(name)} may mean {name[:-4]} or {name.replace('.', '')}")
    if match := _WHOLE_NUMBER.fullmatch(name):
        digits = _digits(match[2])
        if match[3] and Decimal(digits) >= _EXACT_IN_A_FLOAT:
            raise _rounded(name)
        return match[1].replace("+", "") + digits
    if _SCIENTIFIC.fullmatch(name):
        value = Decimal(name.replace(",", "."))
        every_digit_given = int(value.as_tuple().exponent) <= 0
        if abs(value) >= _EXACT_IN_A_FLOAT or not (every_digit_given or _ROUND_IN_R.fullmatch(name)):
            raise _rounded(name)
        return str(int(value)) if value == int(value) else None
    return None


def _digits(number: str) -> str:
    return re.sub(r"\D", "", number).lstrip("0") or "0"


def _rounded(name: str) -> AmbiguousId:
    return AmbiguousId(f"the user id {quoted(name)} was stored as a rounded number and may have lost digits")
