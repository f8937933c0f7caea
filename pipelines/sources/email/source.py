"""The `email` source: folders of messages, mbox files and the Enron CSV, keyed by sender."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.paths import PathLike, locate
from pipelines.formats.archives import Packed, unpack
from pipelines.formats.batches import FileBatch, batches, part_by_size
from pipelines.formats.cells import BadFile, BadRow, Cells
from pipelines.formats.delimited import cut_delimited, read_delimited
from pipelines.formats.fields import Field, MissingField, is_unicode
from pipelines.formats.inputs import RecordRange, find_files, open_bytes, plain_name
from pipelines.formats.mbox import MAX_MESSAGE_SIZE, is_mbox, read_messages
from pipelines.formats.spans import FileSpan, spans
from pipelines.records.record import (
    BOT,
    MALFORMED,
    MAX_RECORD_SIZE,
    NO_OWNER,
    Dropped,
    Record,
    Source,
    record,
    too_large,
)
from pipelines.sources.email import mail_message as mail
from pipelines.sources.email.aliases import read_aliases

ONLY_QUOTED = "only_quoted"

# Mail has no usual extension, so what is known not to be a message is listed instead.
_NOT_MAIL = re.compile(
    r".*\.(?:msf|dat|json|plist|sqlite|cats|md|pst|ost|msg|emlx|zip|7z|tar|tgz|bz2|xz)"
    r"|(?:dovecot|courierimap).*(?<!\.eml)(?<!\.mbox)|(?:readme|licen[cs]e)(?:\.txt)?"
    r"|maildirfolder|maildirsize|subscriptions|table_of_contents"
)
_START_BYTES = 1 << 12
_QUOTED = (
    "Quoted and forwarded mail was removed by its usual markers. Text that a sender pasted, retold or quoted "
    "without such a marker stays as the sender's, and its author is not protected there."
)
_ADDRESSES = "A person who sends mail from several addresses counts as a separate user for each"
_COLUMNS = [Field("message", "")]  # of the Enron CSV


class CsvPart(NamedTuple):
    file: UPath
    rows: RecordRange | None


@dataclass(frozen=True, kw_only=True)
class Mail(Source):
    aliases: Mapping[str, str]
    cells: Cells  # how a CSV is spelt

    def parts(self) -> list[FileBatch]:
        return batches(self.files)

    def unpack(self, part: FileBatch, scratch: UPath) -> Iterator[FileBatch | FileSpan | CsvPart]:
        small, large = part_by_size(part)
        yield from small
        for file in large:
            if _is_csv(file):
                with _explained(file):
                    cut = cut_delimited(file, _COLUMNS, self.cells.encoding)
                yield from [CsvPart(file, rows) for rows in cut] or [CsvPart(file, None)]
            elif _holds_mbox(file):
                yield from spans(file, unpack(Packed(file), scratch, lambda start: None))
            else:
                yield FileBatch((file,))

    def read(self, part: FileBatch | FileSpan | CsvPart) -> Iterator[Record | Dropped]:
        if isinstance(part, FileSpan):
            yield from (self._record(part.file, *message) for message in read_messages(part))
        elif isinstance(part, CsvPart):
            yield from self._read_csv(*part)
        else:
            for file in part.files:
                yield from self._read_csv(file, None) if _is_csv(file) else self._read_file(file)

    def _read_file(self, file: UPath) -> Iterator[Record | Dropped]:
        with open_bytes(file, lambda: 1) as stream:
            start = stream.read(_START_BYTES)
            data = None if is_mbox(start) else start + stream.read(MAX_MESSAGE_SIZE)
        if data is None:
            yield from self.read(FileSpan(file, file))
        elif len(data) > MAX_MESSAGE_SIZE:
            raise DataError(f"{file}: a message is over the limit of {MAX_MESSAGE_SIZE >> 20} MiB. Remove it.")
        else:
            yield self._record(file, 1, data)

    def _read_csv(self, file: UPath, rows: RecordRange | None) -> Iterator[Record | Dropped]:
        with _explained(file):
            for row in read_delimited(file, _COLUMNS, self.cells.encoding, rows):
                if isinstance(row, Dropped):
                    yield row._replace(file=str(file))
                    continue
                try:
                    text = self.cells.text(_COLUMNS[0], row.values[0])
                except BadFile as error:
                    raise DataError(f"{file}, line {row.line}: {error}") from None
                except BadRow as error:
                    yield Dropped(MALFORMED, row.line, str(error), str(file))
                else:
                    yield self._record(file, row.line, text.encode(), transcoded=True)

    def _record(self, file: UPath, line: int, data: bytes, transcoded: bool = False) -> Record | Dropped:
        try:
            message = mail.parse_message(data)
            if (address := mail.sender(message)) is None:
                return Dropped(NO_OWNER)
            if mail.is_bounce(message, address):
                return Dropped(BOT)
            if not is_unicode(body := mail.body(message, transcoded)):
                raise mail.BadMessage("it is not valid text in its character set")
        except mail.BadMessage as error:
            return Dropped(MALFORMED, line, f"cannot be read as a mail: {error}", str(file))
        if len(body) > MAX_RECORD_SIZE:
            raise too_large(file, line)
        own = mail.without_quotations(message, body)
        if body.strip() and not own:
            return Dropped(ONLY_QUOTED)
        return record(self.aliases.get(address, address), own, date=mail.date(message))

    def users_named(self, spelling: str) -> list[str]:
        if (address := mail.address_key(spelling)) is None:
            raise ValueError(f"{quoted(spelling)} is not a mail address")
        return [self.aliases.get(address, address)]


def _is_csv(file: UPath) -> bool:
    return plain_name(file).endswith((".csv", ".tsv"))


@contextlib.contextmanager
def _explained(file: UPath) -> Iterator[None]:
    try:
        yield
    except MissingField:
        raise DataError(
            f"{file} has no column 'message' of whole messages, as the Enron CSV has. "
            "If senders and texts have columns of their own, use the source table, which keeps quotations."
        ) from None


def _holds_mbox(file: UPath) -> bool:
    with open_bytes(file, lambda: 1) as stream:
        return is_mbox(stream.read(_START_BYTES))


def open_email(
    inputs: Sequence[PathLike], out: UPath, *, aliases: PathLike | None = None, encoding: str = "utf-8"
) -> Mail:
    description = "folders of RFC 822 messages, mbox files, or a .csv with a column 'message'; unpack archives first"
    files = find_files(inputs, out, lambda file: not _NOT_MAIL.fullmatch(plain_name(file)), description)
    listed = None if aliases is None else locate(aliases)
    return Mail(
        aliases={} if listed is None else read_aliases(listed),
        cells=Cells(encoding, None),
        files=[file for file in files if file != listed],
        options={"aliases": None if listed is None else str(listed), "encoding": encoding},
        unit="sender's mail address" if listed is None else "mail sender, with their listed addresses",
        not_covered=(_QUOTED, _ADDRESSES + ("." if listed is None else " that was not listed as an alias.")),
    )
