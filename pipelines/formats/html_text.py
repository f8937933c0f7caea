"""Turns a post's HTML into the text that a reader sees."""

import re
from collections.abc import Callable, Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode

MAX_TAGS = 20_000  # parsing takes time quadratic in the nesting depth

_PARAGRAPHS = ["p", "div", "blockquote", "ul", "ol", "dl", "table", "hr", "h1", "h2", "h3", "h4", "h5", "h6"]
_NEWLINES_AROUND = dict.fromkeys([*_PARAGRAPHS, "pre"], 2) | dict.fromkeys(["li", "tr", "dt", "dd", "br"], 1)
_INVISIBLE = {"script", "style"}
_SPACES = re.compile(r"[ \t\r\n\f]+")

Replace = Callable[[LexborNode], str | None]  # gives the paragraph that stands in for an element, if any does


def html_to_text(html: str, replace: Replace | None = None) -> str:
    """Code blocks keep their spacing; elsewhere runs of space collapse, as in a browser."""
    pieces: list[str] = []
    newlines, space = 0, False
    for event in _events(LexborHTMLParser(html).body, replace):
        if isinstance(event, int):
            newlines = max(newlines, event)
            continue
        text, verbatim = event
        words = text if verbatim else text.strip(" ")
        space = space or text.startswith(" ")
        if words:
            pieces += ["\n" * newlines or " " * space, words]
            newlines, space = 0, text.endswith(" ")
    return "".join(pieces[1:])


def _events(root: LexborNode | None, replace: Replace | None) -> Iterator[int | tuple[str, bool]]:
    """In reading order, each text with whether its spacing counts, and each break's number of newlines."""
    stack: list[LexborNode | int] = [root] if root else []
    while stack:
        node = stack.pop()
        if isinstance(node, int):
            yield node
        elif (tag := node.tag) == "-text":
            yield _SPACES.sub(" ", node.text_content or ""), False
        elif replace and node.is_element_node and (paragraph := replace(node)) is not None:
            yield from (2, (paragraph, False), 2)
        elif tag not in _INVISIBLE:
            newlines = _NEWLINES_AROUND.get(tag or "", 0)
            yield newlines
            stack.append(newlines)
            if tag == "pre":
                yield node.text().rstrip().lstrip("\n"), True
                continue
            if tag in ("td", "th"):
                yield " ", False
            stack.extend(reversed(list(node.iter(include_text=True))))
