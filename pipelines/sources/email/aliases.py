"""Reads a list of the people who send mail from several addresses."""

import re

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.lists import numbered_lines
from pipelines.sources.email.mail_message import BadMessage, address_key

_IN_ADDRESS = r'[^\s,;:|<>"()\[\]@]'
# A slash may stand inside a name, but never in a host.
_ADDRESS = re.compile(rf"(?<!{_IN_ADDRESS}){_IN_ADDRESS}+@{_IN_ADDRESS}+")
_SLASH_AFTER_HOST = re.compile(r"(@[\w.-]+)/+")


def read_aliases(file: UPath) -> dict[str, str]:
    """Maps each address to its person's first in alphabetical order. Lines that share an address are one person."""
    if not file.is_file():
        raise DataError(f"--aliases: there is no file {file}. Give a text file with a person's addresses on each line.")
    people: dict[str, set[str]] = {}
    for number, line in numbered_lines(file):
        addresses = _ADDRESS.findall(_SLASH_AFTER_HOST.sub(r"\1 ", line))
        try:
            keys = [address_key(address) for address in addresses]
            if len(keys) != line.count("@"):
                raise BadMessage("cannot tell where each address starts and ends")
        except BadMessage as error:
            raise DataError(f"{file}, line {number}: {error}. Separate the addresses with commas.") from None
        person = {known for key in keys if key for known in people.get(key, {key})}
        people |= dict.fromkeys(person, person)
    if not any(len(person) > 1 for person in people.values()):
        raise DataError(f"{file} joins no addresses. Write all of a person's addresses on one line.")
    return {address: min(person) for address, person in people.items()}
