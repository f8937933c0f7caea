"""Decodes JSON from a string, or from a file that holds an array of objects, indented objects, or objects in objects.

Files are streamed through the standard library's decoder, one object at a time, so that they read exactly as JSON
lines do. A streaming parser such as ijson would not: it respells numbers (the id `12e45` becomes `1.2E+46`), and
refuses a whole file over one NaN or undecodable byte.
"""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.formats.fields import name_key
from pipelines.formats.inputs import open_bytes, wrong_encoding_error
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, RecordTooLarge, malformed, truncated_error

MAX_DEPTH = 100
_CHUNK_CHARS = 1 << 20
_HEAD_BYTES = 1 << 12
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\[|\{[ \t]*[\r\n]")
_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_KEYS_LISTED = 40  # in a message


class JsonNumber(str):
    """A number, as the JSON spells it."""

    __slots__ = ()


_DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=lambda _: None, object_pairs_hook=tuple, strict=False
)

JsonObject = tuple[tuple[str, Any], ...]  # its (key, value) pairs, in order
NumberedObjects = Iterator[tuple[int, JsonObject] | Dropped]  # each with its line, or else why there is none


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
    text = _JsonText(file, encoding)
    with text.opened():
        for line in _starts_of_objects(text):
            yield line, text.decode()


def read_inner_objects(file: UPath, encoding: str, name: str) -> NumberedObjects:
    """Yields the objects that the file's outermost objects hold in the field `name`, each with its line.

    The dots in a name such as `chats.list.messages` lead through objects, and through lists of them. Only one inner
    object is in memory at a time, so an outer one may have any size. Invalid JSON raises DataError.
    """
    text = _JsonText(file, encoding)
    with text.opened():
        yield from _InnerObjectScanner(text, name).scan()


class _JsonText:
    """A position in a file of JSON, with a buffer of the text after it that grows when a value does not fit."""

    def __init__(self, file: UPath, encoding: str) -> None:
        self.file = file
        self.line = 1  # of the first character not yet consumed
        self._encoding = encoding
        self._stream: IO[str] = io.StringIO()
        self._buffer = ""
        self._position = 0  # of that character in the buffer

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with open_bytes(self.file, lambda: self.line) as stream:
            self._stream = io.TextIOWrapper(stream, self._encoding, errors="surrogateescape")
            yield

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Consumes and returns the run of characters that the pattern matches."""
        skipped = ""
        while True:
            match = pattern.match(self._buffer, self._position)
            if match and match[0]:
                skipped += match[0]
                self._advance(match.end())
            if self._position < len(self._buffer) or not self._read_more():
                return skipped

    def peek(self) -> str:
        """Consumes any space, and returns the next character, or "" at the end of the file."""
        char = self._buffer[self._position : self._position + 1]
        if char and char in '{}[]",:':
            return char
        self.skip(_SPACE)
        return self._buffer[self._position : self._position + 1]

    def take(self, char: str) -> bool:
        """Consumes the character if it comes next, and returns whether it did."""
        is_next = self.peek() == char
        self._position += is_next
        return is_next

    def decode(self) -> Any:
        """Consumes and returns the value that starts here."""
        while True:
            try:
                value, end = self._decode_buffered()
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                raise self.invalid_json_error(error.pos) from None
            may_go_on = isinstance(value, JsonNumber) and end + len("e+") >= len(self._buffer)
            if not (may_go_on and self._read_more()):
                self._advance(end)
                return value

    def skip_buffered_value(self) -> bool:
        """Consumes the object or list that starts here if all of it is in the buffer, and returns whether it did."""
        try:
            _, end = self._decode_buffered()
        except json.JSONDecodeError:
            return False
        self._advance(end)
        return True

    def _decode_buffered(self) -> tuple[Any, int]:
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._position)
            _check_depth(value, self._buffer[self._position : end])
        except (RecursionError, TooDeep):
            raise self.too_deep_error() from None
        return value, end

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Extends the buffer. Returns False if the file has ended, or the unfinished value is already too large."""
        pending_chars = len(self._buffer) - self._position
        if pending_chars > MAX_RECORD_SIZE:
            return False
        try:
            # The buffer at least doubles, so a large value is decoded anew only a few times.
            chunk = self._stream.read(max(_CHUNK_CHARS, pending_chars))
        except UnicodeError:
            raise wrong_encoding_error(self.file, self.line, self._encoding) from None
        if not chunk:
            return False
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True

    def too_deep_error(self) -> DataError:
        return DataError(f"{self.file}, line {self.line}: {TooDeep()}")

    def invalid_json_error(self, fault_position: int | None = None) -> DataError:
        fault_line = self.line + self._buffer.count("\n", self._position, fault_position or self._position)
        may_be_too_large = len(self._buffer) - self._position > MAX_RECORD_SIZE
        return (RecordTooLarge if may_be_too_large else DataError)(
            f"{self.file}, line {fault_line}: the JSON is invalid or truncated, or an object is over the limit of "
            f"{MAX_RECORD_SIZE >> 20} MiB. Export it again, best with one object a line."
        )

    def not_an_object_error(self) -> DataError:
        return DataError(f"{self.file}, line {self.line}: not a JSON object. Give an array of objects, or one a line.")


def _starts_of_objects(text: _JsonText) -> Iterator[int]:
    """Moves to each outermost object in turn, and yields its line. The caller must then consume the object."""
    open_arrays = 0
    while True:
        skipped = text.skip(_BETWEEN_OBJECTS)
        open_arrays += skipped.count("[") - skipped.count("]")
        next_char = text.peek()
        if not next_char:
            break
        if next_char != "{":
            raise text.not_an_object_error()
        yield text.line
    if open_arrays > 0:
        raise truncated_error(text.file, text.line, "its array never closes")


class _InnerObjectScanner:
    """Walks through JSON down to the field `name`, and decodes only the objects that it holds."""

    def __init__(self, text: _JsonText, name: str) -> None:
        self._text = text
        self._name = name
        self._has_field = False
        self._other_keys: dict[str, None] = {}  # an ordered set, for the message

    def scan(self) -> NumberedObjects:
        has_objects = False
        for _ in _starts_of_objects(self._text):
            has_objects = True
            yield from self._search_object(name_key(self._name), depth=1)
        if has_objects and not self._has_field:
            raise DataError(
                f"{self._text.file} has no field {self._name!r}. Fields found: "
                f"{', '.join(map(quoted, self._other_keys)) or 'none'}. "
                "Name the one that holds the records with --records-field."
            )

    def _search(self, path: str, depth: int) -> NumberedObjects:
        """Consumes a value, and yields the objects at `path` in it. An empty path means the value, or its items."""
        text = self._text
        opening = text.peek()
        if opening == "[":
            for _ in self._members("[", "]", depth):
                yield from self._search(path, depth + 1)
        elif opening == "{" and path:
            yield from self._search_object(path, depth)
        else:
            line = text.line
            value = text.decode()
            if isinstance(value, tuple):
                yield line, value
            elif value is not None:
                yield malformed(line, "not a JSON object")

    def _search_object(self, path: str, depth: int) -> NumberedObjects:
        """Consumes an object, and yields those at `path` in it. If it lacks that field, it is itself malformed."""
        line = self._text.line
        is_on_path = False
        for _ in self._members("{", "}", depth):
            key = self._read_key()
            plain_key = name_key(key)
            if path == plain_key or path.startswith(f"{plain_key}."):
                is_on_path = True
                self._has_field |= path == plain_key
                yield from self._search(path[len(plain_key) + 1 :], depth + 1)
            else:
                if len(self._other_keys) < _MAX_KEYS_LISTED:
                    self._other_keys[key] = None
                self._skip_value(depth + 1)
        if not is_on_path:
            yield malformed(line, f"an object lacks {self._name!r}, which --records-field names")

    def _skip_value(self, depth: int) -> None:
        """Consumes a value of any size."""
        opening = self._text.peek()
        if opening not in ("{", "["):
            self._text.decode()
        elif not self._text.skip_buffered_value():
            for _ in self._members(opening, "}" if opening == "{" else "]", depth):
                if opening == "{":
                    self._read_key()
                self._skip_value(depth + 1)

    def _members(self, opening: str, closing: str, depth: int) -> Iterator[None]:
        """Consumes the punctuation of a list or an object, and yields wherever the caller must consume a member."""
        text = self._text
        if depth > MAX_DEPTH:
            raise text.too_deep_error()
        text.take(opening)
        if text.take(closing):
            return
        yield
        while text.take(","):
            yield
        if not text.take(closing):
            raise text.invalid_json_error()

    def _read_key(self) -> str:
        """Consumes a key and its colon."""
        if self._text.peek() != '"':
            raise self._text.invalid_json_error()
        key: str = self._text.decode()
        if not self._text.take(":"):
            raise self._text.invalid_json_error()
        return key
