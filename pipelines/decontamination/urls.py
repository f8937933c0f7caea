"""Decides when two URLs name the same page, and when a page is in an excluded domain."""

import re
from collections.abc import Set
from urllib.parse import parse_qsl, unquote, urlsplit

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.records.domains import host_of

_SCHEME = re.compile(r"^(?:(?:[a-z][a-z0-9+.-]*:)?//)?", re.IGNORECASE)  # also matches the start of a URL without one
_TRACKING_PARAMETER = re.compile(r"utm_.*|(?:fb|g|d|ms|y)clid|mc_[ce]id|igshid|_ga", re.IGNORECASE)
_INDEX_PAGE = re.compile(r"index\.(?:html?|php)")
_DOMAIN = re.compile(r"(?:https?://)?(?:\*?\.)?([^/?#@:\s]+)/?", re.IGNORECASE)


def normalise_url(url: str) -> str:
    """Returns a form of the URL that is the same for different links to one page.

    It drops the scheme, login, port, `www.`, fragment, a final `index.html` and tracking parameters. The rest of the
    query is kept, since it often names the page. A URL without a valid host is only stripped of surrounding whitespace.
    """
    url = url.strip()
    host = host_of(url)
    if not host:
        return url
    parts = urlsplit(_SCHEME.sub("//", url, count=1))
    page = "/".join([host.removeprefix("www."), *_normalise_path(parts.path)])
    if not parts.query:
        return page
    parameters = parse_qsl(parts.query, keep_blank_values=True, errors="backslashreplace")
    query = sorted(f"{name}={value}" for name, value in parameters if not _TRACKING_PARAMETER.fullmatch(name))
    return f"{page}?{'&'.join(query)}" if query else page


def _normalise_path(path: str) -> list[str]:
    """Returns the path's segments, with escapes, "." and ".." resolved, and without a final index page."""
    segments: list[str] = []
    for segment in unquote(path, errors="backslashreplace").split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    if segments and _INDEX_PAGE.fullmatch(segments[-1]):
        segments.pop()
    return segments


def parse_domain(text: str) -> str:
    """Returns the domain that one value of --exclude-domain names. Raises DataError if it is not one domain."""
    match = _DOMAIN.fullmatch(text.strip())
    domain = host_of(match[1]) if match else None
    if not domain:
        raise DataError(
            f"--exclude-domain {quoted(text)} is not one domain. Write it as in stackoverflow.com, "
            "without a path, and repeat the option for each."
        )
    return domain


def find_excluded_domain(url: str, domains: Set[str]) -> str | None:
    """Returns the longest of `domains` that is the URL's host or a parent of it, or None.

    A host is the same with or without `www.`.
    """
    host = host_of(url)
    if not host:
        return None
    labels = ["www", *host.split(".")]
    for start in range(len(labels)):
        domain = ".".join(labels[start:])
        if domain in domains:
            return domain
    return None
