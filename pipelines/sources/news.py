"""The `news` source: articles as CC-News and its crawler, news-please, store them.

An article's user is its registered domain, such as `bbc.co.uk` for `news.bbc.co.uk`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import BadFile, BadRow, CellReader, CellValues
from pipelines.formats.containers.compression import COMPRESSED_FORMS
from pipelines.formats.fields import ENCODING_REMEDY, Field, Row, matching_indices
from pipelines.formats.inputs import RecordRange, find_files, plain_name, read_lines
from pipelines.formats.json_lines import cut_json_lines, read_json_lines
from pipelines.formats.json_values import MAX_DEPTH, TooDeep, decode_json
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.formats.spans import FileBatch, batch_files, separate_large_files
from pipelines.formats.typed.arrow import read_arrow
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.domains import parse_excluded_domain, registered_domain
from pipelines.records.record import MAX_RECORD_SIZE, NO_OWNER, Dropped, Record, Source, make_record, malformed

# The field names that each thing goes by. The first that has a value counts.
_URL_NAMES = ("url",)
_TEXT_NAMES = ("maintext", "text")
_HOST_NAMES = ("source_domain", "domain")
_DATE_NAMES = ("date_publish", "date", "timestamp")
_FIELDS = {name: Field(name, "", optional=True) for name in (*_URL_NAMES, *_TEXT_NAMES, *_HOST_NAMES, *_DATE_NAMES)}
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow")
# Hugging Face's `datasets` writes these beside the data.
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_NOT_COVERED = (
    "A publisher with several registered domains counts as a separate user on each, and an article that several "
    "domains carry belongs to each of them."
)


class NewsPart(NamedTuple):
    """A part of the input: a range of one file's articles, or the whole file if `span` is None."""

    file: UPath
    span: RecordRange | None


@dataclass(frozen=True, kw_only=True)
class NewsSource(Source):
    """Reads articles from JSON files of one article each, from JSON lines or arrays, and from Parquet and Arrow."""

    cells: CellReader  # the files' encoding and date order

    def parts(self) -> list[FileBatch]:
        """Returns the files in batches, since a crawl may have a file for each article."""
        return batch_files(self.files)

    def unpack(self, part: FileBatch, scratch: UPath) -> Iterator[FileBatch | NewsPart]:
        """Yields the batch's small files in batches, and its large files cut into ranges where they can be."""
        small_batches, large_files = separate_large_files(part)
        yield from small_batches
        for file in large_files:
            cut_file = cut_parquet if _is_parquet(file) else cut_json_lines
            spans = [] if _is_arrow(file) else cut_file(file, list(_FIELDS.values()), self.cells.encoding)
            if spans:
                yield from (NewsPart(file, span) for span in spans)
            else:
                yield NewsPart(file, None)

    def read(self, part: FileBatch | NewsPart) -> Iterator[Record | Dropped]:
        """Yields a result for each article in the part."""
        if isinstance(part, NewsPart):
            yield from self._read_file(part.file, part.span)
        else:
            for file in part.files:
                yield from self._read_file(file, None)

    def _read_file(self, file: UPath, span: RecordRange | None) -> Iterator[Record | Dropped]:
        for row in _read_rows(file, span, self.cells.encoding):
            result = row if isinstance(row, Dropped) else _to_record(file, row, self.cells)
            if isinstance(result, Dropped):
                result = result._replace(file=str(file))  # a batch has many files, so each drop names its own
            yield result

    def users_named(self, spelling: str) -> list[str]:
        """Returns the registered domain that a line of --exclude-users names."""
        return [parse_excluded_domain(spelling)]


def _is_parquet(file: UPath) -> bool:
    return plain_name(file).endswith(".parquet")


def _is_arrow(file: UPath) -> bool:
    return plain_name(file).endswith(".arrow")


def _read_rows(file: UPath, span: RecordRange | None, encoding: str) -> Iterable[Row | Dropped]:
    """Returns a row for each article, with the values of `_FIELDS`."""
    if span is None and plain_name(file).endswith(".json"):
        text = _read_if_single_article(file, encoding)
        if text is not None:
            return [_parse_single_article(file, text)]
    if _is_arrow(file):
        return read_arrow(file, list(_FIELDS.values()), encoding)
    read_file = read_parquet if _is_parquet(file) else read_json_lines
    return read_file(file, list(_FIELDS.values()), encoding, span)


def _read_if_single_article(file: UPath, encoding: str) -> str | None:
    """Returns the file's text, or None if it holds many articles or is too large for one.

    It holds many if it opens with an array, or if another object opens a later line.
    """
    lines: list[str] = []  # from the first that is not blank
    size = 0
    for line in read_lines(file, encoding):
        if not lines and line.lstrip().startswith("["):
            return None
        if lines and line.startswith("{"):
            return None
        if lines or line.strip():
            lines.append(line)
        size += len(line)
        if size > MAX_RECORD_SIZE:
            return None
    return "".join(lines)


def _parse_single_article(file: UPath, text: str) -> Row | Dropped:
    """Returns the row of a file that is one JSON object.

    A crawl leaves some files empty or cut short. Such a file is one malformed record, and does not stop the job.
    """
    try:
        pairs = decode_json(text)
    except TooDeep:
        raise DataError(f"{file}: JSON is nested over the limit of {MAX_DEPTH} levels. Remove the file.") from None
    except json.JSONDecodeError as error:
        if "\0" in text[:8]:
            return malformed(1, f"not readable text; {ENCODING_REMEDY}")
        problem = f"not valid JSON at column {error.colno}" if text else "the file is empty"
        return malformed(error.lineno, problem)
    if not isinstance(pairs, tuple):  # an object is decoded as a tuple of (key, value) pairs
        return malformed(1, "not a JSON object")
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]
    values_by_field: list[list[object]] = []
    for field in _FIELDS.values():
        values_by_field.append([values[index] for index in matching_indices(field, keys)])
    return Row(1, values_by_field)


def _to_record(file: UPath, row: Row, cells: CellReader) -> Record | Dropped:
    """Returns an article's record, owned by the domain of its URL or else of its host, or why it is dropped."""
    values = dict(zip(_FIELDS, row.values, strict=True))
    for names in (_TEXT_NAMES, _URL_NAMES + _HOST_NAMES):
        if not any(values[name] for name in names):
            return malformed(row.line, f"it has no field {' or '.join(map(repr, names))}")
    try:
        url = _first_text(cells, values, _URL_NAMES)
        host = _first_text(cells, values, _HOST_NAMES)
        text = _first_text(cells, values, _TEXT_NAMES)
    except BadRow as error:
        return malformed(row.line, str(error))
    except BadFile as error:
        raise DataError(f"{file}, line {row.line}: {error}") from None
    for address in (url, host):
        if domain := registered_domain(address):
            return make_record(domain, text, date=_publication_date(cells, values), url=url)
    return Dropped(NO_OWNER)


def _first_text(cells: CellReader, values: Mapping[str, CellValues], names: Sequence[str]) -> str:
    """Returns the text of the first of the named fields that has any, or an empty string."""
    for name in names:
        if text := cells.text(_FIELDS[name], values[name]):
            return text
    return ""


def _publication_date(cells: CellReader, values: Mapping[str, CellValues]) -> datetime | None:
    """Returns the article's date, or None if it is missing, unreadable or ambiguous.

    A crawler copies each date in its page's own style, so one article's date says nothing of how to read another's.
    """
    try:
        return parse_date(_first_text(cells, values, _DATE_NAMES), cells.date_order)
    except (BadDate, BadRow, BadFile):
        return None


def _holds_articles(file: UPath) -> bool:
    return plain_name(file).endswith(_SUFFIXES) and plain_name(file) not in _HUB_METADATA


def open_news(
    inputs: Sequence[PathLike], out: UPath, *, encoding: str = "utf-8", date_order: str | None = None
) -> NewsSource:
    """Returns the source for the article files among the inputs. The keywords are the flags of `prepare news`."""
    description = f"files that end in {', '.join(_SUFFIXES)}, {COMPRESSED_FORMS}"
    files = find_files(inputs, out, _holds_articles, description)
    return NewsSource(
        cells=CellReader(encoding, date_order),
        files=files,
        options={"encoding": encoding, "date_order": date_order},
        unit="registered domain",
        not_covered=(_NOT_COVERED,),
    )
