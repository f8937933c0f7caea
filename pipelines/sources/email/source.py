"""The `email` source: folders of messages, mbox files and the Enron CSV. A message's user is its sender."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.paths import PathLike, locate
from pipelines.formats.archives import PackedFile, unpack
from pipelines.formats.cells import BadFile, BadRow, CellReader
from pipelines.formats.delimited.rows import cut_delimited, read_delimited
from pipelines.formats.delimited.tsv_quotes import QUOTES_ARE_SYNTAX
from pipelines.formats.fields import Field, MissingField, is_unicode
from pipelines.formats.inputs import RecordRange, find_files, open_bytes, plain_name
from pipelines.formats.mbox import MAX_MESSAGE_SIZE, is_mbox, read_messages
from pipelines.formats.spans import FileBatch, FileSpan, batch_files, cut_into_spans, separate_large_files
from pipelines.records.record import (
    BOT,
    MALFORMED,
    MAX_RECORD_SIZE,
    NO_OWNER,
    Dropped,
    Record,
    Source,
    make_record,
    too_large_error,
)
from pipelines.sources.email import mail_message
from pipelines.sources.email.aliases import read_aliases
from pipelines.sources.email.discarded import discard_reason

ONLY_QUOTED = "only_quoted"  # a reason to drop a record: the sender wrote none of its text

# Mail has no usual extension, so what is known not to be a message is listed instead.
_NOT_MAIL = re.compile(
    r".*\.(?:msf|dat|json|plist|sqlite|cats|md|pst|ost|msg|emlx|zip|7z|tar|tgz)"
    r"|(?:dovecot|courierimap).*(?<!\.eml)(?<!\.mbox)|(?:readme|licen[cs]e)(?:\.txt)?"
    r"|maildirfolder|maildirsize|subscriptions|table_of_contents"
)
_START_BYTES = 1 << 12  # enough of a file to tell an mbox from one message
_QUOTATIONS_NOT_COVERED = (
    "Quoted and forwarded mail was removed by its usual markers. Text that a sender pasted, retold or quoted "
    "without such a marker stays as the sender's, and its author is not protected there."
)
_SEVERAL_ADDRESSES = "A person who sends mail from several addresses counts as a separate user for each"
_MESSAGE_COLUMN = Field("message", "")  # of the Enron CSV


class MailCsvPart(NamedTuple):
    """A part of the input: a range of rows in a CSV of whole messages, or all of them if `span` is None."""

    file: UPath
    span: RecordRange | None


@dataclass(frozen=True, kw_only=True)
class EmailSource(Source):
    """Reads mail, and keeps of each message only what its sender wrote."""

    aliases: Mapping[str, str]  # from an address to the one that stands for its person
    cells: CellReader  # a CSV's encoding

    def parts(self) -> list[FileBatch]:
        """Returns the files in batches, since a mail folder has a file for each message."""
        return batch_files(self.files)

    def unpack(self, part: FileBatch, scratch: UPath) -> Iterator[FileBatch | FileSpan | MailCsvPart]:
        """Yields the batch's small files in batches, and its large CSV and mbox files cut into ranges."""
        small_batches, large_files = separate_large_files(part)
        yield from small_batches
        for file in large_files:
            if _is_csv(file):
                yield from self._cut_csv(file)
            elif _holds_mbox(file):
                mbox_file = unpack(PackedFile(file), scratch, lambda start: None)  # its start is already checked
                yield from cut_into_spans(file, mbox_file)
            else:
                yield FileBatch((file,))

    def _cut_csv(self, file: UPath) -> list[MailCsvPart]:
        with _explain_missing_column(file):
            row_spans = cut_delimited(file, [_MESSAGE_COLUMN], self.cells.encoding, QUOTES_ARE_SYNTAX)
        if not row_spans:
            return [MailCsvPart(file, None)]
        return [MailCsvPart(file, span) for span in row_spans]

    def read(self, part: FileBatch | FileSpan | MailCsvPart) -> Iterator[Record | Dropped]:
        """Yields a result for each message in the part."""
        if isinstance(part, FileSpan):
            yield from self._read_mbox(part)
        elif isinstance(part, MailCsvPart):
            yield from self._read_csv(part.file, part.span)
        else:
            for file in part.files:
                yield from self._read_csv(file, None) if _is_csv(file) else self._read_mail_file(file)

    def _read_mbox(self, span: FileSpan) -> Iterator[Record | Dropped]:
        for line, data in read_messages(span):
            yield self._to_record(span.file, line, data)

    def _read_mail_file(self, file: UPath) -> Iterator[Record | Dropped]:
        """Reads a whole file, which its first bytes show to be an mbox or one message."""
        with open_bytes(file, lambda: 1) as stream:
            start = stream.read(_START_BYTES)
            single_message = None if is_mbox(start) else start + stream.read(MAX_MESSAGE_SIZE)
        if single_message is None:
            yield from self._read_mbox(FileSpan(file, file))
        elif len(single_message) > MAX_MESSAGE_SIZE:
            raise DataError(f"{file}: a message is over the limit of {MAX_MESSAGE_SIZE >> 20} MiB. Remove it.")
        else:
            yield self._to_record(file, 1, single_message)

    def _read_csv(self, file: UPath, span: RecordRange | None) -> Iterator[Record | Dropped]:
        with _explain_missing_column(file):
            for row in read_delimited(file, [_MESSAGE_COLUMN], self.cells.encoding, span, QUOTES_ARE_SYNTAX):
                if isinstance(row, Dropped):
                    yield row._replace(file=str(file))
                    continue
                try:
                    text = self.cells.text(_MESSAGE_COLUMN, row.values[0])
                except BadFile as error:
                    raise DataError(f"{file}, line {row.line}: {error}") from None
                except BadRow as error:
                    yield Dropped(MALFORMED, row.line, str(error), str(file))
                else:
                    yield self._to_record(file, row.line, text.encode(), transcoded=True)

    def _to_record(self, file: UPath, line: int, data: bytes, transcoded: bool = False) -> Record | Dropped:
        """Returns what the sender wrote in one message, or why it is dropped. `transcoded` is as for `body_text`."""
        try:
            message = mail_message.parse_message(data)
            if reason := discard_reason(message, file):
                return Dropped(reason)
            address = mail_message.sender_address(message)
            if address is None:
                return Dropped(NO_OWNER)
            if mail_message.is_bounce(message, address):
                return Dropped(BOT)
            body = mail_message.body_text(message, transcoded)
            if not is_unicode(body):
                raise mail_message.BadMessage("it is not valid text in its character set")
        except mail_message.BadMessage as error:
            return Dropped(MALFORMED, line, f"cannot be read as a mail: {error}", str(file))
        if len(body) > MAX_RECORD_SIZE:
            raise too_large_error(file, line)
        text = mail_message.text_by_sender(message, body)
        if body.strip() and not text:
            return Dropped(ONLY_QUOTED)
        return make_record(self.aliases.get(address, address), text, date=mail_message.sent_date(message))

    def users_named(self, spelling: str) -> list[str]:
        """Returns the user whom an address in --exclude-users belongs to, with aliases followed."""
        address = mail_message.normalise_address(spelling)
        if address is None:
            raise ValueError(f"{quoted(spelling)} is not a mail address")
        return [self.aliases.get(address, address)]


def _is_csv(file: UPath) -> bool:
    return plain_name(file).endswith((".csv", ".tsv"))


@contextlib.contextmanager
def _explain_missing_column(file: UPath) -> Iterator[None]:
    """Turns the error for a CSV without the column `message` into one with a remedy for this source."""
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
) -> EmailSource:
    """Returns the source for the mail among the inputs. The keywords are the flags of `prepare email`."""
    description = "folders of RFC 822 messages, mbox files, or a .csv with a column 'message'; unpack a .tar first"
    files = find_files(inputs, out, lambda file: not _NOT_MAIL.fullmatch(plain_name(file)), description)
    alias_file = None if aliases is None else locate(aliases)
    if alias_file is None:
        privacy_unit = "sender's mail address"
        addresses_not_covered = f"{_SEVERAL_ADDRESSES}."
    else:
        privacy_unit = "mail sender, with their listed addresses"
        addresses_not_covered = f"{_SEVERAL_ADDRESSES} that was not listed as an alias."
    return EmailSource(
        aliases={} if alias_file is None else read_aliases(alias_file),
        cells=CellReader(encoding, None),
        files=[file for file in files if file != alias_file],  # it may lie among the mail
        options={"aliases": None if alias_file is None else str(alias_file), "encoding": encoding},
        unit=privacy_unit,
        not_covered=(_QUOTATIONS_NOT_COVERED, addresses_not_covered),
    )
