"""Streams the `<row .../>` elements of a Stack Exchange dump, carrying on past broken ones."""

import codecs
import re
from collections.abc import Iterator
from typing import NoReturn
from xml.parsers import expat

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import open_bytes
from pipelines.formats.spans import FileSpan, Piece, pieces
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, malformed, truncated

MAX_DEPTH = 100  # a dump has two levels
# A raw "<" cannot occur in an attribute, so outside comments this finds rows and nothing else.
_ROW = re.compile(rb"<row\s")
_ROW_IN_UTF16 = re.compile(rb"<\0r\0o\0w\0\s\0")

XmlRow = tuple[int, dict[str, str]]  # a line number and the attributes


class _Parser:
    def __init__(self, file: UPath, root: str, encoding: str | None = None) -> None:
        """`encoding` overrides the file's own declaration."""
        self._file, self._root = file, root
        self._encoding = encoding
        self.rows: list[dict[str, str]] = []
        self.opened = self.closed = False
        self.restart()

    def restart(self) -> None:
        """Expat stops for good at an error, so a new one takes over, already inside the root."""
        self._expat = expat.ParserCreate(self._encoding)
        self._depth = int(self.opened)
        if self.opened:
            self._expat.Parse(f"<{self._root}>".encode())
        self._expat.XmlDeclHandler = self._declaration
        self._expat.EntityDeclHandler = self._expat.AttlistDeclHandler = self._entity
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end
        if hasattr(self._expat, "SetReparseDeferralEnabled"):
            self._expat.SetReparseDeferralEnabled(False)

    def feed(self, piece: bytes, line: int) -> str | None:
        """Adds to `rows`, and returns what is wrong with the piece, if anything."""
        self._line = line
        try:
            self._expat.Parse(piece)
        except expat.ExpatError as error:
            if not self.opened:
                problem = expat.ErrorString(error.code)
                raise DataError(f"{self._file}, line {line}: not an XML dump ({problem}). Download it again.") from None
            self.restart()
            return expat.ErrorString(error.code)
        except DataError:
            raise
        except (LookupError, ValueError):
            raise DataError(f"{self._file}, line 1: its encoding cannot be read. Save it as UTF-8.") from None
        return None

    def _declaration(self, version: str, encoding: str | None, standalone: int) -> None:
        self._encoding = self._encoding or encoding

    def _entity(self, *_: object) -> NoReturn:
        raise DataError(
            f"{self._file}, line {self._expat.CurrentLineNumber}: an entity or attribute declaration is refused, "
            "because it can expand without limit. Stack Exchange dumps have none: remove it."
        )

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if not self.opened and name.lower() != self._root:
            raise DataError(
                f"{self._file}, line {self._expat.CurrentLineNumber}: found <{name[:60]}> where "
                f"<{self._root}> belongs. Give the file from a Stack Exchange dump, under its own name."
            )
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise DataError(
                f"{self._file}, line {self._line}: XML is nested over the limit of {MAX_DEPTH} levels. "
                "Give the file as the dump has it."
            )
        self.opened, self.closed = True, False
        if name == "row":
            self.rows.append(attributes)

    def _end(self, name: str) -> None:
        self._depth -= 1
        self.closed = name.lower() == self._root


def check_start(file: UPath, root: str, start: bytes) -> None:
    """Refuses a wrong kind of file, or one that declares entities, by its first bytes."""
    _Parser(file, root).feed(start, 1)


def _pieces(span: FileSpan, utf16: bool) -> Iterator[Piece]:
    """UTF-16 comes out as UTF-8. A lone surrogate is passed on, for the parser to refuse its row."""
    for piece in pieces(span, _ROW_IN_UTF16 if utf16 else _ROW, MAX_RECORD_SIZE):
        if utf16:
            text, _ = codecs.utf_16_le_decode(piece.data, "surrogatepass")
            piece = piece._replace(data=text.encode(errors="surrogatepass"))
        yield piece


def read_rows(span: FileSpan, root: str) -> Iterator[XmlRow | Dropped]:
    with open_bytes(span.data, lambda: 1) as stream:
        utf16 = stream.read(2) == codecs.BOM_UTF16_LE  # as Windows writes it; XML requires the mark
    parser = _Parser(span.file, root, "utf-8" if utf16 else None)
    if span.start:
        # The top of the file names the encoding.
        parser.feed(next(_pieces(FileSpan(span.name, span.data), utf16)).data, 1)
        parser.opened = True
        parser.rows.clear()
        parser.restart()
    unfinished = 0  # the line of a piece that has given neither a row nor an error yet
    line = 1
    for line, piece, ends_file in _pieces(span, utf16):
        problem = parser.feed(piece, line)
        if problem and unfinished and not parser.rows:
            # A row that is cut short only shows as an error in the next one.
            yield malformed(unfinished, "the row is cut short")
            problem = parser.feed(piece, line)
        yield from ((line, row) for row in parser.rows)
        if problem:
            yield malformed(line, f"not valid XML ({problem})")
        unfinished = line if piece.startswith(b"<row") and not problem and not parser.rows else 0
        parser.rows.clear()
        if ends_file and not parser.closed and not piece.rstrip().lower().endswith(f"</{root}>".encode()):
            raise truncated(span.file, line, f"</{root}> is missing")
    if parser.closed:
        return
    # One more row shows whether the last was cut short, or lies in a comment that is still open.
    problem = parser.feed(b"<row />", line)
    if problem and unfinished:
        yield malformed(unfinished, "the row is cut short")
    elif not problem and not parser.rows:
        raise DataError(f"{span.file}, line {line}: an XML comment around the rows is open here. Remove the comment.")
