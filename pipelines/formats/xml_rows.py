"""Streams the `<row .../>` elements of a Stack Exchange dump, carrying on past broken ones."""

import codecs
import re
from collections.abc import Iterator
from typing import NoReturn
from xml.parsers import expat

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.inputs import open_bytes
from pipelines.formats.spans import FileSegment, FileSpan, read_segments
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, malformed, truncated_error

MAX_DEPTH = 100  # a dump has two levels
# A raw "<" cannot occur in an attribute, so outside comments this finds rows and nothing else.
_ROW_START = re.compile(rb"<row\s")
_ROW_START_IN_UTF16 = re.compile(rb"<\0r\0o\0w\0\s\0")
# XML forbids these characters, and the dumps hold them as people pasted them. A NUL is left to show a damaged file.
_CONTROL_CHARACTERS = bytes([*range(1, 9), 11, 12, *range(14, 32)])
_FORBIDDEN_REFERENCE = re.compile(
    rb"&#(?:x0*+(?:[1-8bcef]|1[0-9a-f]|fff[ef])|0*+(?:[1-8]|1[124-9]|2[0-9]|3[01]|6553[45]));", re.IGNORECASE
)
# A character beyond U+FFFF, such as an emoji, that is written as its two halves in UTF-16.
_SURROGATE_PAIR = re.compile(rb"&#x([dD][89abAB][0-9a-fA-F]{2});&#x([dD][c-fC-F][0-9a-fA-F]{2});")

XmlRow = tuple[int, dict[str, str]]  # a line number and the attributes


class _RowParser:
    """Collects the rows under the element `root`, from XML that is fed to it one segment at a time.

    `encoding` overrides the file's own declaration.
    """

    def __init__(self, file: UPath, root: str, encoding: str | None = None) -> None:
        self._file = file
        self._root = root
        self._encoding = encoding
        self.rows: list[dict[str, str]] = []  # the attributes of each row, until the caller clears them
        self.root_opened = False
        self.root_closed = False
        self.restart()

    def restart(self) -> None:
        """Starts a new Expat parser, inside the root if that has opened. Expat cannot carry on after an error."""
        self._expat = expat.ParserCreate(self._encoding)
        self._depth = int(self.root_opened)
        if self.root_opened:
            self._expat.Parse(f"<{self._root}>".encode())
        self._expat.XmlDeclHandler = self._on_xml_declaration
        self._expat.EntityDeclHandler = self._refuse_declaration
        self._expat.AttlistDeclHandler = self._refuse_declaration
        self._expat.StartElementHandler = self._on_element_start
        self._expat.EndElementHandler = self._on_element_end
        # Newer versions of Expat may put off parsing, and each segment must be parsed as it is fed.
        if hasattr(self._expat, "SetReparseDeferralEnabled"):
            self._expat.SetReparseDeferralEnabled(False)

    def feed(self, segment: bytes, line: int) -> str | None:
        """Parses a segment, adds its rows to `rows`, and returns what is wrong with it, if anything."""
        self._line = line
        try:
            self._expat.Parse(segment)
        except expat.ExpatError as error:
            if not self.root_opened:
                problem = expat.ErrorString(error.code)
                raise DataError(f"{self._file}, line {line}: not an XML dump ({problem}). Download it again.") from None
            self.restart()
            return expat.ErrorString(error.code)
        except DataError:
            raise
        except (LookupError, ValueError):
            raise DataError(f"{self._file}, line 1: its encoding cannot be read. Save it as UTF-8.") from None
        return None

    def _on_xml_declaration(self, version: str, encoding: str | None, standalone: int) -> None:
        self._encoding = self._encoding or encoding

    def _refuse_declaration(self, *_: object) -> NoReturn:
        raise DataError(
            f"{self._file}, line {self._expat.CurrentLineNumber}: an entity or attribute declaration is refused, "
            "because it can expand without limit. Stack Exchange dumps have none: remove it."
        )

    def _on_element_start(self, name: str, attributes: dict[str, str]) -> None:
        if not self.root_opened and name.lower() != self._root:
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
        self.root_opened = True
        self.root_closed = False
        if name == "row":
            self.rows.append(attributes)

    def _on_element_end(self, name: str) -> None:
        self._depth -= 1
        self.root_closed = name.lower() == self._root


def check_start(file: UPath, root: str, start: bytes) -> None:
    """Refuses a wrong kind of file, or one that declares entities, by its first bytes."""
    _RowParser(file, root).feed(start, 1)


def read_rows(span: FileSpan, root: str) -> Iterator[XmlRow | Dropped]:
    """Yields the line and attributes of each row that starts in the span, and a Dropped for each broken one.

    `root` is the lower-case name of the element around the rows, such as `posts`.
    """
    with open_bytes(span.data, lambda: 1) as stream:
        is_utf16 = stream.read(2) == codecs.BOM_UTF16_LE  # as Windows writes it; XML requires the mark
    parser = _parser_at_start_of(span, root, is_utf16)
    unfinished_line = None  # of a row that has given neither its attributes nor an error yet
    line = 1
    for line, segment, ends_file in _read_row_segments(span, is_utf16):
        problem = parser.feed(segment, line)
        if problem and unfinished_line and not parser.rows:
            # A row that is cut short only shows as an error in the next one, which is then parsed again.
            yield malformed(unfinished_line, "the row is cut short")
            problem = parser.feed(segment, line)
        yield from ((line, row) for row in parser.rows)
        if problem:
            yield malformed(line, f"not valid XML ({problem})")
        is_unfinished = segment.startswith(b"<row") and not problem and not parser.rows
        unfinished_line = line if is_unfinished else None
        parser.rows.clear()
        if ends_file and not parser.root_closed and not segment.rstrip().lower().endswith(f"</{root}>".encode()):
            raise truncated_error(span.file, line, f"</{root}> is missing")
    if parser.root_closed:
        return
    # One more row shows whether the last was cut short, or lies in a comment that is still open.
    problem = parser.feed(b"<row />", line)
    if problem and unfinished_line:
        yield malformed(unfinished_line, "the row is cut short")
    elif not problem and not parser.rows:
        raise DataError(f"{span.file}, line {line}: an XML comment around the rows is open here. Remove the comment.")


def _parser_at_start_of(span: FileSpan, root: str, is_utf16: bool) -> _RowParser:
    """Returns a parser that is ready for the span. For a later span it knows the encoding and is inside the root."""
    parser = _RowParser(span.file, root, "utf-8" if is_utf16 else None)
    if span.start:
        whole_file = FileSpan(span.name, span.data)
        top_of_file = next(_read_row_segments(whole_file, is_utf16))  # it names the encoding
        parser.feed(top_of_file.data, 1)
        parser.root_opened = True
        parser.rows.clear()
        parser.restart()
    return parser


def _read_row_segments(span: FileSpan, is_utf16: bool) -> Iterator[FileSegment]:
    """Yields the span's bytes, cut where each row starts, in UTF-8 if it was UTF-16, and without control characters.

    A lone surrogate is passed on, for the parser to refuse its row.
    """
    row_start = _ROW_START_IN_UTF16 if is_utf16 else _ROW_START
    for segment in read_segments(span, row_start, MAX_RECORD_SIZE):
        if is_utf16:
            text, _ = codecs.utf_16_le_decode(segment.data, "surrogatepass")
            segment = segment._replace(data=text.encode(errors="surrogatepass"))
        if segment.data.startswith(b"<row"):
            segment = segment._replace(data=_without_forbidden_characters(segment.data))
        yield segment


def _without_forbidden_characters(row: bytes) -> bytes:
    """Returns the row without the characters that XML forbids, whether they are written out or as references."""
    row = _FORBIDDEN_REFERENCE.sub(b"", row.translate(None, _CONTROL_CHARACTERS))
    return _SURROGATE_PAIR.sub(_join_surrogates, row)


def _join_surrogates(pair: re.Match[bytes]) -> bytes:
    character = bytes.fromhex((pair[1] + pair[2]).decode()).decode("utf-16-be")
    return b"&#%d;" % ord(character)
