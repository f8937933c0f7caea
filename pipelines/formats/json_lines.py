"""Rows of a JSON file: one object a line, or an array of objects."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.formats import text_cuts
from pipelines.formats.fields import ENCODING_REMEDY, Field, Row, matching, missing_field, name_key
from pipelines.formats.inputs import RecordRange, read_lines
from pipelines.formats.json_values import MAX_DEPTH as MAX_DEPTH
from pipelines.formats.json_values import Pairs, holds_lines, read_objects
from pipelines.formats.json_values import TooDeep as TooDeep
from pipelines.formats.json_values import decode_json as decode_json
from pipelines.records.record import Dropped, malformed, truncated

_FIELD_WITHIN_ROWS = 10_000

_Matches = list[tuple[str, object]]  # keys as a row spells them, with their values


class _Spelling(NamedTuple):
    """How a file names a field, as the first row that has it shows.

    Were each row matched anew, one that lacks `id` would be given to whoever its `ID` names.
    """

    line: int
    own: frozenset[str]
    rivals: frozenset[str]  # alike, but beside an exact match, and so other fields


def cut_json_lines(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    can_cut = text_cuts.can_cut(file, encoding) and holds_lines(file, encoding)
    return list(text_cuts.cut(file, text_cuts.whole_lines)) if can_cut else []


def read_json_lines(
    file: UPath, fields: Sequence[Field], encoding: str, span: RecordRange | None = None
) -> Iterator[Row | Dropped]:
    spellings = _find_spellings(file, [field for field in fields if not field.optional], encoding)
    wanted = [(field, spellings.get(field)) for field in fields]
    for found in _objects(file, encoding, span):
        if isinstance(found, Dropped):
            yield found
        else:
            number, pairs = found
            yield Row(number, [_values(file, number, pairs, field, spelling) for field, spelling in wanted])


def _objects(file: UPath, encoding: str, span: RecordRange | None) -> Iterator[tuple[int, Pairs] | Dropped]:
    if not span and not holds_lines(file, encoding):
        yield from read_objects(file, encoding)
        return
    for number, line in enumerate(read_lines(file, encoding, span), span.line if span else 1):
        if line.isspace() or not line:
            continue
        try:
            pairs = decode_json(line)
        except TooDeep as error:
            raise DataError(f"{file}, line {number}: {error}") from None
        except json.JSONDecodeError as error:
            if number == 1 and "\0" in line[:8]:
                raise DataError(f"{file}, line 1: not readable text; {ENCODING_REMEDY}.") from None
            if not line.endswith("\n"):
                raise truncated(file, number, "its last line is not whole JSON") from None
            yield malformed(number, f"not valid JSON at column {error.pos + 1}")
        else:
            yield (number, pairs) if isinstance(pairs, tuple) else malformed(number, "not a JSON object")


def _find_spellings(file: UPath, fields: Sequence[Field], encoding: str) -> dict[Field, _Spelling]:
    """Any row may lack a field, but one of the first must have it."""
    spellings, names, started = dict[Field, _Spelling](), dict[str, None](), False
    objects = (found for found in _objects(file, encoding, None) if not isinstance(found, Dropped))
    for number, pairs in itertools.islice(objects, _FIELD_WITHIN_ROWS):
        started = True
        names.update(dict.fromkeys(_names(pairs)))
        for field in fields:
            if field not in spellings and (keys := [key for key, _ in _matches(pairs, field.name)]):
                own = frozenset(keys[place] for place in matching(field, keys))
                spellings[field] = _Spelling(number, own, frozenset(keys) - own)
        if spellings.keys() >= set(fields):
            return spellings
    if started:
        raise missing_field(file, next(field for field in fields if field not in spellings), names)
    return {}


def _values(file: UPath, line: int, pairs: Pairs, field: Field, spelling: _Spelling | None) -> list[object]:
    found = _matches(pairs, field.name)
    if not found:
        return []
    if spelling is None:
        return [found[place][1] for place in matching(field, [key for key, _ in found])]
    if len(found) == 1 and found[0][0] in spelling.own:
        return [found[0][1]]
    found = [(key, value) for key, value in found if key not in spelling.rivals]
    keys, usual = {key for key, _ in found}, min(spelling.own)
    for new in sorted(keys - spelling.own):
        # Exports joined end to end may differ in letter case. Anything more may be another field.
        if len(keys) > 1 or new.strip().casefold() != usual.strip().casefold():
            raise DataError(
                f"{file}, line {line}: cannot tell whether {quoted(new)} is the field that line {spelling.line} "
                f"calls {quoted(usual)}. Spell it one way in all rows, or rename the other."
            )
    return [value for _, value in found]


def _matches(pairs: Pairs, name: str) -> _Matches:
    """A name with dots, such as `author.id`, also reaches into objects."""
    wanted = name_key(name)
    if (found := [pair for pair in pairs if name_key(pair[0]) == wanted]) or "." not in name:
        return found
    outer, _, inner = name.partition(".")
    parents = ((key, value) for key, value in _matches(pairs, outer) if isinstance(value, tuple))
    return [(f"{key}.{path}", value) for key, parent in parents for path, value in _matches(parent, inner)]


def _names(pairs: Pairs) -> Iterator[str]:
    for key, value in pairs:
        if isinstance(value, tuple) and value:
            yield from (f"{key}.{inner}" for inner in _names(value))
        else:
            yield key
