"""Reads the rows of a JSON file: one object a line, an array of objects, or indented objects."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.formats import text_cuts
from pipelines.formats.fields import ENCODING_REMEDY, Field, Row, matching_indices, missing_field_error, name_key
from pipelines.formats.inputs import RecordRange, read_lines
from pipelines.formats.json_values import (
    JsonObject,
    NumberedObjects,
    TooDeep,
    decode_json,
    has_one_object_per_line,
    read_objects,
)
from pipelines.records.record import Dropped, malformed, truncated_error

_MAX_ROWS_TO_FIND_FIELD = 10_000


class _FieldSpelling(NamedTuple):
    """How a file spells a field's name, as the first row that has the field shows.

    It only ever stops the job, so that no row changes how another is read. If `id` and `ID` are two fields, a row
    that lacks `id` must not be given to the user that its `ID` names.
    """

    line: int  # of that first row
    keys: frozenset[str]  # the keys that are this field
    lookalikes: frozenset[str]  # similar keys that stood beside an exact match, and so are other fields


def cut_json_lines(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    """Returns ranges of whole lines for workers to share, or an empty list if the file is to be read whole."""
    if text_cuts.can_cut(file, encoding) and has_one_object_per_line(file, encoding):
        return list(text_cuts.cut_between_records(file, text_cuts.whole_lines_length))
    return []


def read_json_lines(
    file: UPath, fields: Sequence[Field], encoding: str, record_range: RecordRange | None = None
) -> Iterator[Row | Dropped]:
    """Yields a Row for each object in the file or the range, and a Dropped for each malformed line."""
    objects = read_numbered_objects(file, encoding, record_range)
    return rows_of_objects(file, fields, objects, from_start=read_numbered_objects(file, encoding))


def rows_of_objects(
    file: UPath, fields: Sequence[Field], objects: NumberedObjects, from_start: NumberedObjects
) -> Iterator[Row | Dropped]:
    """Yields a Row for each of the objects. `from_start` yields all of the file's, whose first show its fields."""
    required_fields = [field for field in fields if not field.optional]
    spellings = _find_spellings(file, required_fields, from_start)
    del from_start  # closes the file, and frees a decompressor's window
    spelled_fields = [(field, field.key, spellings.get(field)) for field in fields]
    for result in objects:
        if isinstance(result, Dropped):
            yield result
            continue
        line, json_object = result
        row_keys = {name_key(key) for key, _ in json_object}
        values = [
            _field_values(file, line, json_object, field, spelling) if key in row_keys or "." in key else []
            for field, key, spelling in spelled_fields
        ]
        yield Row(line, values)


def read_numbered_objects(file: UPath, encoding: str, record_range: RecordRange | None = None) -> NumberedObjects:
    """Yields each object with its line number, whichever layout the file has."""
    if not record_range and not has_one_object_per_line(file, encoding):
        yield from read_objects(file, encoding)
        return
    first_line = record_range.line if record_range else 1
    opens_with_other_text = False
    for line_number, line in enumerate(read_lines(file, encoding, record_range), first_line):
        if line.isspace() or not line:
            continue
        try:
            value = decode_json(line)
        except TooDeep as error:
            raise DataError(f"{file}, line {line_number}: {error}") from None
        except json.JSONDecodeError as error:
            if line_number == 1 and "\0" in line[:8]:  # as when UTF-16 is read as UTF-8
                raise DataError(f"{file}, line 1: not readable text; {ENCODING_REMEDY}.") from None
            is_other_text = not line.lstrip().startswith("{")
            if not line.endswith("\n"):
                if opens_with_other_text and is_other_text:  # it hid the start of an array, or of an indented object
                    raise DataError(f"{file}, line 1: not JSON. Remove any comment or fence around the JSON.") from None
                raise truncated_error(file, line_number, "its last line is not whole JSON") from None
            opens_with_other_text |= line_number == 1 and is_other_text
            yield malformed(line_number, f"not valid JSON at column {error.pos + 1}")
            continue
        if isinstance(value, tuple):
            yield line_number, value
        else:
            yield malformed(line_number, "not a JSON object")


def _find_spellings(file: UPath, fields: Sequence[Field], results: NumberedObjects) -> dict[Field, _FieldSpelling]:
    """Returns how the file spells each field that it has.

    Any row may lack a field, but one of the first rows must have it, unless other files do.
    """
    spellings: dict[Field, _FieldSpelling] = {}
    names_seen: dict[str, None] = {}  # an ordered set, for the message
    has_objects = False
    objects = (result for result in results if not isinstance(result, Dropped))
    for line, json_object in itertools.islice(objects, _MAX_ROWS_TO_FIND_FIELD):
        has_objects = True
        names_seen.update(dict.fromkeys(_dotted_names(json_object)))
        for field in fields:
            if field in spellings:
                continue
            similar_keys = [key for key, _ in _matching_pairs(json_object, field.name)]
            if similar_keys:
                keys = frozenset(similar_keys[index] for index in matching_indices(field, similar_keys))
                spellings[field] = _FieldSpelling(line, keys, lookalikes=frozenset(similar_keys) - keys)
        if spellings.keys() >= set(fields):
            return spellings
    absent_fields = [field for field in fields if field not in spellings]
    # Rows without an owner, such as a bot's, are of another kind, and need not have the other fields either.
    if not has_objects or any(field.is_id and field.is_in_other_files for field in absent_fields):
        return spellings
    for field in absent_fields:
        if not field.is_in_other_files:
            raise missing_field_error(file, field, names_seen)
    return spellings


def has_field(json_object: JsonObject, name: str) -> bool:
    """Returns whether the object has a field of this name, under any spelling."""
    return bool(_matching_pairs(json_object, name))


def _field_values(
    file: UPath, line: int, json_object: JsonObject, field: Field, spelling: _FieldSpelling | None
) -> list[object]:
    """Returns the object's values for the field. Without a `spelling`, as if it is optional, each row stands alone."""
    pairs = _matching_pairs(json_object, field.name)
    if not pairs:
        return []
    if spelling is None:
        indices = matching_indices(field, [key for key, _ in pairs])
        return [pairs[index][1] for index in indices]
    first_key, first_value = pairs[0]
    if len(pairs) == 1 and first_key in spelling.keys:
        return [first_value]
    if any(key == field.name for key, _ in pairs):
        pairs = [(key, value) for key, value in pairs if key not in spelling.lookalikes]
    _check_new_spellings(file, line, {key for key, _ in pairs}, field, spelling)
    return [value for _, value in pairs]


def _check_new_spellings(file: UPath, line: int, row_keys: set[str], field: Field, spelling: _FieldSpelling) -> None:
    """Refuses a key that the file has not used for the field, unless it stands alone and differs in case or padding.

    Exports joined end to end may differ in letter case. Any greater difference may mean another field.
    """
    usual_key = min(spelling.keys)
    for new_key in sorted(row_keys - spelling.keys):
        is_respelling = new_key.strip().casefold() == usual_key.strip().casefold()
        if len(row_keys) > 1 or new_key in spelling.lookalikes or not is_respelling:
            option = f" that {field.option} names" if field.option else ""
            raise DataError(
                f"{file}, line {line}: cannot tell whether {quoted(new_key)} is the field that line {spelling.line} "
                f"calls {quoted(usual_key)}. Spell the field{option} one way in all rows, or rename the other."
            )


def _matching_pairs(json_object: JsonObject, name: str) -> list[tuple[str, object]]:
    """Returns the (key, value) pairs whose key loosely matches `name`, with each key as the object spells it.

    If there are none, a name with dots, such as `author.id`, reaches into nested objects.
    """
    wanted_key = name_key(name)
    pairs = [pair for pair in json_object if name_key(pair[0]) == wanted_key]
    if pairs or "." not in name:
        return pairs
    outer_name, _, inner_name = name.partition(".")
    for outer_key, child in _matching_pairs(json_object, outer_name):
        if isinstance(child, tuple):
            pairs += [(f"{outer_key}.{key}", value) for key, value in _matching_pairs(child, inner_name)]
    return pairs


def _dotted_names(json_object: JsonObject) -> Iterator[str]:
    """Yields the name of each field of the object, with nested ones written as in `author.id`."""
    for key, value in json_object:
        if isinstance(value, tuple) and value:
            yield from (f"{key}.{inner_name}" for inner_name in _dotted_names(value))
        else:
            yield key
