"""Reads the cells that hold lists and objects, whichever format they come from.

An object from JSON or from text is a tuple of (key, value) pairs. A dict is a Parquet struct.
"""

import ast
import datetime
import json
import math
import re
import warnings
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import is_unicode, name_key
from pipelines.formats.json_values import JsonNumber, TooDeep, decode_json

# The group is a string in Python's spelling. Anything else that matches is the gap between two dicts.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})\s++(?=\{)""", re.DOTALL)


def parse_nested(text: str, what: str) -> Any:
    """Returns the value that the text spells, as JSON or as a Python literal, or None if it is blank.

    `what` names the value in a message, in the plural.
    """
    if not text.strip():
        return None
    try:
        return decode_json(text)
    except TooDeep as error:
        raise BadFile(str(error)) from None
    except json.JSONDecodeError:
        pass
    try:  # pandas writes a column of lists to CSV in Python's own spelling
        with warnings.catch_warnings(action="ignore"):
            return _with_pairs_for_dicts(_parse_python(text.strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise BadRow(f"{what} are not valid JSON") from None


def _parse_python(text: str) -> object:
    """Parses a Python literal, or a NumPy array of dicts, which is written without commas between them."""
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        if not text.startswith("["):
            raise
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ",", text))


def _with_pairs_for_dicts(value: object) -> object:
    if isinstance(value, dict):
        return _as_pairs(value.items())
    if isinstance(value, int):
        str(value)  # Raises a ValueError for thousands of digits, which only a hexadecimal literal gets this far with.
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, tuple) and _are_pairs(value):
        return _as_pairs(value)
    if isinstance(value, list | tuple):
        return list(map(_with_pairs_for_dicts, value))
    return value


def _as_pairs(items: Iterable[tuple[object, object]]) -> tuple[tuple[object, object], ...]:
    return tuple((_with_pairs_for_dicts(key), _with_pairs_for_dicts(item)) for key, item in items)


def object_fields(item: Any, what: str) -> dict[str, Any]:
    """Returns an object's values by normalised key. `what` names it in a message.

    A struct also has, as nulls, the spellings of a key that other users' rows have. They never hide a value.
    """
    try:
        if isinstance(item, dict):
            return {name_key(key): item[key] for key in sorted(item, key=lambda key: (item[key] is not None, key))}
        if isinstance(item, tuple):
            return {name_key(key): value for key, value in dict(item).items()}
    except (TypeError, ValueError):
        pass
    raise BadRow(f"{what} is not an object")


def to_json_value(value: Any, what: str, in_struct: bool = False) -> Any:
    """Returns the value as `json.loads` would: with dicts, and with numbers as numbers. `what` names it in a message.

    A Parquet column has one type for all rows, so a struct's null members, the order of its members and whether 1 is
    1.0 all follow from other users' rows. So null members are left out, the rest are sorted, and 1.0 becomes 1.
    """
    if isinstance(value, dict):
        return {key: to_json_value(value[key], what, True) for key in sorted(value) if value[key] is not None}
    if isinstance(value, tuple | list):
        is_parquet_map = bool(value) and _are_pairs(value)
        if isinstance(value, list) and not is_parquet_map:
            return [to_json_value(item, what, in_struct) for item in value]
        return {_scalar(str(key), what): to_json_value(item, what, in_struct) for key, item in value}
    scalar = _scalar(value, what)
    return int(scalar) if in_struct and isinstance(scalar, float) and scalar.is_integer() else scalar


def _are_pairs(items: tuple[Any, ...] | list[Any]) -> bool:
    return all(isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | int) for item in items)


def _scalar(value: object, what: str) -> Any:
    if isinstance(value, JsonNumber | Decimal):
        try:
            value = json.loads(str(value))
        except ValueError:  # Python refuses an integer of thousands of digits
            value = math.inf
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, str) and not is_unicode(value):
        raise BadRow(f"there is invalid text in {what}")
    if isinstance(value, float) and math.isnan(value):
        return None
    if value in (math.inf, -math.inf) or not isinstance(value, str | int | float | None):
        raise BadRow(f"there is a value that JSON cannot hold in {what}")
    return value
