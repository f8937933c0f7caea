"""The `news` source: articles as CC-News and its crawler, news-please, store them, keyed by registered domain."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.batches import FileBatch, batches, part_by_size
from pipelines.formats.cells import BadFile, BadRow, Cells, Values
from pipelines.formats.fields import ENCODING_REMEDY, Field, Row, matching
from pipelines.formats.inputs import RecordRange, find_files, plain_name, read_lines
from pipelines.formats.json_lines import MAX_DEPTH, TooDeep, cut_json_lines, decode_json, read_json_lines
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.domains import domain_named, registered_domain
from pipelines.records.record import MAX_RECORD_SIZE, NO_OWNER, Dropped, Record, Source, malformed, record

# Of the names for one thing, the first that has a value counts.
_TEXT, _HOST, _DATE = ("maintext", "text"), ("source_domain", "domain"), ("date_publish", "date", "timestamp")
_FIELDS = {name: Field(name, "", optional=True) for name in ("url", *_TEXT, *_HOST, *_DATE)}
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_NOT_COVERED = (
    "A publisher with several registered domains counts as a separate user on each, and an article that several "
    "domains carry belongs to each of them."
)


class Part(NamedTuple):
    file: UPath
    span: RecordRange | None


@dataclass(frozen=True, kw_only=True)
class News(Source):
    cells: Cells

    def parts(self) -> list[FileBatch]:
        return batches(self.files)

    def unpack(self, part: FileBatch, scratch: UPath) -> Iterator[FileBatch | Part]:
        small, large = part_by_size(part)
        yield from small
        for file in large:
            cut = cut_parquet if _is_parquet(file) else cut_json_lines
            spans = cut(file, list(_FIELDS.values()), self.cells.encoding)
            yield from [Part(file, span) for span in spans] or [Part(file, None)]

    def read(self, part: FileBatch | Part) -> Iterator[Record | Dropped]:
        for file, span in [part] if isinstance(part, Part) else [Part(file, None) for file in part.files]:
            for row in _rows(file, span, self.cells.encoding):
                result = row if isinstance(row, Dropped) else _article(file, row, self.cells)
                yield result._replace(file=str(file)) if isinstance(result, Dropped) else result

    def users_named(self, spelling: str) -> list[str]:
        return [domain_named(spelling)]


def _is_parquet(file: UPath) -> bool:
    return plain_name(file).endswith(".parquet")


def _rows(file: UPath, span: RecordRange | None, encoding: str) -> Iterable[Row | Dropped]:
    if span is None and plain_name(file).endswith(".json") and (text := _lone_value(file, encoding)) is not None:
        return [_document(file, text)]
    return (read_parquet if _is_parquet(file) else read_json_lines)(file, list(_FIELDS.values()), encoding, span)


def _lone_value(file: UPath, encoding: str) -> str | None:
    """The file's text, unless it holds many articles: an array, or objects that each open a line."""
    lines: list[str] = []
    size = 0
    for line in read_lines(file, encoding):
        if line.startswith("{") if lines else line.lstrip().startswith("["):
            return None
        if lines or line.strip():
            lines.append(line)
        if (size := size + len(line)) > MAX_RECORD_SIZE:
            return None
    return "".join(lines)


def _document(file: UPath, text: str) -> Row | Dropped:
    """A file that is one article. A crawl leaves some cut short or empty, and each costs only that article."""
    try:
        pairs = decode_json(text)
    except TooDeep:
        raise DataError(f"{file}: JSON is nested over the limit of {MAX_DEPTH} levels. Remove the file.") from None
    except json.JSONDecodeError as error:
        if "\0" in text[:8]:
            return malformed(1, f"not readable text; {ENCODING_REMEDY}")
        return malformed(error.lineno, f"not valid JSON at column {error.colno}" if text else "the file is empty")
    if not isinstance(pairs, tuple):
        return malformed(1, "not a JSON object")
    keys = [key for key, _ in pairs]
    return Row(1, [[pairs[place][1] for place in matching(field, keys)] for field in _FIELDS.values()])


def _article(file: UPath, row: Row, cells: Cells) -> Record | Dropped:
    values = dict(zip(_FIELDS, row.values, strict=True))
    for names in (_TEXT, ("url", *_HOST)):
        if not any(values[name] for name in names):
            return malformed(row.line, f"it has no field {' or '.join(map(repr, names))}")
    try:
        url, host, text = (_first(cells, values, names) for names in (("url",), _HOST, _TEXT))
    except BadRow as error:
        return malformed(row.line, str(error))
    except BadFile as error:
        raise DataError(f"{file}, line {row.line}: {error}") from None
    if domain := registered_domain(url) or registered_domain(host):
        return record(domain, text, date=_date(cells, values), url=url)
    return Dropped(NO_OWNER)


def _first(cells: Cells, values: Mapping[str, Values], names: Sequence[str]) -> str:
    return next(filter(None, (cells.text(_FIELDS[name], values[name]) for name in names)), "")


def _date(cells: Cells, values: Mapping[str, Values]) -> datetime | None:
    """A crawler scrapes dates from pages in each page's own style, so one in doubt is left out and never guessed."""
    try:
        return parse_date(_first(cells, values, _DATE), cells.date_order)
    except (BadDate, BadRow, BadFile):
        return None


def _is_wanted(file: UPath) -> bool:
    return plain_name(file).endswith(_SUFFIXES) and plain_name(file) not in _HUB_METADATA


def open_news(
    inputs: Sequence[PathLike], out: UPath, *, encoding: str = "utf-8", date_order: str | None = None
) -> News:
    description = f"files that end in {', '.join(_SUFFIXES)}, plain or with .gz added"
    files = find_files(inputs, out, _is_wanted, description)
    return News(
        cells=Cells(encoding, date_order),
        files=files,
        options={"encoding": encoding, "date_order": date_order},
        unit="registered domain",
        not_covered=(_NOT_COVERED,),
    )
