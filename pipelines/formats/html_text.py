"""Turns a post's HTML into the text that a reader sees."""

import re
from collections.abc import Callable, Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode

MAX_TAGS = 20_000  # for callers to enforce, since parsing takes time quadratic in the nesting depth

_PARAGRAPH_TAGS = ["p", "div", "blockquote", "ul", "ol", "dl", "table", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "pre"]
_LINE_TAGS = ["li", "tr", "dt", "dd", "br"]
_PARAGRAPH_BREAK = 2  # newlines
_NEWLINES_AROUND = dict.fromkeys(_PARAGRAPH_TAGS, _PARAGRAPH_BREAK) | dict.fromkeys(_LINE_TAGS, 1)
_INVISIBLE_TAGS = {"script", "style"}
_SPACES = re.compile(r"[ \t\r\n\f]+")

# Returns the paragraph that stands in for an element, or None to keep the element.
ElementReplacer = Callable[[LexborNode], str | None]


def html_to_text(html: str, replace: ElementReplacer | None = None) -> str:
    """Returns the visible text of the HTML, with a blank line between paragraphs.

    Code blocks keep their spacing. Elsewhere runs of space collapse, as in a browser.
    """
    output: list[str] = []  # separators and texts, in turn
    pending_newlines = 0
    pending_space = False
    for event in _texts_and_breaks(LexborHTMLParser(html).body, replace):
        if isinstance(event, int):
            pending_newlines = max(pending_newlines, event)
            continue
        text, verbatim = event
        words = text if verbatim else text.strip(" ")
        pending_space = pending_space or text.startswith(" ")
        if not words:
            continue
        separator = " " if pending_space else ""
        if pending_newlines:
            separator = "\n" * pending_newlines
        output += [separator, words]
        pending_newlines = 0
        pending_space = text.endswith(" ")
    return "".join(output[1:])  # nothing separates the first text from the start


def _texts_and_breaks(root: LexborNode | None, replace: ElementReplacer | None) -> Iterator[int | tuple[str, bool]]:
    """Yields, in reading order, each text as (text, whether to keep its spacing) and each break as its newlines."""
    stack: list[LexborNode | int] = [root] if root else []  # nodes to visit, and the breaks that close elements
    while stack:
        node = stack.pop()
        if isinstance(node, int):
            yield node
            continue
        tag = node.tag
        if tag == "-text":
            yield _SPACES.sub(" ", node.text_content or ""), False
            continue
        replacement = replace(node) if replace and node.is_element_node else None
        if replacement is not None:
            yield _PARAGRAPH_BREAK
            yield replacement, False
            yield _PARAGRAPH_BREAK
        elif tag not in _INVISIBLE_TAGS:
            newlines = _NEWLINES_AROUND.get(tag or "", 0)
            yield newlines
            stack.append(newlines)
            if tag == "pre":
                yield node.text().rstrip().lstrip("\n"), True
                continue
            if tag in ("td", "th"):
                yield " ", False
            stack.extend(reversed(list(node.iter(include_text=True))))
