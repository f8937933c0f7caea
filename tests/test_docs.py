"""The manual's links resolve, its index is complete, and the rest of the project names only pages that exist."""

import collections
import re
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SOURCE_FOLDERS = ("accounting", "benchmarks", "configs", "examples", "make", "pipelines", "trainer", "usertune")
SOURCE_SUFFIXES = (".jinja", ".mk", ".py", ".sh", ".yaml")


def prose_of(page):
    """Returns the page without its code blocks, where a comment would pass for a heading."""
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub gives the headings. It numbers those that repeat."""
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{number}" if number else slug for slug, count in counts.items() for number in range(count)}


def links_of(page):
    """Yields each relative link as it is written, with the file and the anchor that it names."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield link, (page.parent / path).resolve() if path else page.resolve(), anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# ε, `δ` and risk\n```sh\n# comment\n```\n"
        "[a](#ε-δ-and-risk) [b](a.md#comment) [`c`](b.md) [d](https://example.com/e.md)",
        encoding="utf-8",
    )
    assert broken_links(page) == ["a.md#comment", "b.md"]


def test_every_link_resolves():
    assert [f"{page.relative_to(ROOT)}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for _, target, _ in links_of(index)}
    assert [page for page in DOCS.rglob("*.md") if page != index and page.resolve() not in listed] == []


def test_every_page_that_the_source_names_exists():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    mentions = [
        (path, page)
        for path in [*files, ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / "setup.py"]
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
    ]
    assert mentions
    assert [f"{path.relative_to(ROOT)}: {page}" for path, page in mentions if not (ROOT / page).is_file()] == []
