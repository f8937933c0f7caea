"""Reads the tables of E2E and DART, and writes each as one line for a language model."""

import re
from collections.abc import Sequence

from pipelines.formats.cells import BadRow
from pipelines.formats.fields import is_unicode
from pipelines.records.record import NO_REFERENCE, Dropped, Record, clean
from pipelines.sources.table.chats import AGENT, CUSTOMER, chat

Entries = Sequence[Sequence[str]]  # attributes with their values, or triples

_ATTRIBUTE = re.compile(r"([^\[\],]++)\[([^\[\]]++)\]")
_ATTRIBUTES = re.compile(rf"{_ATTRIBUTE.pattern}(?:\s*,{_ATTRIBUTE.pattern})*+")


def e2e_entries(meaning: str) -> Entries:
    if not _ATTRIBUTES.fullmatch(meaning):
        raise BadRow("'mr' is not a list of attributes, as in name[Aromi], area[riverside]")
    return _ATTRIBUTE.findall(meaning)


def dart_entries(tripleset: object) -> Entries:
    if not (isinstance(tripleset, list) and tripleset and all(map(_is_triple, tripleset))):
        raise BadRow("'tripleset' is not a list of [subject, relation, object] in valid text")
    return tripleset


def _is_triple(value: object) -> bool:
    return isinstance(value, list) and [isinstance(part, str) and is_unicode(part) for part in value] == [True] * 3


def described(entries: Entries, reference: str) -> Record | Dropped:
    """The table as a prompt, with one reference as its response."""
    lines = [" : ".join(" ".join(part.split()) for part in entry) for entry in entries]
    if not clean(reference):
        return Dropped(NO_REFERENCE)
    result = chat(None, [(CUSTOMER, " | ".join(lines)), (AGENT, reference)])
    # The same entries in another order are the same table.
    return result._replace(split_key="\n".join(sorted(lines))) if isinstance(result, Record) else result
