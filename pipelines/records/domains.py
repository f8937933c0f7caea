"""Finds the host and the registered domain of a web address, by a bundled and pinned list of public suffixes."""

import functools
import ipaddress
import re
from urllib.parse import unquote, urlsplit

from publicsuffixlist import PublicSuffixList

from pipelines.dataset.errors import quoted

_HAS_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*:)?//", re.IGNORECASE)
_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)+")
_MAX_HOST_LENGTH = 253


def host_of(url: str) -> str | None:
    """Returns the host of a URL in lower case and ASCII, without port or final dot, or None if it has none.

    `url` may also be a bare host.
    """
    url = url.strip()
    if not _HAS_SCHEME.match(url):
        url = f"//{url}"
    try:
        host = unquote(urlsplit(url).hostname or "")
        if len(host) > _MAX_HOST_LENGTH + 1:  # it may still have its final dot
            return None
        if ":" in host:
            return str(ipaddress.IPv6Address(host))
        if not host.isascii():
            host = host.encode("idna").decode()
    except ValueError:
        return None
    host = host.lower().removesuffix(".")
    return host if _HOST.fullmatch(host) else None


def registered_domain(url: str) -> str | None:
    """Returns the URL's registered domain, such as `bbc.co.uk` for `https://news.bbc.co.uk/a`, or None without a host.

    An IP address, or a host that is itself a public suffix, is returned as it is.
    """
    host = host_of(url)
    if host is None or _is_ip_address(host):
        return host
    domain = _public_suffixes().privatesuffix(host) or host
    # www.gov.uk and gov.uk are one site, although the list makes a registered domain of the first.
    return domain.removeprefix("www.") if domain.count(".") > 1 else domain


def parse_excluded_domain(spelling: str) -> str:
    """Returns the registered domain that a line of --exclude-users names. Raises ValueError if it names none."""
    if len(spelling.split()) > 1:
        raise ValueError("the line holds more than a domain or a URL")
    if domain := registered_domain(spelling):
        return domain
    raise ValueError(f"{quoted(spelling)} is neither a domain nor a URL")


def _is_ip_address(host: str) -> bool:
    last_label = host.rpartition(".")[2]
    return ":" in host or last_label.isdecimal()


@functools.cache
def _public_suffixes() -> PublicSuffixList:
    """Returns the list without its private section, so all of blogspot.com is one user, and no blog is split."""
    return PublicSuffixList(only_icann=True)
