"""Translates the names of character sets that mail programs write, and that Python knows under others."""

import re

# UTF-8 contains ASCII, and is what mail most often holds if it claims to be ASCII or does not say.
_UNSTATED = ("", "us-ascii", "ansi_x3.4-1968", "unknown", "unknown-8bit", "default", "default_charset")
_CODEC_BY_NAME = dict.fromkeys(_UNSTATED, "utf-8") | {
    "unicode-1-1-utf-8": "utf-8",
    "windows-31j": "cp932",
    "euc-cn": "gb2312",
    "gb_2312-80": "gb2312",
    "ks_c_5601-1989": "cp949",
    "koi8-ru": "koi8-u",
    "mac": "mac-roman",
    "mac-ce": "mac-latin2",
    "mac-ukrainian": "mac-cyrillic",
    "latin-9": "iso-8859-15",
}
_CODE_PAGE = re.compile(r"(?:windows|win|cp|dos|ms|ibm)[-_]?0*(\d{3,4})")
_WITH_DIRECTION = re.compile(r"(iso[-_]?8859[-_][68])[-_]?[ie]")  # the letter gives the order of right-to-left text


def codec_name(charset: str | None) -> str:
    """Returns Python's name for a character set that is given in lower case. An unknown name stays unknown."""
    name = (charset or "").strip().removeprefix("x-")
    if code_page := _CODE_PAGE.fullmatch(name):
        return f"cp{code_page[1].zfill(3)}"
    if with_direction := _WITH_DIRECTION.fullmatch(name):
        return with_direction[1]
    return _CODEC_BY_NAME.get(name, name)
