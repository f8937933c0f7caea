"""Recognises mail that its mailbox's owner deleted, or that was filed as spam, and that an export still holds."""

import re
from email.message import Message

from upath import UPath

from pipelines.formats.inputs import plain_name
from pipelines.sources.email.mail_message import header_text

# Reasons to drop a record.
DELETED = "deleted"
SPAM = "spam"

# Thunderbird keeps a message in its file, with one of these flags, until the folder is compacted.
_DELETED_FLAGS = {"X-Mozilla-Status": 0x0008, "X-Mozilla-Status2": 0x0020_0000}  # Expunged and IMAPDeleted
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]{1,8}")
# Takeout gives Gmail's own labels in the account's language, and so does a mail server its folders.
_TRASH_NAMES = (
    "trash|bin|papierkorb|corbeille|papelera|paperera|cestino|lixeira|lixo|prullenbak|papperskorgen|papirkurv|roskakori"
    "|kosz|koš|kôš|kuka|çöp kutusu|корзина|кошик|ゴミ箱|휴지통|已删除邮件|垃圾桶"
)
_SPAM_NAMES = "spam|junk|pourriel|skräppost|søppelpost|roskaposti|спам|迷惑メール|스팸함|垃圾邮件|垃圾郵件"
_REASON_BY_NAME = dict.fromkeys(_TRASH_NAMES.split("|"), DELETED) | dict.fromkeys(_SPAM_NAMES.split("|"), SPAM)
_LABEL = re.compile(r'"[^"]*"|[^,\s][^,]*')  # one with a comma in its name is in quotes


def discard_reason(message: Message, file: UPath) -> str | None:
    """Returns DELETED or SPAM if Thunderbird or Takeout marks the message so, and otherwise None."""
    names = [label.strip('" ') for label in _LABEL.findall(header_text(message, "X-Gmail-Labels"))]
    if "X-Mozilla-Status" in message:
        if any(_flags(message, name) & flag for name, flag in _DELETED_FLAGS.items()):
            return DELETED
        if "junk" in header_text(message, "X-Mozilla-Keys").lower().split():
            return SPAM
        # The copy that is moved to the trash has no flag. A folder is a file, and its subfolders lie in NAME.sbd.
        names += [plain_name(file), *(folder.removesuffix(".sbd") for folder in file.parts if folder.endswith(".sbd"))]
    reasons = {_REASON_BY_NAME.get(name.lower()) for name in names}
    return next((reason for reason in (DELETED, SPAM) if reason in reasons), None)


def _flags(message: Message, name: str) -> int:
    value = header_text(message, name)
    return int(value, 16) if _HEXADECIMAL.fullmatch(value) else 0
