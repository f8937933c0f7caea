"""The two places in a model card that its owner may change, and that its hash therefore leaves out.

They are a `license:` line at the top of the front matter, and all that follows OWNER_MARK. Each has a form that cannot
affect the rest: the first is one word, and the second is indented, which Markdown shows as plain text in a box.
"""

import re
import textwrap

from trainer.description import Description, first_unshowable

# The last line of a card as it was released.
OWNER_MARK = "<!-- The owner's words follow. To change them, use `usertune describe`. -->\n"

_FRONT_MATTER = b"---\n"
_LICENCE_LINE = re.compile(rb"\A---\nlicense: [a-z][a-z0-9.-]{1,39}\n")
_INDENT = "    "
_LINE_WIDTH = 80
# Common licences as the Hugging Face hub spells them. It refuses a card that names one which it does not know.
_HUB_LICENCES = {
    *("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "mpl-2.0", "gpl-2.0", "gpl-3.0", "lgpl-3.0", "agpl-3.0"),
    *("cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nd-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("openrail", "gemma", "llama2", "llama3", "llama3.1", "llama3.2", "llama3.3", "other"),
}


def as_released(card: bytes) -> bytes:
    """Returns the card without its owner's parts. Its hash in privacy.json is the hash of this."""
    before, mark, _ = card.partition(OWNER_MARK.encode())
    return _LICENCE_LINE.sub(_FRONT_MATTER, before) + mark if mark else card


def owners_part_is_text(card: bytes) -> bool:
    """Returns whether all that follows the mark is indented text, which no Markdown reader takes for markup."""
    try:
        words = card.partition(OWNER_MARK.encode())[2].decode()
    except UnicodeDecodeError:
        return False
    return not first_unshowable(words) and all(line.startswith(_INDENT) for line in words.split("\n") if line)


def with_description(card: bytes, description: Description) -> bytes:
    """Returns the card with this description in place of any that it had."""
    card = as_released(card)
    licence = description.licence.lower().replace(" ", "-")
    if licence in _HUB_LICENCES:
        card = _FRONT_MATTER + f"license: {licence}\n".encode() + card.removeprefix(_FRONT_MATTER)
    for title, text in description.by_title.items():
        paragraphs = f"{title}: {text}".split("\n")
        # A link or an address is not broken, so that it can be copied.
        wrapped = [
            textwrap.fill(paragraph, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
            for paragraph in paragraphs
        ]
        card += ("\n" + textwrap.indent("\n".join(wrapped), _INDENT) + "\n").encode()
    return card
