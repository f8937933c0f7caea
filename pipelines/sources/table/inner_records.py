"""Records that lie in a list inside each object or row, as a channel's messages do. --records-field names the list.

A record has only its own fields. Those around it, such as a group's `id`, would pass for its author's.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow, agreed_value
from pipelines.formats.fields import Field, MissingField, Row
from pipelines.formats.json_lines import has_field, read_numbered_objects
from pipelines.formats.json_values import JsonObject, NumberedObjects
from pipelines.formats.nested import parse_nested
from pipelines.records.record import Dropped, RecordTooLarge, malformed

_OBJECTS_SAMPLED = 20


def records_in_cells(file: UPath, field: Field, rows: Iterable[Row | Dropped]) -> NumberedObjects:
    """Yields the records in the one field that was read from these rows, as a JSON file would give them."""
    for row in rows:
        if isinstance(row, Dropped):
            yield row
            continue
        try:
            cell = agreed_value(field, row.values[0])
            if isinstance(cell, str):
                cell = parse_nested(cell, "the records")
        except BadRow as error:
            yield malformed(row.line, str(error))
            continue
        except BadFile as error:
            raise DataError(f"{file}, line {row.line}: {error}") from None
        for item in cell if isinstance(cell, list) else [cell]:
            if isinstance(item, dict | tuple):
                yield row.line, _as_decoded_json(item)
            elif item is not None:
                yield malformed(row.line, "a record is not an object")


def _as_decoded_json(value: Any) -> Any:
    """Returns the value with an object as its pairs, and a number or a date as text. A list stays as it is.

    A struct's null members, and the order of the rest, follow from other users' rows. So neither is kept.
    """
    if isinstance(value, dict):
        return tuple((key, _as_decoded_json(value[key])) for key in sorted(value) if value[key] is not None)
    if isinstance(value, tuple):
        return tuple((str(key), _as_decoded_json(item)) for key, item in value)
    if isinstance(value, str | bool | list | bytes | None):
        return value
    return str(value) if value == value else None  # only NaN != NaN


def naming_records_field(rows: Iterator[Row | Dropped], file: UPath, encoding: str) -> Iterator[Row | Dropped]:
    """Yields the rows of a JSON file. An error that --records-field may mend is raised with that remedy added."""
    try:
        yield from rows
    except RecordTooLarge as error:
        raise DataError(f"{error} If it holds a list of records, name that list with --records-field.") from None
    except MissingField as error:
        if name := _likely_records_field(file, encoding, error.field_name):
            raise MissingField(f"{error} If the records are in {name!r}, pass --records-field {name}.") from None
        raise


def _likely_records_field(file: UPath, encoding: str, missing_name: str) -> str | None:
    """Returns the list whose objects have the missing field, or else the longest in a file that is one object."""
    objects: list[JsonObject] = []
    with contextlib.suppress(DataError):
        for result in itertools.islice(read_numbered_objects(file, encoding), _OBJECTS_SAMPLED):
            if not isinstance(result, Dropped):
                objects.append(result[1])
    lists = [named_list for json_object in objects for named_list in _lists_of_objects(json_object)]
    with_field = [(name, items) for name, items in lists if any(has_field(item, missing_name) for item in items)]
    candidates = with_field or (lists if len(objects) == 1 else [])
    return max(candidates, key=lambda named_list: len(named_list[1]))[0] if candidates else None


def _lists_of_objects(json_object: JsonObject, prefix: str = "") -> Iterator[tuple[str, list[JsonObject]]]:
    """Yields each list of objects at any depth, with its dotted name."""
    for key, value in json_object:
        children = [child for child in (value if isinstance(value, list) else [value]) if isinstance(child, tuple)]
        if children and isinstance(value, list) and key.isprintable():
            yield prefix + key, children
        for child in children[:_OBJECTS_SAMPLED] if key.isprintable() else ():
            yield from _lists_of_objects(child, f"{prefix}{key}.")
