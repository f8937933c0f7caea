"""Decodes JSON from a string, or from a file that holds an array of objects or indented objects.

Files are streamed through the standard library's decoder, one object at a time, so that they read exactly as JSON
lines do. A streaming parser such as ijson would not: it respells numbers (the id `12e45` becomes `1.2E+46`), and
refuses a whole file over one NaN or undecodable byte.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import open_bytes, wrong_encoding_error
from pipelines.records.record import MAX_RECORD_SIZE, truncated_error

MAX_DEPTH = 100
_CHUNK_CHARS = 1 << 20
_HEAD_BYTES = 1 << 12
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\[|\{[ \t]*[\r\n]")


class JsonNumber(str):
    """A number, as the JSON spells it."""

    __slots__ = ()


_DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=lambda _: None, object_pairs_hook=tuple, strict=False
)

JsonObject = tuple[tuple[str, Any], ...]  # its (key, value) pairs, in order


class TooDeep(Exception):
    """The JSON is nested more than MAX_DEPTH levels deep."""

    def __init__(self) -> None:
        super().__init__(f"JSON is nested over the limit of {MAX_DEPTH} levels. Flatten it.")


def decode_json(text: str) -> Any:
    """Returns the one JSON value in `text`, or raises JSONDecodeError or TooDeep.

    Numbers stay strings, of the class `JsonNumber`, so a long id loses no digits. Objects become tuples of pairs, so a
    repeated key loses no value. NaN and the infinities become None, and a string may hold raw control characters.
    """
    try:
        value = _DECODER.decode(text)
        _check_depth(value, text)
    except RecursionError:
        raise TooDeep from None
    return value


def _check_depth(value: object, text: str) -> None:
    """Raises TooDeep if `value`, decoded from `text`, is too deep. Text with few brackets needs no walk."""
    if text.count("{") + text.count("[") > MAX_DEPTH and _nesting_depth(value) > MAX_DEPTH:
        raise TooDeep


def _nesting_depth(value: object) -> int:
    if isinstance(value, tuple):
        children = [child for _, child in value]
    elif isinstance(value, list):
        children = value
    else:
        return 0
    return 1 + max(map(_nesting_depth, children), default=0)


def has_one_object_per_line(file: UPath, encoding: str) -> bool:
    """Returns whether the file is JSON lines, going by its start: it opens neither an array nor an indented object."""
    with open_bytes(file, lambda: 1) as stream:
        head = stream.read(_HEAD_BYTES).decode(encoding, "replace").lstrip("\ufeff \t\r\n")
    return not _ARRAY_OR_INDENTED_OBJECT.match(head)


def read_objects(file: UPath, encoding: str) -> Iterator[tuple[int, JsonObject]]:
    """Yields each outermost object of the file, with the number of the line on which it starts.

    Any fault raises DataError, because no line break marks where the next object begins.
    """
    scanner = _ObjectScanner(file, encoding)
    with open_bytes(file, lambda: scanner.line) as stream:
        yield from scanner.scan(io.TextIOWrapper(stream, encoding, errors="surrogateescape"))


class _ObjectScanner:
    """Decodes objects from a buffer of text, and reads more whenever the next one does not decode."""

    def __init__(self, file: UPath, encoding: str) -> None:
        self._file = file
        self._encoding = encoding
        self._buffer = ""
        self._position = 0  # in the buffer, of the first character not yet consumed
        self.line = 1  # in the file, of that character
        self._open_arrays = 0

    def scan(self, stream: IO[str]) -> Iterator[tuple[int, JsonObject]]:
        while True:
            self._skip_to_object()
            try:
                json_object, end = _DECODER.raw_decode(self._buffer, self._position)
                _check_depth(json_object, self._buffer[self._position : end])
            except (RecursionError, TooDeep):
                raise DataError(f"{self._file}, line {self.line}: {TooDeep()}") from None
            except json.JSONDecodeError as error:
                if self._read_more(stream):
                    continue
                if self._position == len(self._buffer):
                    break
                raise self._invalid_json_error(error.pos) from None
            yield self.line, json_object
            self.line += self._buffer.count("\n", self._position, end)
            self._position = end
        if self._open_arrays > 0:
            raise truncated_error(self._file, self.line, "its array never closes")

    def _skip_to_object(self) -> None:
        """Moves past space, commas and array brackets, to the next object or the end of the buffer."""
        match = _BETWEEN_OBJECTS.match(self._buffer, self._position)
        skipped = match[0] if match else ""
        self._position += len(skipped)
        self.line += skipped.count("\n")
        self._open_arrays += skipped.count("[") - skipped.count("]")
        if self._buffer[self._position : self._position + 1] not in ("{", ""):
            raise DataError(
                f"{self._file}, line {self.line}: not a JSON object. Give an array of objects, or one a line."
            )

    def _read_more(self, stream: IO[str]) -> bool:
        """Extends the buffer. Returns False if the file has ended, or the unfinished object is already too large."""
        pending_chars = len(self._buffer) - self._position
        if pending_chars > MAX_RECORD_SIZE:
            return False
        try:
            # The buffer at least doubles, so a large object is decoded anew only a few times.
            chunk = stream.read(max(_CHUNK_CHARS, pending_chars))
        except UnicodeError:
            raise wrong_encoding_error(self._file, self.line, self._encoding) from None
        if not chunk:
            return False
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True

    def _invalid_json_error(self, fault_position: int) -> DataError:
        fault_line = self.line + self._buffer.count("\n", self._position, fault_position)
        return DataError(
            f"{self._file}, line {fault_line}: the JSON is invalid or truncated, or an object is over the limit of "
            f"{MAX_RECORD_SIZE >> 20} MiB. Export it again, best with one object a line."
        )
