"""Tells when two URLs name one page, and when a page lies in an excluded domain."""

import re
from collections.abc import Set
from urllib.parse import parse_qsl, unquote, urlsplit

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.records.domains import host_of

_SCHEME = re.compile(r"^(?:(?:[a-z][a-z0-9+.-]*:)?//)?", re.IGNORECASE)
_TRACKING = re.compile(r"utm_.*|(?:fb|g|d|ms|y)clid|mc_[ce]id|igshid|_ga", re.IGNORECASE)
_INDEX_PAGE = re.compile(r"index\.(?:html?|php)")
_DOMAIN = re.compile(r"(?:https?://)?(?:\*?\.)?([^/?#@:\s]+)/?", re.IGNORECASE)


def normalise_url(url: str) -> str:
    """Drops what a link gains or loses in passing, and keeps the rest of the query, which often names the page."""
    url = url.strip()
    if not (host := host_of(url)):
        return url
    parts = urlsplit(_SCHEME.sub("//", url, count=1))
    segments: list[str] = []
    for segment in unquote(parts.path, errors="backslashreplace").split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    if segments and _INDEX_PAGE.fullmatch(segments[-1]):
        segments.pop()
    page = "/".join([host.removeprefix("www."), *segments])
    pairs = parse_qsl(parts.query, keep_blank_values=True, errors="backslashreplace") if parts.query else ()
    query = sorted(f"{name}={value}" for name, value in pairs if not _TRACKING.fullmatch(name))
    return f"{page}?{'&'.join(query)}" if query else page


def parse_domain(given: str) -> str:
    match = _DOMAIN.fullmatch(given.strip())
    if not (domain := match and host_of(match[1])):
        raise DataError(
            f"--exclude-domain {quoted(given)} is not one domain. Write it as in stackoverflow.com, "
            "without a path, and repeat the option for each."
        )
    return domain


def excluded_domain(url: str, domains: Set[str]) -> str | None:
    """The one of `domains` that is the URL's host or a parent of it. A host is the same with or without `www.`."""
    if not (host := host_of(url)):
        return None
    labels = ["www", *host.split(".")]
    return next((name for first in range(len(labels)) if (name := ".".join(labels[first:])) in domains), None)
