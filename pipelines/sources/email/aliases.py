"""Reads a list of the people who send mail from several addresses."""

import re

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import read_list_lines
from pipelines.sources.email.mail_message import BadMessage, normalise_address

_ADDRESS_CHARACTER = r'[^\s,;:|<>"()\[\]@]'
_ADDRESS = re.compile(rf"(?<!{_ADDRESS_CHARACTER}){_ADDRESS_CHARACTER}+@{_ADDRESS_CHARACTER}+")
# A slash may stand inside the name before the @, but never in a host. After a host, it separates two addresses.
_SLASH_AFTER_HOST = re.compile(r"(@[\w.-]+)/+")


def read_aliases(file: UPath) -> dict[str, str]:
    """Returns a map from each listed address to its person's first address in alphabetical order.

    Each line of the file lists one person's addresses. Lines that share an address are one person.
    """
    if not file.is_file():
        raise DataError(f"--aliases: there is no file {file}. Give a text file with a person's addresses on each line.")
    groups: dict[str, set[str]] = {}  # from each address to all the addresses of its person
    for number, line in read_list_lines(file):
        try:
            addresses = _parse_addresses(line)
        except BadMessage as error:
            raise DataError(f"{file}, line {number}: {error}. Separate the addresses with commas.") from None
        merged_group: set[str] = set()
        for address in addresses:
            merged_group |= groups.get(address, {address})
        groups |= dict.fromkeys(merged_group, merged_group)
    if not any(len(group) > 1 for group in groups.values()):
        raise DataError(f"{file} joins no addresses. Write all of a person's addresses on one line.")
    return {address: min(group) for address, group in groups.items()}


def _parse_addresses(line: str) -> list[str]:
    """Returns the normalised addresses on a line. Raises BadMessage if an @ stands outside all of them."""
    spellings = _ADDRESS.findall(_SLASH_AFTER_HOST.sub(r"\1 ", line))
    addresses = [normalise_address(spelling) for spelling in spellings]
    if len(addresses) != line.count("@"):
        raise BadMessage("cannot tell where each address starts and ends")
    return [address for address in addresses if address]
