"""What one RFC 822 message holds: its sender, its date and the text that the sender wrote."""

import email
import email.utils
import re
from datetime import UTC, datetime
from email.message import Message
from typing import Any

from selectolax.lexbor import LexborNode

from pipelines.formats.html_text import MAX_TAGS, html_to_text
from pipelines.records.domains import host_of
from pipelines.records.identity import mailbox, normalise_id
from pipelines.sources.email.quoting import own_text

MAX_DEPTH = 100
MAX_PARAMETERS = 500  # of one Content- header, whose parsing takes time quadratic in their number
_LONGEST_HEADER = 2_048
_NOBODY = {"no.address"}  # the Enron corpus's stand-in
_MACHINES = {"mailer-daemon"}
_FORWARD = re.compile(r"\s*\[?(?:fwd?|wg|tr|rv)\s*:", re.IGNORECASE)
_QUOTE_MARKS = re.compile(r"gmail_quote|yahoo_quoted|protonmail_quote|moz-forward-container|OLK_SRC_BODY_SECTION")


class BadMessage(ValueError):
    """The message cannot be read, and says why."""


class _BoundedMessage(Message):
    """Stops the parser at a limit, as it builds the message."""

    depth = 0

    def attach(self, payload: Any) -> None:
        if self.depth == MAX_DEPTH:
            raise BadMessage(f"its parts are nested over the limit of {MAX_DEPTH} levels")
        payload.depth = self.depth + 1
        super().attach(payload)

    def set_raw(self, name: str, value: str) -> None:
        if name.lower().startswith("content-") and value.count(";") > MAX_PARAMETERS:
            raise BadMessage(f"a header is over the limit of {MAX_PARAMETERS} parameters")
        super().set_raw(name, value)

    def get_param(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().get_param(*args, **kwargs)
        except (TypeError, ValueError):  # as from name*=a; name*0=b
            raise BadMessage("a header's parameters are broken") from None


def parse_message(data: bytes) -> Message:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), _BoundedMessage)
    if not any(name in message for name in ("From", "To", "Date", "Subject", "Message-ID")):
        raise BadMessage("it does not start with the headers of a mail")
    return message


def address_key(spelling: str) -> str | None:
    """One spelling for `Ann <Ann+shop@Example.com>` and `ann at example.com (Ann)`. None if there is no address."""
    if len(spelling) > _LONGEST_HEADER or spelling.count("(") > 100:
        raise BadMessage("the sender's address is too long")
    spelling = " ".join(spelling.split())
    # What stands in angle brackets is the address, however the name before it is written.
    found = re.findall(r"<([^<>]*@[^<>]*)>", re.sub(r'"[^"]*"(?=\s*<)', "", spelling))
    if not found:
        spelling = spelling if "@" in spelling else spelling.replace(" at ", "@", 1)  # as list archives write it
        found = [address for _, address in email.utils.getaddresses([spelling]) if "@" in address]
    keys = set(map(_mailbox, found))
    if len(keys) > 1:
        raise BadMessage("it names several senders")
    return next((key for key in keys if key.partition("@")[0] not in _NOBODY), None)


def _mailbox(address: str) -> str:
    address = re.sub(r"[\"\s]|^'|'$", "", address).lower().removeprefix("mailto:")
    if not address.isascii():
        address = normalise_id(address) or address  # letters have several forms
    name, _, host = address.rpartition("@")
    return mailbox(name, host_of(host) or host.removesuffix("."))


def sender(message: Message) -> str | None:
    # The parser keeps bytes outside ASCII as surrogates, and RFC 6532 says that they are UTF-8.
    values = [value for name, value in message.raw_items() if name.lower() == "from"]
    return address_key(", ".join(values).encode(errors="surrogateescape").decode(errors="replace"))


def is_bounce(message: Message, address: str) -> bool:
    """A bounce is written by a machine, and returns someone else's message."""
    return message.get_content_type() == "multipart/report" or address.partition("@")[0] in _MACHINES


def date(message: Message) -> datetime | None:
    try:
        sent = email.utils.parsedate_to_datetime(str(message.get("Date", ""))[:_LONGEST_HEADER])
        return sent.astimezone(UTC) if sent.tzinfo else sent.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def body(message: Message, transcoded: bool) -> str:
    """The first plain part or, failing that, the first HTML part. Attachments are passed over.

    A message that was `transcoded`, as in a CSV, is in UTF-8 whatever its headers say.
    """
    parts = _inline_parts(message)
    for kind in ("text/plain", "text/html"):
        for part in parts:
            if part.get_content_type() == kind and (text := _decoded(part, transcoded)).strip():
                if kind == "text/plain":
                    return text
                if text.count("<") > MAX_TAGS:
                    raise BadMessage(f"it is over the limit of {MAX_TAGS:,} tags")
                return html_to_text(text, replace=_mark_quotation)
    return ""


def without_quotations(message: Message, text: str) -> str:
    own = own_text(text)
    # A forward with no marker and no attached message may be someone else's from its first line.
    attached = any(part.get_content_maintype() == "message" for part in message.walk())
    unmarked = own.split() == text.split() and not attached
    return "" if unmarked and _FORWARD.match(str(message.get("Subject", ""))) else own


def _inline_parts(message: Message) -> list[Message]:
    """Not those of an attached message, which has a sender of its own."""
    found, stack = [], [message]
    while stack:
        part = stack.pop()
        if part.get_content_disposition() == "attachment":
            continue
        if part.get_content_maintype() == "multipart" and part.is_multipart():
            children = part.get_payload()
            assert isinstance(children, list)
            stack.extend(child for child in reversed(children) if isinstance(child, Message))
        elif part is message or not part.get_filename():
            found.append(part)
    return found


def _decoded(part: Message, transcoded: bool) -> str:
    payload = part.get_payload(decode=True)
    charset = part.get_content_charset() or "us-ascii"
    if transcoded and str(part.get("Content-Transfer-Encoding")).strip().lower() not in ("base64", "quoted-printable"):
        charset = "utf-8"
    try:
        # UTF-8 contains ASCII, and is what mail that claims to be ASCII most often holds.
        text = (payload if isinstance(payload, bytes) else b"").decode(
            "utf-8" if charset in ("us-ascii", "ansi_x3.4-1968") else charset, errors="replace"
        )
    except (LookupError, ValueError):
        raise BadMessage("its character set is unknown") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _mark_quotation(node: LexborNode) -> str | None:
    """A quotation becomes a quoted line, which then goes as it does from plain text."""
    attributes = node.attributes
    marked = _QUOTE_MARKS.search(f"{attributes.get('class')} {attributes.get('id')}")
    return ">" if marked or node.tag == "blockquote" else None
