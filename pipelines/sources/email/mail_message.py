"""Reads one RFC 822 message: its sender, its date and the text that the sender wrote."""

import email
import email.policy
import email.utils
import re
from datetime import UTC, datetime
from email.message import Message
from typing import Any

from selectolax.lexbor import LexborNode

from pipelines.formats.html_text import MAX_TAGS, html_to_text
from pipelines.records.domains import host_of
from pipelines.records.identity import canonical_mailbox, normalise_id
from pipelines.sources.email.charsets import codec_name
from pipelines.sources.email.quoting import SEPARATOR_CHARACTERS, remove_quotations

MAX_DEPTH = 100  # of MIME parts inside one another
MAX_PARAMETERS = 500  # of one Content- header, whose parsing takes time quadratic in their number
_MAX_HEADER_LENGTH = 2_048
_MAX_ADDRESS_COMMENTS = 100  # counted by their opening parentheses
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# These two hold the names before the @.
_PLACEHOLDER_SENDERS = {"no.address"}  # the Enron corpus's stand-in for a missing sender
_MACHINE_SENDERS = {"mailer-daemon"}
_FORWARD_SUBJECT = re.compile(
    r"(?:\[[^\]:]{0,40}\]\s*)*\[?"  # a mailing list or a filter may put its tag first
    r"(?:fwd?|wg|tr|rv|i|enc|doorst|pd|vb|vl|videresend|ilt|továbbítás|πρθ|пересл|转发|轉寄|転送|전달)\s*[:：]",
    re.IGNORECASE,
)
# The classes and ids that mail programs give to the HTML element around a quotation.
_QUOTE_MARKS = re.compile(
    r"gmail_quote|yahoo_quoted|protonmail_quote|zmail_extra\b|moz-forward-container|OLK_SRC_BODY_SECTION"
)
_QUOTED_DISPLAY_NAME = re.compile(r'"[^"]*"(?=\s*<)')
_BRACKETED_ADDRESS = re.compile(r"<([^<>]*@[^<>]*)>")


class BadMessage(ValueError):
    """Raised for a mail, or an address, that cannot be read. The error's text says why."""


class _BoundedMessage(Message):
    """A message that raises BadMessage while the parser builds it, if it passes a limit or has broken parameters."""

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
    """Returns the parsed message. Raises BadMessage if it has none of the usual headers, or passes a limit."""
    message = email.message_from_bytes(data.removeprefix(_BYTE_ORDER_MARK).lstrip(), _BoundedMessage)
    if not any(name in message for name in ("From", "To", "Date", "Subject", "Message-ID")):
        raise BadMessage("it does not start with the headers of a mail")
    return message


def normalise_address(spelling: str) -> str | None:
    """Returns the one spelling of an address, or None if the text holds no address or only a placeholder.

    `Ann <Ann+shop@Example.com>` and `ann at example.com (Ann)` give the same. Raises BadMessage if the text is too
    long, or holds several different addresses.
    """
    if len(spelling) > _MAX_HEADER_LENGTH or spelling.count("(") > _MAX_ADDRESS_COMMENTS:
        raise BadMessage("the sender's address is too long")
    addresses = {_normalise_bare_address(address) for address in _find_addresses(spelling)}
    if len(addresses) > 1:
        raise BadMessage("it names several senders")
    if not addresses:
        return None
    address = addresses.pop()
    return None if address.partition("@")[0] in _PLACEHOLDER_SENDERS else address


def _find_addresses(spelling: str) -> list[str]:
    """Returns the addresses in a header's value, without display names and comments."""
    spelling = " ".join(spelling.split())
    # What stands in angle brackets is the address, however the name before it is written.
    bracketed = _BRACKETED_ADDRESS.findall(_QUOTED_DISPLAY_NAME.sub("", spelling))
    if bracketed:
        return bracketed
    if "@" not in spelling:
        spelling = spelling.replace(" at ", "@", 1)  # as the archives of mailing lists write it
    return [address for _, address in email.utils.getaddresses([spelling]) if "@" in address]


def _normalise_bare_address(address: str) -> str:
    address = re.sub(r"[\"\s]|^'|'$", "", address).lower().removeprefix("mailto:")
    if not address.isascii():
        address = normalise_id(address) or address  # Unicode has several forms of one letter
    name, _, host = address.rpartition("@")
    normalised_host = host_of(host) or host.removesuffix(".")
    return canonical_mailbox(name, normalised_host)


def sender_address(message: Message) -> str | None:
    """Returns the normalised address in the From header, or None if there is none."""
    from_headers = [value for name, value in message.raw_items() if name.lower() == "from"]
    # The parser keeps bytes outside ASCII as surrogates, and RFC 6532 says that they are UTF-8.
    header_bytes = ", ".join(from_headers).encode(errors="surrogateescape")
    return normalise_address(header_bytes.decode(errors="replace"))


def header_text(message: Message, name: str) -> str:
    """Returns the start of the first header of this name, decoded and on one line, or "" if there is none."""
    values = (value for key, value in message.raw_items() if key.lower() == name.lower())
    value = " ".join(next(values, "")[:_MAX_HEADER_LENGTH].split())
    try:
        return str(email.policy.default.header_factory(name, value)) if value else ""
    except ValueError:  # an encoded word that decodes to no valid text
        return value


def is_bounce(message: Message, address: str) -> bool:
    """Returns whether the message is a bounce, which a machine writes and which holds someone else's message."""
    return message.get_content_type() == "multipart/report" or address.partition("@")[0] in _MACHINE_SENDERS


def sent_date(message: Message) -> datetime | None:
    """Returns the Date header in UTC, or None if it cannot be read. A time without a zone is taken as UTC."""
    try:
        sent = email.utils.parsedate_to_datetime(str(message.get("Date", ""))[:_MAX_HEADER_LENGTH])
        return sent.astimezone(UTC) if sent.tzinfo else sent.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def body_text(message: Message, transcoded: bool) -> str:
    """Returns the first plain part that is not blank or, failing that, the first such HTML part as text.

    Attachments are passed over. A message that was `transcoded`, as in a CSV, is in UTF-8 whatever its headers say.
    """
    parts = _inline_parts(message)
    if plain_text := _first_text_of_type(parts, "text/plain", transcoded):
        return plain_text
    html = _first_text_of_type(parts, "text/html", transcoded)
    if not html:
        return ""
    if html.count("<") > MAX_TAGS:
        raise BadMessage(f"it is over the limit of {MAX_TAGS:,} tags")
    return html_to_text(html, replace=_mark_quotation)


def text_by_sender(message: Message, body: str) -> str:
    """Returns the body without what the sender quoted or forwarded.

    A forward in which nothing marks the forwarded text, and which has no message attached, may be someone else's
    from its first line. Nothing of it is kept.
    """
    subject = header_text(message, "Subject")
    text = remove_quotations(body, subject)
    has_attached_message = any(part.get_content_maintype() == "message" for part in message.walk())
    if _FORWARD_SUBJECT.match(subject) and not has_attached_message and _words(text) == _words(body):
        return ""
    return text


def _words(text: str) -> list[str]:
    """Returns the text's words. A horizontal rule is not one: alone, it marks no forwarded text."""
    return [word for word in text.split() if word.strip(SEPARATOR_CHARACTERS)]


def _inline_parts(message: Message) -> list[Message]:
    """Returns the MIME parts that are not attachments, in order.

    It does not look inside an attached message, which has a sender of its own.
    """
    inline_parts = []
    stack = [message]
    while stack:
        part = stack.pop()
        if part.get_content_disposition() == "attachment":
            continue
        if part.get_content_maintype() == "multipart" and part.is_multipart():
            children = part.get_payload()
            assert isinstance(children, list)
            stack.extend(child for child in reversed(children) if isinstance(child, Message))
        elif part is message or not part.get_filename():
            inline_parts.append(part)
    return inline_parts


def _first_text_of_type(parts: list[Message], content_type: str, transcoded: bool) -> str:
    """Returns the text of the first part of this type that is not blank, or an empty string."""
    for part in parts:
        if part.get_content_type() == content_type:
            text = _decode_part(part, transcoded)
            if text.strip():
                return text
    return ""


def _decode_part(part: Message, transcoded: bool) -> str:
    """Returns a part's text, with Unix line ends. Bytes that its character set lacks are replaced."""
    payload = part.get_payload(decode=True)
    if not isinstance(payload, bytes):
        payload = b""
    charset = _charset_of(part, transcoded)
    try:
        text = payload.decode(charset, errors="replace")
    except (LookupError, ValueError):
        raise BadMessage("its character set is unknown") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _charset_of(part: Message, transcoded: bool) -> str:
    """Returns the character set to decode a part with, which is not always the one that it declares."""
    if transcoded:
        # Transcoding leaves the bytes inside base64 and quoted-printable as they were.
        transfer_encoding = str(part.get("Content-Transfer-Encoding")).strip().lower()
        if transfer_encoding not in ("base64", "quoted-printable"):
            return "utf-8"
    return codec_name(part.get_content_charset())


def _mark_quotation(node: LexborNode) -> str | None:
    """Returns `>` to stand for an HTML element that holds a quotation, and None for any other element.

    `remove_quotations` then removes that line, as it does a quoted line of plain text.
    """
    attributes = node.attributes
    is_marked = _QUOTE_MARKS.search(f"{attributes.get('class')} {attributes.get('id')}")
    return ">" if is_marked or node.tag == "blockquote" else None
