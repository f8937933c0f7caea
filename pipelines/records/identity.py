"""Reduces every spelling of a user's id to one.

The privacy guarantee limits the influence of each id, so one person under two ids is not protected as promised.
Two people under one id are protected together, though not each alone: one's text can push the other's out of the
user's cap. That is the lesser harm, so doubtful spellings are merged, and a spelling that has lost digits is refused.
"""

import contextlib
import functools
import re
import unicodedata
from decimal import Decimal

from pipelines.dataset.errors import quoted

# What exports write in place of a missing id.
_PLACEHOLDERS = frozenset(
    {"", "-", "--", "?", "null", "nil", "none", "nan", "na", "n/a", "\\n", "undefined"}
    | {"blank", "unknown", "anonymous", "guest", "deleted", "removed", "deleted user"}
    | {"#n/a", "#ref!", "#value!", "#name?", "#null!", "#num!", "#div/0!"}
)
_LOOKALIKES = str.maketrans("‘’“”‐–—−ı", "''\"\"----i")
# Marks that a change of case adds or removes: the dot of the Turkish İ, and the accents of Greek.
_CASE_MARKS = re.compile("(?<=i)\u0307|(?<=[α-ω])[\u0300-\u036f]+")
# A value marked as text for a spreadsheet, as in ="17" or '17.
_SPREADSHEET_TEXT = re.compile(r"""=?"(.*)"|'(.*?)'?""")
_ADDRESS_CHAR = r"""[^ <>()\[\],;:"@]"""
# The groups are the opening angle bracket, if there is one, and the mail address.
_ADDRESS = re.compile(f"(< ?(?:mailto:)?)?(?<!{_ADDRESS_CHAR})({_ADDRESS_CHAR}+@{_ADDRESS_CHAR}+)")
_GMAIL_HOSTS = ("gmail.com", "googlemail.com")  # both reach one mailbox, whatever dots its name has
# Only these forms are phone numbers. Other digits with hyphens or dots may be two ids joined, a date or an IP address.
_PHONE = re.compile(
    r"\+\d(?:[ ().-]{0,2}\d){6,14}"  # international
    r"|(?:1[ .-]?)?\(?\d{3}\)?[ .-]?\d{3}[ .-]\d{4}"  # North American
    r"|\(?00?[1-9](?:[ ()./-]{0,3}\d){7,13}"  # after a trunk or an international prefix
    r"|(?=(?:\D*\d){8})(?:\(\d{1,5}\) ?\d{2,5}[ -]?|\d{1,5} )\d{2,8}(?: \d{2,5}){0,3}",  # in groups
    re.ASCII,
)
_UUID = re.compile(r"(?:urn:uuid:|\{)?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
# The groups are the sign, the digits and a fraction of zeros.
# Grouped digits are tried first, so 1,000 is a thousand and not one.
_WHOLE_NUMBER = re.compile(r"([+-]?)(\d{1,3}(?:[,. ']\d{3})+|\d\d?(?:,\d\d)+,\d{3}|\d+)([.,]0*)?", re.ASCII)
# A point or a sign is required, since 12e45 may well be a hexadecimal id.
_SCIENTIFIC = re.compile(r"[+-]?\d+(?:[.,]\d*e\+?|e\+)\d{1,3}", re.ASCII)
_THOUSANDS_OR_ZEROS = re.compile(r"\d{1,3}\.000")
_FLOAT_EXACT_LIMIT = 2**53  # from here on, a float64 cannot tell neighbouring whole numbers apart
# R writes 100000 as 1e+05. That is exact, because programs that round to six digits write so small a number in full.
_ROUND_IN_R = re.compile(r"-?\de\+05")


class AmbiguousId(ValueError):
    """The id could be one of several, and a wrong guess might split a user."""


@functools.lru_cache(maxsize=1 << 16)
def normalise_id(spelling: str) -> str | None:
    """Returns the canonical spelling of an id, or None for a placeholder that names nobody.

    Mail addresses, UUIDs, numbers and phone numbers each have their own rules. Raises AmbiguousId for a number
    that may have been rounded, or that reads two ways.
    """
    if not spelling.isascii():
        spelling = _fold_unicode(spelling)
    name = " ".join(spelling.replace("\0", "").lower().split())
    if match := _SPREADSHEET_TEXT.fullmatch(name):
        double_quoted, single_quoted = match.groups(default="")
        name = (double_quoted or single_quoted).strip()
    name = name.removeprefix("@")  # as in a social media handle
    if name.strip("[]<>()") in _PLACEHOLDERS:
        return None
    if "@" in name and (address := _extract_address(name)):
        return address
    if match := _UUID.fullmatch(name):
        name = match[1].replace("-", "")
    if number := _normalise_whole_number(name):
        return number
    return _significant_digits(name) if _PHONE.fullmatch(name) else name


def _fold_unicode(text: str) -> str:
    """Removes invisible characters, and differences in case, in the script of digits and among lookalikes."""
    visible = (char for char in text if unicodedata.category(char) != "Cf")
    text = "".join(str(int(char)) if char.isdecimal() else char for char in visible)
    text = unicodedata.normalize("NFKD", text).casefold().translate(_LOOKALIKES)
    return unicodedata.normalize("NFKC", _CASE_MARKS.sub("", text))


def canonical_mailbox(name: str, host: str) -> str:
    """Returns the address `name@host` without a `+tag` or Gmail's dots, which do not change where its mail goes.

    Both arguments must be in lower case.
    """
    if not name.startswith("+"):
        name = name.partition("+")[0]
    if host in _GMAIL_HOSTS:
        return f"{name.replace('.', '')}@gmail.com"
    return f"{name}@{host}"


def find_addresses(text: str) -> list[str]:
    """Returns the mail addresses in the text, as it spells them."""
    return [address for _, address in _ADDRESS.findall(text)]


def _extract_address(text: str) -> str | None:
    """Returns the normalised mail address in the text, whatever name or comment stands around it, or None.

    Of several, it takes the first in angle brackets, or else the first.
    """
    matches = _ADDRESS.findall(text)
    if not matches:
        return None
    _, first_address = matches[0]
    address = next((address for bracket, address in matches if bracket), first_address)
    name, _, host = address.strip("'.").partition("@")
    if "xn--" in host:
        host = ".".join(map(_decode_punycode, host.split(".")))
    return canonical_mailbox(name, host)


def _decode_punycode(label: str) -> str:
    """Returns the Unicode spelling of one label of a host, or the label itself if it is not valid Punycode."""
    if label.startswith("xn--"):
        with contextlib.suppress(UnicodeError):
            decoded = label.removeprefix("xn--").encode().decode("punycode")
            decoded.encode()  # refuses the lone surrogates that a made-up label can stand for
            return _fold_unicode(decoded)
    return label


def _normalise_whole_number(name: str) -> str | None:
    """Returns the plain digits of a whole number in any notation, with its minus sign, or None if it is not one."""
    if _THOUSANDS_OR_ZEROS.fullmatch(name):
        raise AmbiguousId(f"the user id {quoted(name)} may mean {name[:-4]} or {name.replace('.', '')}")
    if match := _WHOLE_NUMBER.fullmatch(name):
        sign, grouped_digits, zero_fraction = match.groups()
        digits = _significant_digits(grouped_digits)
        if zero_fraction and Decimal(digits) >= _FLOAT_EXACT_LIMIT:  # the fraction shows that it was a float
            raise _rounded_id_error(name)
        return sign.replace("+", "") + digits
    if _SCIENTIFIC.fullmatch(name):
        value = Decimal(name.replace(",", "."))
        has_every_digit = int(value.as_tuple().exponent) <= 0
        if abs(value) >= _FLOAT_EXACT_LIMIT or not (has_every_digit or _ROUND_IN_R.fullmatch(name)):
            raise _rounded_id_error(name)
        return str(int(value)) if value == int(value) else None
    return None


def _significant_digits(number: str) -> str:
    """Returns the digits without separators or leading zeros."""
    return re.sub(r"\D", "", number).lstrip("0") or "0"


def _rounded_id_error(name: str) -> AmbiguousId:
    return AmbiguousId(f"the user id {quoted(name)} was stored as a rounded number and may have lost digits")
