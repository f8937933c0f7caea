"""Reads the small tables of E2E and DART, and writes each as one line for a language model.

Both are table-to-text benchmarks: an example is a table of facts, with a *reference*, a text that states them.
"""

import re
from collections.abc import Sequence

from pipelines.dataset import Message
from pipelines.formats.cells import BadRow
from pipelines.formats.fields import is_unicode
from pipelines.records.record import NO_REFERENCE, Dropped, Record, clean_text
from pipelines.sources.table.chats import chat_record
from pipelines.sources.table.speakers import AGENT, CUSTOMER

TableEntries = Sequence[Sequence[str]]  # E2E's (attribute, value) pairs, or DART's (subject, relation, object) triples

_ATTRIBUTE = re.compile(r"([^\[\],]++)\[([^\[\]]++)\]")
_ATTRIBUTE_LIST = re.compile(rf"{_ATTRIBUTE.pattern}(?:\s*,{_ATTRIBUTE.pattern})*+")


def parse_e2e_entries(meaning_representation: str) -> TableEntries:
    """Returns the (attribute, value) pairs in a cell of E2E's column `mr`. Raises BadRow if it holds anything else."""
    if not _ATTRIBUTE_LIST.fullmatch(meaning_representation):
        raise BadRow("'mr' is not a list of attributes, as in name[Aromi], area[riverside]")
    return _ATTRIBUTE.findall(meaning_representation)


def parse_dart_entries(tripleset: object) -> TableEntries:
    """Returns the triples of DART's field `tripleset`. Raises BadRow if it has none, or holds anything else."""
    if not (isinstance(tripleset, list) and tripleset and all(map(_is_triple, tripleset))):
        raise BadRow("'tripleset' is not a list of [subject, relation, object] in valid text")
    return tripleset


def _is_triple(value: object) -> bool:
    if not isinstance(value, list) or len(value) != 3:
        return False
    return all(isinstance(item, str) and is_unicode(item) for item in value)


def table_to_text_record(entries: TableEntries, reference: str) -> Record | Dropped:
    """Returns a chat whose prompt is the table as one line, and whose reply is the reference.

    A prompt reads `name : Aromi | area : riverside`. All the records of one table share a split key, which keeps them
    together if records are moved between splits.
    """
    if not clean_text(reference):
        return Dropped(NO_REFERENCE)
    entry_texts = [_linearise_entry(entry) for entry in entries]
    result = chat_record(None, [Message(CUSTOMER, " | ".join(entry_texts)), Message(AGENT, reference)])
    if isinstance(result, Dropped):
        return result
    # The same entries in another order are the same table.
    return result._replace(split_key="\n".join(sorted(entry_texts)))


def _linearise_entry(entry: Sequence[str]) -> str:
    """Returns the entry's items with colons between them, and with each run of white space as one space."""
    return " : ".join(" ".join(item.split()) for item in entry)
