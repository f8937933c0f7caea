"""Decodes JSON within the limits, from a string or from a file that is an array of objects or indented ones."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import not_text, open_bytes
from pipelines.records.record import MAX_RECORD_SIZE, truncated

MAX_DEPTH = 100
_CHUNK = 1 << 20
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")

# Numbers keep their spelling, so a long id loses no digits. Objects become tuples of pairs, so a
# repeated key loses no value.
_decoder = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=tuple, strict=False
)

Pairs = tuple[tuple[str, Any], ...]


class TooDeep(Exception):
    def __init__(self) -> None:
        super().__init__(f"JSON is nested over the limit of {MAX_DEPTH} levels. Flatten it.")


def decode_json(text: str) -> Any:
    try:
        return _if_shallow(_decoder.decode(text), text)
    except RecursionError:
        raise TooDeep from None


def _if_shallow(value: Any, text: str) -> Any:
    if text.count("{") + text.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise TooDeep
    return value


def _depth(value: object) -> int:
    if isinstance(value, tuple):
        value = [inner for _, inner in value]
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def read_objects(file: UPath, encoding: str) -> Iterator[tuple[int, Pairs]]:
    """Each object with its first line's number. No line marks where the next begins, so any fault stops the file."""
    line, text, at, open_arrays = 1, "", 0, 0
    with open_bytes(file, lambda: line) as stream:
        source = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        while True:
            between = match[0] if (match := _BETWEEN_OBJECTS.match(text, at)) else ""
            at, line = at + len(between), line + between.count("\n")
            open_arrays += between.count("[") - between.count("]")
            if text[at : at + 1] not in ("{", ""):
                raise DataError(f"{file}, line {line}: not a JSON object. Give an array of objects, or one a line.")
            try:
                pairs, end = _decoder.raw_decode(text, at)
                yield line, _if_shallow(pairs, text[at:end])
                at, line = end, line + text.count("\n", at, end)
            except (RecursionError, TooDeep):
                raise DataError(f"{file}, line {line}: {TooDeep()}") from None
            except json.JSONDecodeError as error:
                try:
                    more = source.read(max(_CHUNK, len(text) - at)) if len(text) - at <= MAX_RECORD_SIZE else ""
                except UnicodeError:
                    raise not_text(file, line, encoding) from None
                if not more and at == len(text):
                    break
                if not more:
                    fault = line + text.count("\n", at, error.pos)
                    raise DataError(
                        f"{file}, line {fault}: the JSON is invalid or truncated, or an object is over the limit of "
                        f"{MAX_RECORD_SIZE >> 20} MiB. Export it again, best with one object a line."
                    ) from None
                text, at = text[at:] + more, 0
    if open_arrays > 0:
        raise truncated(file, line, "its array never closes")


def holds_lines(file: UPath, encoding: str) -> bool:
    """Whether the file has an object a line, and is neither an array nor indented."""
    with open_bytes(file, lambda: 1) as stream:
        head = stream.read(1 << 12).decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    return not re.match(r"\[|\{[ \t]*[\r\n]", head)
